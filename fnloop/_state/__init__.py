"""What a run has changed, and putting it back. Nothing here knows about runs or files.

`kinds.py` says how to read and write each kind of value, `traversal.py` finds the values, and
`baseline.py` compares them with their start.
"""
