"""Saving and resuming. Start at `plans.py`, then read `manager.py`."""
