"""A value that handlers change in place, and that is saved with the run."""

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from fnloop._language.plan import Plan, Resource, plan
from fnloop._language.primitives import scope
from fnloop._state.objects.stateful import SHARES

T = TypeVar("T")


class Cell(Generic[T]):
    def __init__(self, value: T) -> None:
        self.value = value

    def state_dict(self) -> dict[str, T]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, T]) -> None:
        self.value = state["value"]


def cell(name: str, initial: T) -> Resource[Cell[T], object]:
    return scope(lambda moment: nullcontext(Cell(copy.deepcopy(initial))), name=name)


class _Share(Cell[T]):
    def __init__(self, value: T, merge: Callable[[list[T]], T]) -> None:
        self.value, self._merge = value, merge

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, SHARES: None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        taken = state.get(SHARES)
        self.value = state["value"] if taken is None else self._merge([e["value"] for e in taken])


def share_cell(name: str, merge: Callable[[list[T]], T]) -> Resource[Cell[T], object]:
    """A cell for this rank's share of the data. It begins as `merge([])`."""
    return scope(lambda moment: nullcontext(_Share(merge([]), merge)), name=name)


class _Cells:
    """The values of all of a run's cells of one kind, in the order in which they were opened."""

    def __init__(self) -> None:
        self._saved: list[object] = []
        self._cells: dict[object, Cell[Any]] = {}

    def cell_for(self, user: object, initial: Callable[[], T]) -> Cell[T]:
        if user not in self._cells:
            self._cells[user] = Cell(self._saved.pop(0) if self._saved else initial())
        return self._cells[user]

    def state_dict(self) -> dict[str, object]:
        return {"values": [*(each.value for each in self._cells.values()), *self._saved]}

    def load_state_dict(self, state: dict[str, list[object]]) -> None:
        self._saved = state["values"]


@functools.cache
def _cells_of(kind: str) -> Resource[_Cells, object]:
    return scope(lambda moment: nullcontext(_Cells()), name=f"fnloop.{kind}", key=(_Cells, kind))


def numbered_cell(
    kind: str, initial: Callable[[], T]
) -> tuple[Resource[Cell[T], object], Plan[object, object]]:
    """A cell for a plan that has no name of its own, and the whole plan that it needs."""
    cells = _cells_of(kind)
    own = scope(lambda m: nullcontext(m.resource(cells).cell_for(initial, initial)), label=kind)
    return own, plan(cells, own)
