"""Proving that a run resumes, finding where two runs part, and ending one that hangs."""
