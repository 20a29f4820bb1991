"""What a metric object's own `state_dict` leaves out, read from its attributes."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Any, Final, TypeAlias

import numpy as np
from torch import Tensor, nn

from fnloop._state import libraries
from fnloop._state.objects import torchmetrics_compat
from fnloop._torch import ranks

Attributes: TypeAlias = dict[tuple[Any, ...], object]
"""Plain values, each under the attribute names and keys that lead to it."""

SIMPLE: Final = (NoneType, bool, int, float, complex, str, bytes)
_DEEPEST: Final = 12
_FACTORIES: Final = (None, int, float, str, list, dict, set, Counter)


def is_ignites(metric: object) -> bool:
    """Its `state_dict` is often incomplete, may fail, and is a collective on several ranks."""
    return any(base.__module__.startswith("ignite.metrics.") for base in type(metric).__mro__)


def of(held: object) -> Attributes:
    """Those of a metric, or of the torchmetrics objects in a module. Anything else has none."""
    found: Attributes = {}
    seen: set[int] = set()

    def visit(path: tuple[object, ...], value: object) -> None:
        if path and is_plain(value):
            found[path] = value
        elif id(value) not in seen and len(path) < _DEEPEST:
            seen.add(id(value))
            for key, item in _inside(value):
                visit((*path, key), item)

    if isinstance(held, nn.Module) or is_metric(held):
        visit((), held)
    return found


def restore(held: object, saved: Attributes) -> None:
    for (*steps, last), value in saved.items():
        holder: Any = held
        try:
            for step in steps:
                is_container = isinstance(holder, dict | list | tuple)
                holder = holder[step] if is_container else dict(_inside(holder))[step]
            if isinstance(holder, dict | list):
                holder[last] = value
            else:
                setattr(holder, str(last), value)
        except LookupError:
            where = ".".join(map(str, [type(held).__name__, *steps]))
            raise ValueError(
                f"The saved metric had {where}, which this one lacks, so its next value would be "
                "wrong. Create it in the constructor, or keep the state as plain data."
            ) from None
        if torchmetrics_compat.is_metric(holder):
            torchmetrics_compat.forget_result(holder)


def is_metric(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("update", "compute"))


def _inside(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, nn.Module):
        is_theirs = torchmetrics_compat.is_metric
        if is_theirs(value):
            return [*torchmetrics_compat.fields_of(value), *value.named_children()]
        return [(name, module) for name, module in value.named_modules() if is_theirs(module)]
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if is_plain(key)]
    if isinstance(value, list | tuple):  # A tuple's own items cannot be set.
        return [(n, v) for n, v in enumerate(value) if isinstance(value, list) or not is_plain(v)]
    # Other libraries' objects, such as a tokenizer, are a metric's settings.
    if is_metric(value) or libraries.is_local(type(value).__module__):
        return getattr(value, "__dict__", {}).items() if not isinstance(value, type) else ()
    return ()


def is_plain(value: object) -> bool:
    kind = type(value)
    if kind in (list, tuple, set, frozenset, deque) and isinstance(value, Iterable):
        return all(map(is_plain, value))
    if kind in (dict, OrderedDict, Counter, defaultdict) and isinstance(value, Mapping):
        usual = getattr(value, "default_factory", None) in _FACTORIES
        return usual and all(map(is_plain, value.items()))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufcUS"
    if isinstance(value, Tensor):
        return kind is Tensor and not ranks.is_sharded(value)
    return kind in SIMPLE or isinstance(value, np.number | np.bool_ | enum.Enum)
