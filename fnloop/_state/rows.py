"""The items of a container that is too long to follow one by one, as one kind of content."""

import gc
import io
import pickle
import zlib
from collections import deque
from collections.abc import Collection, Iterable
from itertools import islice
from types import ModuleType
from typing import Any, Final

import attrs
import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fnloop._state import kinds
from fnloop._state.kinds import ATOMS, MISSING, Content, Keyed
from fnloop._state.libraries import by_class
from fnloop._torch.digests import digest, digests_of_samples, digests_of_tensors

MOST_FOLLOWED: Final = 5_000
"""A longer container's plain items are not followed."""
MOST_SEARCHED: Final = 64
"""The same for a search, and for a dataset's tensors."""
LEAVES: Final = ATOMS | {bytes, complex, ModuleType}
ARRAYS: Final = {Tensor, nn.Parameter, np.ndarray}
CONTAINERS: Final = (dict, list, tuple, deque, set)
_PLAIN: Final = LEAVES | ARRAYS
_SAMPLED: Final = 16
_MOST_BYTES: Final = 2**25
_AT_ONCE: Final = 64
_BYTES_OF_AN_OBJECT: Final = 2**9
"""Reading an object through Python takes about as long as pickling so many bytes."""
_LARGEST_READ: Final = 2**16
_OTHER_ITEMS: Final = "it begins with other items than it did"


@attrs.frozen(eq=False, weakref_slot=False)
class Rows:
    container: object
    items: dict[Any, object] | list[object]
    """Those that the container began with, wherever they are now."""

    def values(self) -> list[object]:
        return [*self.items.values()] if isinstance(self.items, dict) else self.items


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


class _Reader(pickle.Pickler):
    """pickle reads built-in values quickly. Others are set aside, as their code must not run."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.others: list[Any] = []

    def reducer_override(self, value: object) -> Any:
        if value is tuple:
            return NotImplemented
        self.others.append(value)
        return tuple, ()


def _mark(rows: Rows, most_bytes: int) -> object:
    """It reads them in an order that spreads evenly, until it has read enough."""
    items, left, total = rows.values(), min(most_bytes, _MOST_BYTES), 0
    stride = len(items) // _AT_ONCE + 1
    for offset in range(stride):
        reader, tensors = _Reader(file := io.BytesIO()), list[Tensor]()
        reader.dump(items[offset::stride])
        for each in islice(reader.others, _MOST_BYTES // _BYTES_OF_AN_OBJECT):  # The list grows.
            if isinstance(each, Tensor):
                tensors += [each] * kinds.has_values(each)
            elif held := _held_by(each):
                reader.dump(held)
        small = [each for each in tensors if kinds.size_of(each) <= _LARGEST_READ]
        large = [each for each in tensors if kinds.size_of(each) > _LARGEST_READ]
        total = zlib.crc32(file.getvalue(), total)
        if tensors:
            total = digest([digests_of_tensors(small), digests_of_samples(large)], total)
        left -= file.tell() + _BYTES_OF_AN_OBJECT * len(reader.others)
        left -= sum(map(kinds.size_of, small)) + _LARGEST_READ * len(large)
        if left < 0:
            break
    return total


def _held_by(value: Any) -> object:
    if issubclass(type(value), tuple):
        return [*tuple.__iter__(value)]
    if isinstance(value, np.generic):
        return value.tobytes()
    return not callable(value) and [
        kind.mark(value, _LARGEST_READ) if isinstance(kind, Content) else kind.read(value)
        for kind in kinds.kinds_of(type(value))
    ]


def _write(rows: Rows, saved: Any) -> None:
    is_keyed = isinstance(rows.items, dict)
    if isinstance(rows.container, set):
        raise ValueError("the items of so long a set cannot be told apart")
    if len(saved) != len(rows.items) or (is_keyed and not all(k in saved for k in rows.items)):
        raise ValueError(_OTHER_ITEMS)
    for key, row in rows.items.items() if isinstance(rows.items, dict) else enumerate(rows.items):
        _refill(row, saved[key])


def _refill(row: Any, saved: Any) -> None:
    """The row stays the same object, as the container's own changes refer to it."""
    own = kinds.kinds_of(type(row))
    if kinds.same(row, saved) or not (own or type(row) in ATOMS or isinstance(row, tuple)):
        return
    if type(row) in ATOMS or (type(row) is not type(saved) and kinds.TENSOR not in own):
        raise ValueError(_OTHER_ITEMS)
    if isinstance(row, tuple):
        for each in zip(row, saved, strict=True):
            _refill(*each)
    if kinds.TENSOR in own or (kinds.ARRAY in own and not row.dtype.hasobject):
        # An expanded tensor or a read-only array cannot be written, and so has not changed.
        own = own[:1] if digest(row) != digest(saved) else ()
    for kind in own:
        if isinstance(kind, Keyed):
            slots = kind.read(saved)
            kinds.write_slots(row, kind, dict.fromkeys(kind.read(row), MISSING) | slots, slots)
        elif kind.write and not (kind is kinds.ARRAY and row.dtype.hasobject):
            kind.write(row, kind.read(saved))


ROWS: Final = Content("rows", _mark, lambda rows: rows.items.copy(), _write)
LARGE: Final = (kinds.TENSOR, kinds.ARRAY, ROWS)
"""The kinds of content that are not copied without a reason."""
