"""A typed, functional training loop for PyTorch."""

import importlib
import os

import lazy_loader

# The public names are listed in __init__.pyi. Each one's module loads when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if rehearsal := os.environ.get("FNLOOP_REHEARSAL"):  # This reaches a script's spawned ranks too.
    importlib.import_module("fnloop._debug.rehearsal.protection").protect_this_process(rehearsal)
del importlib, os, rehearsal
