"""Recording digests of a run, and finding where two runs part."""
