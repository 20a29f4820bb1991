"""Helpers for tensors, batches and random states. None of them knows about runs."""
