"""The path of a record from a probe to a sink. It imports no particular probe or sink."""
