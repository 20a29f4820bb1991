"""The records that probes measure and sinks store."""

import enum
import fnmatch
import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol, Self, TypeAlias, TypeVar

import attrs
import numpy as np
import torch

from fnloop import _tables as tables
from fnloop._language.moments import Moment
from fnloop._language.names import is_under
from fnloop._language.plan import Plan, plan

M_contra = TypeVar("M_contra", bound=Moment, contravariant=True)


class Scalar(NamedTuple):
    """One point of a curve."""

    tag: str
    value: float


scalar_from: Callable[[tuple[str, float]], Scalar] = functools.partial(tuple.__new__, Scalar)
"""Several times as fast as the constructor, for probes that run on every iteration."""


class Histogram(NamedTuple):
    """Finite values in bins. There is one more edge than there are counts."""

    tag: str
    edges: tuple[float, ...]
    counts: tuple[int, ...]
    mean: float
    std: float


class Text(NamedTuple):
    """Plain text. No sink reads it as markup."""

    tag: str
    text: str


class Table(Text):
    """Rows of numbers and plain text. To a sink without tables it is a `Text`, in columns."""

    columns: tuple[str, ...]
    rows: tuple[tuple[bool | int | float | str | None, ...], ...]

    def __new__(cls, tag: str, columns: Iterable[object], rows: Iterable[Iterable[object]]) -> Self:
        header = tuple(str(plain(each)) for each in columns)
        cells = tuple(tuple(map(plain, row)) for row in rows)
        shown = [[cell_text(cell) for cell in row] for row in cells]
        table = super().__new__(cls, tag, tables.Table(header, shown).as_text())
        table.columns, table.rows = header, cells
        return table

    def __reduce__(self) -> tuple[object, ...]:
        return Table, (self.tag, self.columns, self.rows)


def cell_text(cell: object) -> str:
    return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)


class Image(NamedTuple):
    """Pixels from 0 to 255, as height by width by RGB."""

    tag: str
    pixels: np.ndarray[tuple[int, ...], np.dtype[np.uint8]]


class Parameter(NamedTuple):
    """One hyper-parameter. It is written again only if it changes."""

    tag: str
    value: bool | int | float | str | None


def plain(value: object) -> bool | int | float | str | None:
    """A value of exactly one of the types that every tracker and checkpoint takes."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    # A function's own text has an address, which would differ in each process.
    return "".join(str(getattr(value, "__qualname__", value)))


Record: TypeAlias = Scalar | Histogram | Text | Image | Parameter


class Notice(NamedTuple):
    """What a probe gives in place of a record, to warn once in a run."""

    message: str


class Probe(Protocol[M_contra]):
    """What is measured: a function from a moment to records."""

    def __call__(self, moment: M_contra, /) -> Iterable[Record | Notice]: ...


class ProbeNeeds:
    """The base of probes that need something of the run, which `log` provides or checks."""

    __slots__ = ()

    @property
    def needs_output(self) -> bool:
        return False

    @property
    def upkeep(self) -> Plan[object, object]:
        return plan()

    @property
    def needs_samples(self) -> bool:
        return False


@attrs.frozen
class Metrics:
    """`log` writes the final values that it chooses as they come."""

    names: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()

    def selects(self, metric: str) -> bool:
        if self.excluded and any(_matches(metric, name) for name in self.excluded):
            return False
        return (
            not (self.names or self.patterns)
            or any(is_under(metric, name) for name in self.names)
            or any(_matches(metric, pattern) for pattern in self.patterns)
        )

    def unmatched(self, known: Collection[str]) -> list[str]:
        return [
            f"probes.metrics({pattern!r}) matched no metric. These were: {[*known]}. "
            "Correct the pattern, or add what publishes it."
            for pattern in self.patterns
            if not any(_matches(metric, pattern) for metric in known)
        ]

    def __call__(self, moment: Moment, /) -> list[Record]:
        running = moment.running
        if self.names or self.patterns or self.excluded:
            return [Scalar(name, running[name]) for name in running if self.selects(name)]
        return [*map(scalar_from, running.items())]


def _matches(metric: str, pattern: str) -> bool:
    return is_under(metric, pattern) or fnmatch.fnmatchcase(metric, pattern)
