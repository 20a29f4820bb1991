"""Nested values such as batches: mappings, tuples, lists, dataclasses and attrs classes.

`children` and `with_children` are the only functions that know these containers.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import islice
from types import FunctionType, ModuleType, NoneType
from typing import Any, Final, TypeVar, cast

import attrs
import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_WITHOUT_TENSORS: Final = (
    str,
    int,
    float,
    NoneType,
    type,
    FunctionType,
    ModuleType,
    torch.nn.Module,
)
_LEAVES: Final = (Tensor, np.ndarray, str, int, float)
_DEEPEST: Final = 6
_MOST_ITEMS: Final = 32
"""With `_DEEPEST`, how far to look into an object of unknown kind."""


def children(value: object) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or field name. For anything else it is `None`."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=False))
    names = [name for name in declared_fields(type(value)) if hasattr(value, name)]
    return {name: getattr(value, name) for name in names} if names else None


def with_children(value: Any, items: Mapping[Any, object]) -> object:
    """A copy of a container with these children. A read-only mapping becomes a dict."""
    if isinstance(value, MutableMapping):
        # The items go into a copy, as subclasses such as BatchEncoding have state of their own.
        changed = _copy_of(value)
        for key, item in items.items():
            changed[key] = item
        return changed
    if isinstance(value, Mapping):
        return {**value, **items}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([*items.values()])
    # The constructor is avoided, as it may validate, convert or lack some fields.
    duplicate = copy.copy(value)
    for name, item in items.items():
        object.__setattr__(duplicate, name, item)
    return duplicate


def walk(value: object) -> Iterator[object]:
    """The value, and then all that is nested in it."""
    yield value
    if not isinstance(value, _LEAVES):
        for child in (children(value) or {}).values():
            yield from walk(child)


def map_tensors(fn: Callable[[Tensor], Tensor], value: T) -> T:
    """A copy of `value`, of the same types, with `fn` applied to each tensor in it."""
    return cast("T", _mapped(fn, value, None, _DEEPEST))


def tensors_in(value: object) -> list[Tensor]:
    """Those that `map_tensors` visits."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def moved(value: T, device: torch.device) -> T:
    """Like `map_tensors`, but an object with a `to` of its own knows best what to move."""
    # A copy to the host that does not block may be read before it has arrived.
    non_blocking = device.type == "cuda"
    return cast(
        "T", _mapped(lambda t: t.to(device, non_blocking=non_blocking), value, device, _DEEPEST)
    )


def _mapped(fn: Callable[[Tensor], Tensor], value: Any, to: object, depth: int) -> object:
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, _WITHOUT_TENSORS):
        return value
    if (
        to is not None
        and callable(getattr(value, "to", None))
        and not isinstance(value, MutableMapping)
    ):
        return copy.copy(value).to(to)
    items = children(value)
    if items is None and _holds_tensors(value, depth):  # It may be a distribution, or a cache.
        items, depth = vars(value), depth - 1
    if items is None:
        return value
    return with_children(value, {key: _mapped(fn, item, to, depth) for key, item in items.items()})


def _holds_tensors(value: object, depth: int) -> bool:
    if isinstance(value, _WITHOUT_TENSORS) or not depth:
        return False
    if isinstance(value, Tensor):
        return True
    inside = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", ())
    items = inside.values() if isinstance(inside, dict) else inside
    return any(_holds_tensors(item, depth - 1) for item in islice(items, _MOST_ITEMS))


def _copy_of(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A copy whose items can be set without changing the original, even if it wraps a dict."""
    duplicate = copy.copy(mapping)
    if not isinstance(mapping, dict | UserDict):
        held = getattr(duplicate, "__dict__", {})
        held.update({k: copy.copy(v) for k, v in held.items() if isinstance(v, MutableMapping)})
    return duplicate


def declared_fields(kind: type) -> list[str]:
    """The fields of a dataclass or attrs class, and none for any other."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(attrs.fields_dict(kind)) if attrs.has(kind) else []
