"""Which rows of the dataset the latest batches had, for data that can tell."""

from collections.abc import Callable, Iterable
from typing import Final, TypeAlias

RowsOf: TypeAlias = Callable[[int, bool], list[object]]
"""Gives a pass's rows from a batch's index, and whether only this rank's are wanted."""

_BATCHES_KEPT: Final = 256


class RowLog:
    def __init__(self) -> None:
        self._passes: list[tuple[int, int, RowsOf]] = []

    def begin(self, begun: int, each: int, rows_of: RowsOf) -> None:
        """A pass goes on after batch number `begun`. A group has `each` of its batches."""
        while len(self._passes) > 1 and self._passes[1][0] < begun - _BATCHES_KEPT:
            del self._passes[0]
        self._passes.append((begun, each, rows_of))

    def of(self, numbers: Iterable[int], *, own: bool = False) -> list[object]:
        found: list[object] = []
        for number in numbers:
            for begun, each, rows_of in [p for p in self._passes if p[0] < number][-1:]:
                first = (number - begun - 1) * each
                found += [
                    row for index in range(first, first + each) for row in rows_of(index, own)
                ]
        return found
