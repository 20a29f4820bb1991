"""Replacing functions of other modules for a while, whenever and however they are imported."""

import functools
import glob
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final, TypeAlias, cast

Replacement: TypeAlias = Callable[..., Any]
"""It gets the original function, and then the call's arguments."""
Patches: TypeAlias = dict[str, dict[str, Replacement]]
"""By module and name. A method's name begins with its class's and a dot."""

_BELOW_THE_IMPORT_SYSTEM: Final = {"posix", "nt", "_io"}


@contextmanager
def patched(patches: Patches) -> Iterator[None]:
    patcher = _Patcher(patches)
    patcher.patch([name for name in patches if sys.modules.get(name)])
    sys.meta_path.insert(0, patcher)
    try:
        yield
    finally:
        sys.meta_path.remove(patcher)
        patcher.undo()


class _Function:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, original: Any, replacement: Replacement) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original, self.call = original, functools.partial(replacement, original)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.call(*args, **options)

    def __reduce__(self) -> str:
        return str(self.original.__name__)


class _Patcher:
    """It is also a finder for the import system, to patch the modules that are imported later."""

    def __init__(self, patches: Patches) -> None:
        self._waiting = dict(patches)
        self._functions: list[_Function] = []
        self._methods: list[tuple[object, str, object]] = []

    def patch(self, modules: Sequence[str]) -> None:
        functions = []
        for module in modules:
            for name, replacement in self._waiting.pop(module).items():
                owner, _, method = name.rpartition(".")
                holder = getattr(sys.modules[module], owner) if owner else sys.modules[module]
                functions.append(function := _Function(getattr(holder, method), replacement))
                if owner:
                    setattr(holder, method, functools.partialmethod(function))
                    self._methods.append((holder, method, function.original))
        self._functions += functions
        _rebind({id(each.original): each for each in functions})

    def undo(self) -> None:
        _rebind({id(each): each.original for each in self._functions})
        for holder, method, original in self._methods:
            setattr(holder, method, original)
        for each in self._functions:  # Something may have kept one.
            each.call = each.original

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (patches := self._waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = patches
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if name in self._waiting:
                self.patch([name])

        vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


def _rebind(by_id: dict[int, object]) -> None:
    """Replace objects in every module, as `from os import remove` makes a binding of its own."""
    for name, module in [*sys.modules.items()]:
        if issubclass(type(module), ModuleType) and name not in _BELOW_THE_IMPORT_SYSTEM:
            held = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            if not by_id.keys().isdisjoint(map(id, [*held.values()])):
                held.update({k: by_id[id(v)] for k, v in [*held.items()] if id(v) in by_id})
    # From Python 3.13, `Path.glob` goes through a class that holds such functions.
    for kind in [each for each in vars(glob).values() if isinstance(each, type)]:
        for name, member in [*vars(kind).items()]:
            if type(member) is staticmethod and id(member.__func__) in by_id:
                setattr(kind, name, staticmethod(cast("Any", by_id[id(member.__func__)])))
