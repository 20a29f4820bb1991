"""The language between probes, which measure, and sinks, which store."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from fnloop._language.moments import Moment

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


class Image(NamedTuple):
    """Pixels from 0 to 255, as height by width by RGB."""

    tag: str
    pixels: np.ndarray[tuple[int, ...], np.dtype[np.uint8]]


class Parameter(NamedTuple):
    """One hyper-parameter. It is written again only if it changes."""

    tag: str
    value: bool | int | float | str | None


Record: TypeAlias = Scalar | Histogram | Text | Image | Parameter


class Notice(NamedTuple):
    """What a probe gives in place of a record, to warn once in a run."""

    message: str


class Probe(Protocol[M_contra]):
    """What is measured: a function from a moment to records."""

    def __call__(self, moment: M_contra, /) -> Iterable[Record | Notice]: ...
