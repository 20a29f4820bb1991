"""Turning state into data that `weights_only=True` loads, and back.

`encode` gives two things. The plain data reads naturally without fnloop: a NumPy scalar is a
number, an attrs instance is a dict. The note beside it says which parts were something else.
"""

import dataclasses
import enum
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, datetime, timedelta
from typing import Any, Final, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

import fnloop
from fnloop import _arguments as arguments
from fnloop._torch import compat
from fnloop._torch.nested import declared_fields, walk
from fnloop._torch.ranks import is_sharded

Path: TypeAlias = tuple[object, ...]
Note: TypeAlias = "tuple[str, Any, dict[Any, Note]] | None"
"""A kind, its detail, and the notes of the items inside. `None` if nothing was changed."""
Keep: TypeAlias = Callable[[Tensor, Path], object]
"""Gives what stands for a tensor in the plain data."""

_ATOMS: Final = frozenset(
    {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
)
_WIDEST_INT: Final = 2_000
"""The most bits of a plain integer. torch cannot read how pickle writes 255 bytes or more."""
_FACTORIES: Final = {kind.__name__: kind for kind in (int, float, str, list, dict, set, Counter)}
_MAPPINGS: Final[dict[str, Any]] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BUILDERS: Final[dict[str, Callable[[Any, Any], object]]] = {
    "same": lambda plain, _: plain,
    "set": lambda plain, _: set(plain),
    "frozenset": lambda plain, _: frozenset(plain),
    "deque": deque,
    "range": lambda plain, _: range(*plain),
    "int": lambda plain, _: int(plain, 16),
    "bytes": lambda plain, _: plain.encode("latin-1"),
    "path": lambda plain, _: pathlib.Path(plain),
    "date": lambda plain, _: date.fromisoformat(plain),
    "datetime": lambda plain, _: datetime.fromisoformat(plain),
    "timedelta": lambda plain, _: timedelta(*plain),
    "numpy": lambda plain, dtype: np.dtype(dtype).type(plain),
    "array": lambda plain, dtype: np.array(
        plain.numpy() if torch.is_tensor(plain) else plain, dtype
    ),
    "pairs": lambda plain, kind: _MAPPINGS[kind](dict(plain)),
    "defaultdict": lambda plain, factory: defaultdict(_FACTORIES.get(factory), plain),
}


class UnsavableError(TypeError):
    """State that could not be loaded back safely."""


def copied(tensor: Tensor, path: Path) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def encode(value: Any, path: Path, keep: Keep = copied) -> tuple[Any, Note]:
    """The plain data and its note. Neither shares anything that can change with `value`."""
    kind = type(value)
    if kind in _ATOMS and not (kind is int and value.bit_length() > _WIDEST_INT):
        return value, None
    if isinstance(value, Tensor):
        if is_sharded(value):
            return keep(value, path), ("sharded", None, {})
        if kind in (Tensor, torch.nn.Parameter):
            return keep(value, path), None if value.is_cpu else ("device", str(value.device), {})
    if kind in (list, tuple):
        plain, inner = _items(value, path, keep)
        return kind(plain), ("same", None, inner) if inner else None
    if kind in (dict, OrderedDict, Counter) and _are_atoms(value):
        plain, inner = _items(value.values(), path, keep, keys=value)
        mapping = kind(dict(zip(value, plain, strict=True)))
        if kind is OrderedDict and (versions := compat.module_versions(value)) is not None:
            compat.set_module_versions(mapping, encode(versions, path, keep)[0])
        return mapping, ("same", None, inner) if inner else None
    name, detail, simpler = _simplified(value, path)
    plain, note = encode(simpler, path, keep)
    return plain, (name, detail, {None: note} if note else {})


def _items(
    values: Iterable[object], path: Path, keep: Keep, keys: Iterable[object] | None = None
) -> tuple[list[object], dict[Any, Note]]:
    plain = list(values)
    inner: dict[Any, Note] = {}
    if not _are_atoms(plain):
        for index, key in enumerate(range(len(plain)) if keys is None else keys):
            plain[index], note = encode(plain[index], (*path, key), keep)
            if note:
                inner[key] = note
    return plain, inner


def _are_atoms(values: Collection[Any]) -> bool:
    kinds = set(map(type, values))
    whole = (each for each in values if type(each) is int) if len(kinds) > 1 else values
    too_wide = int in kinds and max(map(int.bit_length, whole)) > _WIDEST_INT
    return kinds <= _ATOMS and not too_wide


def _simplified(value: Any, path: Path) -> tuple[str, object, object]:
    """A kind, its detail, and the value in simpler terms."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return "enum", _address(kind), value.value
    if isinstance(value, np.number | np.bool_ | np.str_) and type(value.item()) in _ATOMS:
        return "numpy", value.dtype.str, value.item()
    if kind is np.ndarray and value.dtype.kind in "biufcUS":
        # Tensors of the wider unsigned types do not survive every way of pickling.
        numeric = value.dtype.kind in "bifc" or value.dtype == np.uint8
        if numeric:
            return "array", value.dtype.str, torch.tensor(value.copy(), device="cpu")
        empty = not value.size  # A list would lose its shape.
        items = torch.empty(value.shape, device="cpu") if empty else value.tolist()
        return "array", value.dtype.str, items
    if kind in (set, frozenset, deque):
        return kind.__name__, getattr(value, "maxlen", None), list(value)
    if kind in (dict, OrderedDict, Counter):
        return "pairs", kind.__name__, list(value.items())
    if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        return "defaultdict", getattr(value.default_factory, "__name__", None), dict(value)
    if kind is range:
        return "range", None, (value.start, value.stop, value.step)
    if kind is int:
        return "int", None, hex(value)
    if kind in (date, datetime):
        return kind.__name__, None, value.isoformat()
    if kind is timedelta:
        return "timedelta", None, (value.days, value.seconds, value.microseconds)
    if kind is bytes:
        return "bytes", None, value.decode("latin-1")
    if isinstance(value, pathlib.PurePath):
        return "path", None, str(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", _address(kind), tuple(value)
    if _is_record(kind) and not isinstance(value, dict):
        fields = {name: getattr(value, name, None) for name in declared_fields(kind)}
        attributes = getattr(value, "__dict__", {}).items()
        others = {k: v for k, v in attributes if k not in fields and not k.startswith("__")}
        return "record", _address(kind), fields | ({"__dict__": others} if others else {})
    where = f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"
    raise UnsavableError(
        f"{where} is {arguments.shown(value)}, of type {kind.__name__}, which a checkpoint could "
        "not load back safely. Keep state to numbers, strings, tensors, arrays, containers, enums, "
        "named tuples, dataclasses and attrs classes; leave functions and other objects out of it."
    )


def decode(
    plain: Any,
    note: Note,
    *,
    known: Iterable[type] = (),
    shard: Callable[[Any], object] = lambda key: key,
    device: Callable[[str], torch.device | str] = lambda saved: "cpu",
) -> Any:
    """The value that was encoded.

    Args:
        known: Classes to prefer where several have one name, as local ones may.
        shard: Gives a sharded tensor from what stands for it.
        device: Gives the device for a tensor, from the accelerator that it was saved from.
    """
    classes = {_address(kind): kind for kind in known}

    def rebuilt(plain: Any, note: Note) -> Any:
        if note is None:
            return plain
        name, detail, inner = note
        if name == "sharded":
            return shard(plain)
        if name == "device":
            return plain.to(device(detail))
        if name != "same":
            plain = rebuilt(plain, inner.get(None))
        elif isinstance(plain, dict):
            plain.update({key: rebuilt(plain[key], each) for key, each in inner.items()})
        else:
            plain = type(plain)(rebuilt(item, inner.get(i)) for i, item in enumerate(plain))
        if name in _BUILDERS:
            return _BUILDERS[name](plain, detail)
        if detail not in classes:
            classes[detail] = class_at(*detail)
        return _instance(name, classes[detail], plain)

    return rebuilt(plain, note)


def classes_in(value: object) -> Iterator[type]:
    """The types of a value and of all that it holds."""
    for each in walk(value):
        yield type(each)
        if isinstance(each, dict | set | frozenset | deque):  # `walk` leaves out keys and members.
            yield from classes_in([*each])


def _instance(name: str, kind: type, plain: Any) -> object:
    """Rebuild an instance, without calling any constructor that a file could name."""
    if name == "enum" and issubclass(kind, enum.Enum):
        return kind(plain)
    if name == "namedtuple" and len(getattr(kind, "_fields", ())) == len(plain):
        return tuple.__new__(kind, plain)
    if name == "record" and _is_record(kind):
        record: object = object.__new__(kind)
        if set(declared_fields(kind)) == set(plain) - {"__dict__"}:
            others = plain.pop("__dict__", {})
            for field, value in (plain | others).items():
                object.__setattr__(record, field, value)
            return record
    raise ValueError(
        f"The class {kind.__qualname__} has changed since the checkpoint was saved, when it held "
        f"{arguments.shown(plain)}. Give it those fields again, or start in a new folder."
    )


def _address(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def class_at(module: str, name: str) -> type:
    """Find a class among those that exist already. A file imports nothing that it names."""
    if module.startswith("fnloop.") and module not in sys.modules:
        for package in (fnloop, fnloop.probes, fnloop.sinks):  # Their names load lazily.
            for public in package.__all__:
                getattr(package, public)
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    # The class may be a local one, or its script may now be imported rather than run.
    waiting: list[type] = [object]
    namesakes = []
    while waiting:
        kind = waiting.pop()
        children: list[type] = type.__subclasses__(kind)
        waiting += [each for each in children if each.__base__ is kind]
        if kind.__qualname__ == name:
            namesakes.append(kind)
    if not namesakes:
        raise ValueError(
            f"The checkpoint holds a {module}.{name}, but no such class is defined. "
            "Import or define it before the run."
        )
    return max(namesakes, key=lambda kind: kind.__module__ == module)


def _is_record(kind: type) -> bool:
    return bool(dataclasses.is_dataclass(kind)) or attrs.has(kind)
