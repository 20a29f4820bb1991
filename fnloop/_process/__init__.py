"""What a process has one of: signal handlers, background threads and its exit."""
