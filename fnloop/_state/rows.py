"""The items of a container that is too long to follow one by one, as one kind of content.

A digest stands for each stretch of items. Only the stretches whose digest has changed are saved.
"""

import io
import pickle
import weakref
import zlib
from collections.abc import Mapping
from itertools import chain
from typing import Any, Final

import attrs
import numpy as np
from torch import Tensor, nn

from fnloop._state import kinds
from fnloop._state.kinds import ATOMS, MISSING, Content, Keyed
from fnloop._torch import compat
from fnloop._torch.digests import digest, digests_of_tensors

_STRETCH: Final = 32
_MOST_BYTES: Final = 2**26
"""Beyond this, stretches at even distances stand for the rest."""
_BYTES_OF_AN_OBJECT: Final = 2**8
"""Reading an item, or any object through Python, counts as so many bytes."""
_LARGEST_READ: Final = 2**10
_ARRAYS: Final = (Tensor, np.ndarray)
OTHER_ITEMS: Final = "it begins with other items than it did"
_NO_WAY_BACK: Final = "it has changed further in this process, so start the script again"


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


class Digests:
    """How the items began. It holds none of them, so it may outlast the run."""

    def __init__(self, items: list[object], *, in_data: bool) -> None:
        self._in_data = in_data
        self._arrays: list[tuple[weakref.ref[Any], object]] = []
        self._numbers: dict[int, int] = {}
        self._first: dict[int, int] = {}
        self.types: set[type] = set()
        """Those of the objects that were read, other than built-in values."""
        size = self._read(items[:_STRETCH], notes=True)[1]
        self.stride = size * len(items) // _STRETCH // _MOST_BYTES + 1
        for begin in range(0, len(items), _STRETCH * self.stride):
            self._first[begin] = self._read(items[begin : begin + _STRETCH], notes=True)[0]

    def changed(self, items: list[object]) -> list[int]:
        """The indices of the items that may have changed."""
        found = [
            range(begin, min(begin + _STRETCH, len(items)))
            for begin, first in self._first.items()
            if self._read(items[begin : begin + _STRETCH], notes=False)[0] != first
        ]
        return [*(range(len(items)) if found and self.stride > 1 else chain(*found))]

    def number_of(self, value: object) -> int | None:
        """That of a tensor or array which the items began with."""
        number = self._numbers.get(id(value))
        return None if number is None or self._arrays[number][0]() is not value else number

    def is_unchanged(self, value: object) -> bool:
        number = self.number_of(value)
        return number is not None and self._mark_of(value) == self._arrays[number][1]

    def array(self, number: int, content: object = None) -> object:
        """It is given its saved content in place, as it may be a view of another."""
        if number >= len(self._arrays):
            raise ValueError(OTHER_ITEMS)
        array = self._arrays[number][0]()
        if array is None or (content is None and not self.is_unchanged(array)):
            raise ValueError(_NO_WAY_BACK)
        _refill(array, array if content is None else content)
        return array

    def _mark_of(self, array: Any) -> object:
        if isinstance(array, np.ndarray):
            is_small = array.nbytes <= 8 * _LARGEST_READ
            values = array if is_small else array.flat[:: array.size // 256 | 1]
            return zlib.crc32(values.tobytes())
        # A write through `.data` does not raise the version. Datasets are read at every pass.
        is_read = not self._in_data and array.is_cpu and type(array) in (Tensor, nn.Parameter)
        if is_read and kinds.size_of(array) <= _LARGEST_READ:
            return compat.version_of(array), digests_of_tensors([array])[0]
        return compat.version_of(array)

    def _read(self, items: list[object], *, notes: bool) -> tuple[int, int]:
        """A digest of the items, and the work that it took, in bytes."""
        reader, numbers = _Reader(file := io.BytesIO()), list[int | None]()
        reader.dump(items)
        for each in reader.others:  # The list grows.
            if not issubclass(type(each), _ARRAYS):
                reader.dump(_held_by(each))
            elif notes:
                numbers.append(number := self._numbers.setdefault(id(each), len(self._arrays)))
                if number == len(self._arrays):
                    self._arrays.append((weakref.ref(each), self._mark_of(each)))
            else:
                numbers.append(self.number_of(each) if self.is_unchanged(each) else None)
        reader.dump(numbers)
        self.types.update(map(type, reader.others if notes else ()))
        objects = len(items) + len(reader.others)
        return zlib.crc32(file.getvalue()), file.tell() + _BYTES_OF_AN_OBJECT * objects


def _held_by(value: Any) -> object:
    if issubclass(type(value), tuple):
        return [*tuple.__iter__(value)]
    if issubclass(type(value), np.generic):
        return value.tobytes()
    return not callable(value) and [
        kind.mark(value, _LARGEST_READ) if isinstance(kind, Content) else kind.read(value)
        for kind in kinds.kinds_of(type(value))
    ]


@attrs.define(eq=False, weakref_slot=False)
class Rows:
    container: object
    held: dict[Any, object] | list[object]
    """What the container began with, wherever that is now."""
    in_data: bool
    digests: Digests | None = None
    _indices: dict[int, int] = attrs.Factory(dict)

    def items(self) -> list[object]:
        return [*self.held.values()] if isinstance(self.held, dict) else self.held

    def index_of(self, value: object) -> int | None:
        self._indices = self._indices or {id(row): at for at, row in enumerate(self.items())}
        return self._indices.get(id(value))

    def first(self) -> Digests:
        self.digests = self.digests or Digests(self.items(), in_data=self.in_data)
        return self.digests


def _changed(rows: Rows) -> dict[int, object]:
    items = rows.items()
    return {index: items[index] for index in rows.first().changed(items)}


def _mark(rows: Rows, most_bytes: int) -> object:
    if rows.digests is None:
        rows.first()
        return False
    return bool(_changed(rows))


def _write(rows: Rows, saved: Mapping[int, object]) -> None:
    if not saved.keys() >= _changed(rows).keys():
        raise ValueError(_NO_WAY_BACK)
    items = rows.items()
    for index, row in saved.items():
        _refill(items[index], row)


def _refill(row: Any, saved: Any) -> None:
    """The row stays the same object, as the container's own changes refer to it."""
    own = kinds.kinds_of(type(row))
    if kinds.same(row, saved) or not (own or type(row) in ATOMS or isinstance(row, tuple)):
        return
    if type(row) in ATOMS or (type(row) is not type(saved) and kinds.TENSOR not in own):
        raise ValueError(OTHER_ITEMS)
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


ROWS: Final = Content("rows", _mark, _changed, _write)
LARGE: Final = (kinds.TENSOR, kinds.ARRAY, kinds.FRAME, ROWS)
"""The kinds of content that are not copied without a reason."""
