"""A typed, functional training loop for PyTorch."""

import lazy_loader

from fnloop import _moved

# The public names are listed in __init__.pyi. Each one's module loads when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_moved.add_old_modules()
