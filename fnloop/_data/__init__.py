"""Reading the user's data: the position in it, resuming there, and fnloop's own loaders."""
