"""The record of a run: what was run, with what, and how each start ended."""
