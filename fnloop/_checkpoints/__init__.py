"""The public face of checkpointing, which alone is built on more than public names."""
