"""Entries as they wait in the queue."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, overload

from fnloop._logging.records import Scalar
from fnloop._logging.sink import Entry

Row: TypeAlias = tuple[Any, ...]
"""Weight, step and time; then a tag and a value for each scalar, or `None` and any other record.

The garbage collector soon ignores a flat tuple of numbers and strings. Waiting named tuples set
off full collections, which doubled the cost of logging on every step.
"""


def count(row: Row) -> int:
    return (len(row) - 3) // 2


def _entry(row: Row) -> Entry:
    new = tuple.__new__  # This is twice as fast as the named tuples' own constructors.
    records = [
        row[at + 1] if row[at] is None else new(Scalar, row[at : at + 2])
        for at in range(3, len(row), 2)
    ]
    return new(Entry, (row[1], row[2], records))


class Batch(Sequence[Entry]):
    """Builds each entry only when it is read."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Entry]:
        return map(_entry, self.rows)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return Batch(self.rows[index]) if isinstance(index, slice) else _entry(self.rows[index])
