"""The released addresses of classes that now live elsewhere. Pickles and checkpoints hold them."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Final

MODULES: Final = {
    "fnloop._checkpoints.clearml": "fnloop.sinks._clearml_store",
    "fnloop._checkpoints.clearml_tasks": "fnloop.sinks._clearml_tasks",
    "fnloop._interpreter.preview": "fnloop._preview",
    "fnloop._shipped.batches": "fnloop._data.wrappers",
    "fnloop._shipped.forward": "fnloop._training.forward",
    "fnloop._shipped.loader": "fnloop._data.loader",
    "fnloop._shipped.profile": "fnloop._training.profile",
    "fnloop._shipped.records": "fnloop._logging.records",
    "fnloop._shipped.sweep": "fnloop._training.sweep",
    "fnloop._shipped.updates": "fnloop._training.train_step",
}
"""Each released module that is gone, and the one that has its classes now."""

_RELEASED: Final = {now: before for before, now in MODULES.items()} | {
    "fnloop._logging.sink": "fnloop.sinks._protocol",
}
_RELEASED_CLASSES: Final = {("fnloop._language.commands", "Status"): "fnloop._interpreter.snapshot"}


def stored_module(kind: type) -> str:
    """The module by which a checkpoint names a class, which a move must not change."""
    module = _RELEASED_CLASSES.get((kind.__module__, kind.__qualname__), kind.__module__)
    return _RELEASED.get(module, module)


def add_old_modules() -> None:
    """Let pickle import the old names. Each loads its successor only when a class is asked for."""
    for name in {*MODULES, "fnloop._checkpoints", "fnloop._shipped"}:
        stand_in = sys.modules[name] = ModuleType(name)
        vars(stand_in)["__path__"] = []
        if name in MODULES:
            vars(stand_in)["__getattr__"] = partial(_from_successor, name)


def _from_successor(module: str, name: str) -> object:
    if name.startswith("__"):  # Tools that scan sys.modules ask for these, and must import nothing.
        raise AttributeError(name)
    return getattr(importlib.import_module(MODULES[module]), name)
