"""Where checkpoint files are kept. Nothing here knows about runs."""
