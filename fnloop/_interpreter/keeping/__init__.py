"""Checkpoints: taking them at a run's boundaries, and resuming from them."""
