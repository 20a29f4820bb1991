"""The search for what a step, a handler or the data holds: generators, models, optimizers.

It follows attributes, containers, closures, partials, and the globals that the user's own functions
read. It runs none of the user's code.
"""

import argparse
import dis
import functools
import os
import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from fnloop._torch import compat

T = TypeVar("T")

Trainer: TypeAlias = Optimizer | LRScheduler | GradScaler
_Edges: TypeAlias = Iterable[tuple[str, object]]
"""What an object holds. A name is a suffix such as `.rng` or `[0]`, a variable's, or empty."""

MOST_OBJECTS: Final = 200_000
_LONGEST_WHOLE: Final = {dict: 1_000, list: 100}
"""In a longer container, the first few items of each type stand for the rest."""
_OF_EACH_TYPE: Final = 3
_MOST_TYPES_READ: Final = 20_000

_ATOMS: Final = frozenset({str, bytes, int, float, bool, complex, NoneType, Tensor, nn.Parameter})
_OPAQUE_MODULES: Final = (
    # These hold no state of the training, and a generator of theirs must not be rewound.
    *("clearml", "mlflow", "polyaxon", "traceml", "visdom", "wandb", "optuna", "ray", "fsspec"),
    *("tensorboard", "matplotlib", "IPython", "rich", "tqdm", "pandas", "pyarrow", "numpy"),
    *("torch._", "torch.distributed", "torch.fx", "torch.utils.tensorboard"),
    *("fnloop.sinks", "fnloop._logging", "fnloop._interpreter", "fnloop._checkpoint.stores"),
    *("fnloop._language.moments", "fnloop._fingerprints", "fnloop._torch.fingerprints"),
    "fnloop._rehearsal",
)
_SPECIAL_METHODS: Final = {"__call__", "__getitem__", "__getitems__", "__iter__", "__next__"}
_MODULE_INTERNALS: Final = frozenset(vars(nn.Module()))
_STANDARD_LIBRARY: Final = sysconfig.get_path("stdlib") + os.sep


class Found(NamedTuple):
    name: str
    """How the user's code would name it, such as `rng` or `config["noise"].generator`."""
    value: Any
    in_data: bool
    """Whether it is, or was reached through, a loader, dataset or sampler."""


class Search(NamedTuple):
    found: list[Found]
    complete: bool
    """It is false if the search gave up after `MOST_OBJECTS`."""


def search(roots: _Edges, wanted: Callable[[type], bool]) -> Search:
    """The objects of the wanted types that the roots hold, nearest first."""
    roots, whole = list(roots), set[int]()
    while True:
        result, promising = _search(roots, wanted, whole)
        if not promising or not result.complete:
            return result
        whole |= promising  # One item of these containers held something, so others may too.


def _search(
    roots: _Edges, wanted: Callable[[type], bool], whole: set[int]
) -> tuple[Search, set[int]]:
    found: list[Found] = []
    promising: set[int] = set()
    seen: dict[int, object] = {}
    kinds: dict[type, tuple[bool, bool, Callable[[Any], _Edges] | None]] = {}
    waiting = deque((name or _title(value), value, False, 0) for name, value in roots)
    while waiting and len(seen) < MOST_OBJECTS:
        name, value, in_data, sampled_from = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if (kind := type(value)) not in kinds:
            is_data = issubclass(kind, DataLoader | Dataset | Sampler)
            kinds[kind] = (wanted(kind), is_data, _reader_of(kind))
        is_wanted, is_data, read = kinds[kind]
        in_data = in_data or is_data
        if is_wanted:
            found.append(Found(name, value, in_data))
            promising.add(sampled_from)
        if read is _in_container and id(value) not in whole and _is_long(value):
            read, sampled_from = _some_items, id(value)
        for step, held in read(value) if read else ():
            if type(held) not in _ATOMS and id(held) not in seen:
                waiting.append((_joined(name, step, held), held, in_data, sampled_from))
    return Search(found, not waiting), promising - {0}


def _joined(name: str, step: str, held: object) -> str:
    if step[:1] in (".", "["):
        return name + step if name else _title(held)
    return step or _title(held)


def _title(value: object) -> str:
    """The name of an object that only fnloop holds, which must not depend on fnloop's insides."""
    return "" if isinstance(value, list | tuple | dict) else type(value).__name__


def reached(kind: type[T], *roots: object) -> list[T]:
    """The instances of a class that the roots are or hold."""
    result = search((("", root) for root in roots), lambda each: issubclass(each, kind))
    return [each.value for each in result.found]


def trainers_in(*roots: object) -> list[Trainer]:
    """The optimizers, schedulers and enabled scalers that the roots hold."""
    found = reached(cast("type[Trainer]", Trainer), *roots)
    return [each for each in found if not isinstance(each, GradScaler) or each.is_enabled()]


def schedulers_within(objects: Iterable[object]) -> list[LRScheduler]:
    """The schedulers among the objects, and those that they chain."""
    outer = [each for each in objects if isinstance(each, LRScheduler)]
    inner = [each for scheduler in outer for each in compat.chained_schedulers(scheduler)]
    return outer + schedulers_within(inner) if inner else outer


def _reader_of(kind: type) -> Callable[[Any], _Edges] | None:
    for bases, read in _READERS:
        if issubclass(kind, bases):
            return read
    if is_opaque(kind):
        return None
    return _unnamed_attributes if str(kind.__module__).startswith("fnloop.") else attributes_of


def is_opaque(kind: type) -> bool:
    """Whether its instances are not looked into."""
    if issubclass(kind, SimpleNamespace | argparse.Namespace | UserDict | UserList):
        return False
    return _is_opaque_module(str(kind.__module__)) or issubclass(kind, Tensor | np.ndarray)


@functools.cache
def _is_opaque_module(module: str) -> bool:
    standard = module.partition(".")[0] in sys.stdlib_module_names and not is_users(module)
    prefixes = tuple(name if name[-1] == "_" else f"{name}." for name in _OPAQUE_MODULES)
    return standard or f"{module}.".startswith(prefixes)


@functools.cache
def is_users(module: str) -> bool:
    """Whether a module is the user's own, rather than installed."""
    if module.partition(".")[0] == "fnloop" and module != "fnloop.demo":
        return False
    path = getattr(sys.modules.get(module), "__file__", None)
    if not isinstance(path, str):  # It is built in, or a notebook's cell.
        return module.partition(".")[0] not in sys.stdlib_module_names
    return not (path.startswith(_STANDARD_LIBRARY) or "-packages" in path)


def _base_of(container: object) -> Any:
    """Containers are read through their built-in base, as a subclass may run the user's code."""
    return next(base for base in _CONTAINERS if issubclass(type(container), base))


def _is_long(container: object) -> bool:
    base = _base_of(container)
    return bool(base.__len__(container) > _LONGEST_WHOLE[dict if base is dict else list])


def _pairs(container: Any) -> Iterable[tuple[object, object]]:
    base = _base_of(container)
    return dict.items(container) if base is dict else enumerate(base.__iter__(container))


def _in_container(container: object) -> _Edges:
    pairs = [*_pairs(container)]  # It is copied in one step, as another thread may change it.
    items = [(_index(key), item) for key, item in pairs if type(item) not in _ATOMS]
    return items if type(container) in _CONTAINERS else [*items, *attributes_of(container)]


def _index(key: object) -> str:
    return f"[{key!r}]" if type(key) in (str, int) else "[...]"


def _some_items(container: object) -> Iterator[tuple[str, object]]:
    base = _base_of(container)
    every = dict.values(cast("Any", container)) if base is dict else base.__iter__(container)
    kinds = [*map(type, islice(every, _MOST_TYPES_READ))]
    for kind in [kind for kind in dict.fromkeys(kinds) if kind not in _ATOMS]:
        index = -1
        with suppress(ValueError, StopIteration):
            for _ in range(_OF_EACH_TYPE):
                index = kinds.index(kind, index + 1)
                key, item = next(islice(_pairs(container), index, None))
                yield _index(key), item
    yield from attributes_of(container)


def attributes_of(holder: object) -> list[tuple[str, object]]:
    """An instance's attributes, read past any property, and its class if that is the user's."""
    kind, found = type(holder), []
    with suppress(AttributeError, TypeError):
        found = [*object.__getattribute__(holder, "__dict__").items()]
    for base in kind.__mro__[:-1]:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found.append((name, slot.__get__(holder)))
    edges = [(f".{name}", value) for name, value in found if type(value) not in _ATOMS]
    return [*edges, ("", kind)] if is_users(str(kind.__module__)) else edges


def _unnamed_attributes(holder: object) -> _Edges:
    return [("", value) for _, value in attributes_of(holder)]


def _in_module(module: nn.Module) -> Iterator[tuple[str, object]]:
    held = vars(module)
    for name, value in [*held.items()]:
        if name == compat.SUBMODULES:
            for key, child in value.items():
                yield f".{key}", child
        elif name not in _MODULE_INTERNALS or ("hook" in name and value):
            yield f".{name}", value
    if is_users(str(type(module).__module__)):
        yield "", type(module)


def _in_class(kind: type) -> Iterator[tuple[str, object]]:
    for base in kind.__mro__:
        for name, value in [*vars(base).items()] if is_users(str(base.__module__)) else ():
            # A constructor has run already, and the class's other special entries hold no state.
            if name in _SPECIAL_METHODS or name[:2] != "__":
                held = value.fget if isinstance(value, property) else value
                held = held.__func__ if isinstance(held, staticmethod | classmethod) else held
                yield f"{base.__name__}.{name}", held


def variables_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Its closure, its defaults and the globals that it reads. Only the user's own have names."""
    code, module = function.__code__, str(function.__globals__.get("__name__"))
    named = is_users(module)
    variables: list[tuple[str, object]] = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables.append((name, cell.cell_contents))
    positional = reversed(code.co_varnames[: code.co_argcount])
    variables += zip(positional, reversed(function.__defaults__ or ()), strict=False)
    variables += (function.__kwdefaults__ or {}).items()
    loaded, mentioned = names_in(code) if named else ((), ())
    variables += [(name, function.__globals__.get(name)) for name in loaded]
    for name, value in variables:
        if not isinstance(value, ModuleType):
            yield name if named else "", value
        elif is_users(value.__name__):
            yield from ((f"{name}.{each}", vars(value).get(each)) for each in mentioned)
    yield "", vars(function).get("__wrapped__")


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code reads, and all the globals and attributes that it mentions."""
    loaded = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    mentioned = [*code.co_names]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loaded += names_in(inner)[0]
            mentioned += names_in(inner)[1]
    return tuple(dict.fromkeys(loaded)), tuple(dict.fromkeys(mentioned))


def _in_partial(partial: functools.partial[object]) -> _Edges:
    return [("", partial.func), *(("", each) for each in partial.args), *partial.keywords.items()]


_CONTAINERS: Final = (dict, list, tuple, deque)
_READERS: Final[list[tuple[Any, Callable[[Any], _Edges]]]] = [
    (FunctionType, variables_of),
    (MethodType, lambda method: [("", method.__self__), ("", method.__func__)]),
    (BuiltinMethodType, lambda method: [("", method.__self__)]),
    (functools.partial, _in_partial),
    (type, _in_class),
    (nn.Module, _in_module),
    (_CONTAINERS, _in_container),
]
