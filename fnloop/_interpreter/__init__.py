"""Runs a plan around a step. Start at `run.py`, then read `stepping.py` and `dispatch.py`.

It imports no torch. The data, other processes and checkpoints reach it only through the three
protocols in `protocols.py`.
"""
