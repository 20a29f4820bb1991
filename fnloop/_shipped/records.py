"""The language between probes, which measure, and sinks, which store."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from fnloop._language.moments import Moment

M_contra = TypeVar("M_contra", bound=Moment, contravariant=True)


class Scalar(NamedTuple):
    """One point of a curve."""

    tag: str
    value: float


Record: TypeAlias = Scalar


class Probe(Protocol[M_contra]):
    """What is measured: a function from a moment to records."""

    def __call__(self, moment: M_contra, /) -> Iterable[Record]: ...


class Writer(Protocol):
    """An open sink."""

    def write(self, step: int, records: Sequence[Record], /) -> None: ...

    def flush(self) -> None:
        """Return once all that was written is stored."""


class Sink(Hashable, Protocol):
    """Where records go: a frozen, hashable value. Equal sinks open once for an outermost run."""

    def open(self, moment: Moment, /) -> AbstractContextManager[Writer]: ...
