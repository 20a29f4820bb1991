"""Means, metric objects and evaluation, built only from names that users have too."""
