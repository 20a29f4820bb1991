"""What a checkpoint file contains. A change here may be a change of the format."""
