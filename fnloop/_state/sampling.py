"""Telling from a few of a long container's items whether they hold only plain data."""

import gc
from collections import deque
from collections.abc import Collection, Iterable
from itertools import islice
from types import ModuleType
from typing import Any, Final

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fnloop._state import kinds
from fnloop._state.kinds import ATOMS
from fnloop._state.libraries import by_class

MOST_FOLLOWED: Final = 5_000
"""A longer container's plain items are not followed."""
MOST_SEARCHED: Final = 64
"""The same for a search, and for a dataset's tensors."""
LEAVES: Final = ATOMS | {bytes, complex, ModuleType}
ARRAYS: Final = {Tensor, nn.Parameter, np.ndarray}
CONTAINERS: Final = (dict, list, tuple, deque, set)
_PLAIN: Final = LEAVES | ARRAYS
_SAMPLED: Final = 16
_MOST_TYPED: Final = 2**17


@by_class
def is_data(kind: type) -> bool:
    return issubclass(kind, DataLoader | Dataset | Sampler)


def sample_of(items: Iterable[object]) -> list[Any] | None:
    """The first few items and what they hold; or `None` if that is more than plain data."""
    inside: list[Any] = [*islice(items, _SAMPLED)]
    for each in islice(inside, 40 * len(inside)):  # The list grows.
        kind = type(each)
        if callable(each) or is_data(kind) or kinds.GENERATOR in kinds.kinds_of(kind):
            return None
        if kind not in _PLAIN:
            holder = each if issubclass(kind, dict | list | tuple) else kinds.ATTRIBUTES.read(each)
            inside += islice(holder.values() if isinstance(holder, dict) else holder, _SAMPLED)
    return inside


def are_leaves(items: Collection[object]) -> bool:
    """Of a million paths, some at even distances stand for the rest."""
    return LEAVES.issuperset(map(type, islice(items, 0, None, len(items) // _MOST_TYPED + 1)))


def odd_types(items: Collection[object], records: list[object]) -> set[type]:
    """The types of the items to follow anyway: a model among numbers, or in one of the records."""
    if any(map(_is_guarded, {*map(type, gc.get_referents(*records))})):
        return {*map(type, items)}
    usual = _PLAIN | {*map(type, islice(items, _SAMPLED))}
    examples = {} if usual.issuperset(map(type, items)) else {type(e): e for e in items}
    return {kind for kind in examples.keys() - usual if sample_of([examples[kind]]) is None}


def records_in(items: Collection[Any]) -> list[object]:
    """What holds the fields of each item that is a short record, unless there are too many."""
    found: list[object] = []
    for item in items if len(items) <= MOST_FOLLOWED else ():
        if (kind := type(item)) in CONTAINERS:
            found += [item] * (len(item) <= MOST_SEARCHED)
        elif kind not in _PLAIN:
            found.append(item if (own := kinds.own_dict(item)) is None else own)
    return found


def _is_guarded(kind: type) -> bool:
    return issubclass(kind, nn.Module) or kinds.GENERATOR in kinds.kinds_of(kind)
