"""What goes into a checkpoint, and how each part is loaded back."""
