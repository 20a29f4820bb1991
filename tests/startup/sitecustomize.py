"""Python imports this as each child process of the tests starts. See `conftest.py`."""

import gc

gc.set_threshold(100_000)
