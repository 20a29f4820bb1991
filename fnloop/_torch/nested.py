"""Looking inside batches and outputs: tuples, lists, mappings, dataclasses and attrs classes."""

import copy
import dataclasses
import numbers
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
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
_DEEPEST: Final = 6
_MOST_ITEMS: Final = 32
"""With `_DEEPEST`, how far to look into an object of unknown kind."""


def map_tensors(fn: Callable[[Tensor], Tensor], value: T) -> T:
    """A copy of `value`, of the same types, with `fn` applied to each tensor in it."""
    return cast("T", _mapped(fn, value, None, _DEEPEST))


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
    if isinstance(value, MutableMapping):
        # Item by item into a copy, as subclasses such as BatchEncoding have state of their own.
        changed = copy_of(value)
        for key, item in value.items():
            changed[key] = _mapped(fn, item, to, depth)
        return changed
    if to is not None and callable(getattr(value, "to", None)):
        return copy.copy(value).to(to)
    if isinstance(value, (tuple, list)):
        items = [_mapped(fn, item, to, depth) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, Mapping):
        return {key: _mapped(fn, item, to, depth) for key, item in value.items()}
    names = field_names(value)
    if not names and _holds_tensors(value, depth):  # Such as a distribution, or a model's cache.
        names, depth = [*vars(value)], depth - 1
    if not names:
        return value
    # Not through the constructor, which may validate, convert or lack some fields.
    duplicate = copy.copy(value)
    for name in names:
        object.__setattr__(duplicate, name, _mapped(fn, getattr(value, name), to, depth))
    return duplicate


def _holds_tensors(value: object, depth: int) -> bool:
    if isinstance(value, _WITHOUT_TENSORS) or not depth:
        return False
    if isinstance(value, Tensor):
        return True
    inside = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", ())
    items = inside.values() if isinstance(inside, dict) else inside
    return any(_holds_tensors(item, depth - 1) for item in islice(items, _MOST_ITEMS))


def copy_of(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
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


def field_names(value: object) -> list[str]:
    """Those of an instance's fields that are set."""
    return [name for name in declared_fields(type(value)) if hasattr(value, name)]


def default_size(batch: object) -> int:
    """The first dimension that a batch's tensors share, or 1 for a plain number."""
    if type(batch) in (tuple, list) and len(pair := cast("list[Any]", batch)) == 2:
        x, y = pair
        if type(x) is Tensor is type(y) and (shared := x.shape[:1]) and shared == y.shape[:1]:
            return shared[0]
    lengths: set[int] = set()
    _collect_lengths((batch,), lengths)
    if len(lengths) == 1:
        return lengths.pop()
    if not lengths and (batch is None or isinstance(batch, numbers.Number | Tensor)):
        return 1
    found = f"tensors of first dimensions {sorted(lengths)}" if lengths else "no tensor to measure"
    raise ValueError(
        f"The size of a batch is needed, but this {type(batch).__name__} has {found}. "
        "Say how to count it with size=, as in fl.Loop(step, size=lambda batch: len(batch[0]))."
    )


def _collect_lengths(items: Iterable[object], lengths: set[int]) -> None:
    for item in items:
        if isinstance(item, (Tensor, np.ndarray)):
            lengths.update(item.shape[:1])
        elif isinstance(item, (tuple, list)):
            _collect_lengths(item, lengths)
        elif isinstance(item, Mapping):
            _collect_lengths(item.values(), lengths)
        else:
            _collect_lengths([getattr(item, name) for name in field_names(item)], lengths)
