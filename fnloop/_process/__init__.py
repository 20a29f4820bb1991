"""What a process has one of: signal handlers, threads, its exit, and a rehearsal around it."""
