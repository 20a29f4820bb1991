"""Taking a checkpoint: checking, copying and writing it, and removing older ones."""
