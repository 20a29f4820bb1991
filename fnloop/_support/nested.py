"""Looking inside batches and outputs: tuples, lists, mappings, dataclasses and attrs classes."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, TypeVar, cast

import attrs
import numpy as np
from torch import Tensor

T = TypeVar("T")


def map_tensors(fn: Callable[[Tensor], Tensor], value: T) -> T:
    """A copy of `value`, of the same types, with `fn` applied to each tensor in it."""
    return cast("T", _mapped(fn, value))


def _mapped(fn: Callable[[Tensor], Tensor], value: object) -> object:
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, (tuple, list)):
        items = [_mapped(fn, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        # Item by item into a copy, as subclasses such as BatchEncoding have state of their own.
        changed: MutableMapping[Any, object] = copy.copy(value)
        for key, item in value.items():
            changed[key] = _mapped(fn, item)
        return changed
    if isinstance(value, Mapping):
        return {key: _mapped(fn, item) for key, item in value.items()}
    if names := field_names(value):
        # Not through the constructor, which may validate, convert or lack some fields.
        duplicate = copy.copy(value)
        for name in names:
            object.__setattr__(duplicate, name, _mapped(fn, getattr(value, name)))
        return duplicate
    return value


def field_names(value: object) -> list[str]:
    """The fields of a dataclass or attrs instance, and none for anything else."""
    if isinstance(value, type):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    kind: type = type(value)
    return list(attrs.fields_dict(kind)) if attrs.has(kind) else []


def default_size(batch: object) -> int:
    """The first dimension that a batch's tensors share, or 1 for a plain number."""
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
