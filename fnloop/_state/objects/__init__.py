"""Objects that give their state whole, through a `state_dict`."""
