"""Probes of the run's own values: metrics, and the step's output."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._language.moments import AfterStep, Moment
from fnloop._shipped.records import Probe, Record, Scalar
from fnloop._support.scalars import Whole, fetch, leaves

O = TypeVar("O")
M_contra = TypeVar("M_contra", bound=Moment, contravariant=True)


class OutputProbe(Probe[M_contra], Protocol[M_contra]):
    """Has a second member, or mypy takes it for a generic function and cannot type the lambda."""

    @property
    def fn(self) -> object: ...


def metrics(*names: str) -> Probe[Moment]:
    """All metrics, or those named: running values when the log fires, final ones as they come."""
    example = 'probes.metrics("loss", "val/accuracy")'
    return Metrics(tuple(arguments.text(name, "A metric's name", example) for name in names))


def output(fn: Callable[[O], object]) -> OutputProbe[AfterStep[object, O]]:
    """`fn(output)`: a number or tensor, tagged `output`, or a dict of them, tagged by its keys."""
    arguments.function(fn, "fn", ("output",), 'probes.output(lambda out: {"loss": out.loss})')
    return Output(fn)


@attrs.frozen
class Metrics:
    names: tuple[str, ...]

    def selects(self, metric: str) -> bool:
        return not self.names or any(f"{metric}/".startswith(f"{name}/") for name in self.names)

    def __call__(self, moment: Moment, /) -> list[Record]:
        running = moment.running
        return [Scalar(name, running[name]) for name in running if self.selects(name)]


@attrs.frozen
class Output(Generic[O]):
    fn: Callable[[O], object]

    def __call__(self, moment: AfterStep[object, O], /) -> list[Record]:
        value = self.fn(moment.output)
        found = leaves("" if hasattr(value, "keys") else "output", value)
        fetch(leaf for _, leaf in found)
        records = []
        for tag, leaf in found:
            if isinstance(leaf, Whole):
                kind = type(leaf.value).__name__
                arguments.warn(f"{tag!r} is a {kind} that cannot be logged. Reduce it to a number.")
            else:
                records.append(Scalar(tag, float(leaf)))
        return records
