"""What runs a plan. Start at `loop.py`, then read `run.py`."""
