"""A value that handlers change in place, and that is saved with the run."""

import copy
from contextlib import nullcontext
from typing import Generic, TypeVar

from fnloop._language.plan import Resource
from fnloop._language.primitives import scope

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
