"""Proving that a script resumes: short runs of it, unbroken and cut, that are then compared.

`driver.py` makes the attempts, in processes that `processes.py` starts and `launch.py` runs. Inside
each, `run.py` shortens and records every run. `records.py` has what passes between the two sides,
and `verdict.py` words the result. Only the side inside an attempt imports torch.
"""
