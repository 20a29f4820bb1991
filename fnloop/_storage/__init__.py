"""Checkpoint files, and where they are kept. Nothing here knows about runs."""
