"""Helpers for tensors, nested batches, random states and torch's objects. None knows about runs."""
