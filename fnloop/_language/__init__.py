"""The values that plans are made of. Nothing here imports torch or does I/O."""
