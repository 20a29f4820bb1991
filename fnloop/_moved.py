"""Classes that have moved or changed since a release, whose pickles and checkpoints must load."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Final, TypeVar

T = TypeVar("T", bound=type)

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
_RELEASED_CLASSES: Final = {("fnloop._language.clock", "Status"): "fnloop._interpreter.snapshot"}


def stored_module(kind: type) -> str:
    """The module by which a checkpoint names a class, which a move must not change."""
    module = _RELEASED_CLASSES.get((kind.__module__, kind.__qualname__), kind.__module__)
    return _RELEASED.get(module, module)


def old_pickles(upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[[T], T]:
    """Decorate an attrs class whose fields have changed. `upgrade` gets those of any pickle."""

    def decorate(kind: T) -> T:
        set_state = vars(kind)["__setstate__"]
        setattr(kind, "__setstate__", lambda self, state: set_state(self, upgrade(state)))  # noqa: B010 - T has no such attribute
        return kind

    return decorate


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
