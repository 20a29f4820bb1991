"""Choosing a file, comparing its run with the script, and going on from it."""
