"""Probes of the run's own values: metrics, the step's output, the clock and folds."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, Literal, Never, Protocol, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._language.clock import Clock
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Fold
from fnloop._logging.records import (
    Metrics,
    Notice,
    Probe,
    ProbeNeeds,
    Record,
    Scalar,
    Text,
)
from fnloop._torch.nested import children
from fnloop._torch.scalars import NonNumber, fetch, leaves

O = TypeVar("O")
S = TypeVar("S")
M_contra = TypeVar("M_contra", bound=Moment, contravariant=True)


class OutputProbe(Probe[M_contra], Protocol[M_contra]):
    """A probe with a second member, without which mypy cannot infer the type of its lambda."""

    @property
    def fn(self) -> object: ...


def metrics(*names: str, exclude: Iterable[str] = ()) -> Probe[Moment]:
    """All metrics, or some: running values when the log fires, final ones as they come.

    A name such as `"val"` also chooses all under it. One with `*`, `?` or `[` is a shell pattern.
    `exclude` leaves out what such names and patterns would choose.

    Example:
        >>> logging = fl.log(Events.EPOCH_COMPLETED, sinks.Console(), probes.metrics("loss"))
        >>> result = fl.Loop(float).run([1, 2], fl.mean("loss", abs), logging)
        2  loss  1.5
    """
    example = 'probes.metrics("loss", "val/*")'
    given = [arguments.text(name, "A metric's name", example) for name in names]
    excluded = arguments.texts(exclude, "A name in exclude", 'exclude=["val"]')
    patterns = tuple(name for name in given if not set("*?[").isdisjoint(name))
    return Metrics(tuple(name for name in given if name not in patterns), patterns, excluded)


def output(fn: Callable[[O], object]) -> OutputProbe[AfterStep[object, O]]:
    """`fn(output)`: a number, tensor or string, tagged `output`, or a nested dict of them.

    Example:
        >>> probe, memory = probes.output(lambda out: {"loss": out}), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['loss']
    """
    arguments.function(fn, "fn", ("output",), 'probes.output(lambda out: {"loss": out.loss})')
    return Output(fn)


def clock(
    *fields: Literal["iteration", "epoch", "epoch_iteration", "epoch_length", "seconds", "samples"],
) -> Probe[Moment]:
    """Fields of the clock, tagged by their names. One that is not known yet is left out.

    Raises:
        ValueError: A field is not the clock's.

    Example:
        >>> probe, memory = probes.clock("epoch"), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['epoch']
    """
    if not fields or not all(field in Clock._fields for field in fields):
        raise ValueError(
            f"probes.clock() takes one or more of {[*Clock._fields]}, got {[*fields]}. "
            'For example: probes.clock("epoch", "seconds")'
        )
    return ClockFields(fields)


def fold(source: Fold[S, Never, Never], fn: Callable[[S], object] | None = None) -> Probe[Moment]:
    """A fold's state, or `fn(state)`, tagged by the fold's name and flattened like an output.

    Example:
        >>> count = fl.fold("count", Events.ITERATION_COMPLETED, 0, lambda n, m: n + 1)
        >>> logging = fl.log(Events.COMPLETED, sinks.Console(), probes.fold(count))
        >>> result = fl.Loop(abs).run([1, 2], count, logging)
        2  count  2
    """
    example = "probes.fold(tokens, lambda state: state.total)"
    arguments.instance(source, Fold, "The fold", "what fl.fold() returned", example)
    if fn is not None:
        arguments.function(fn, "fn", ("state",), example)

    def probe(moment: Moment) -> list[Record | Notice]:
        state = moment.state(source)
        return records_of(source.name, state if fn is None else fn(state))

    return probe


@attrs.frozen
class Output(ProbeNeeds, Generic[O]):
    fn: Callable[[O], object]

    @property
    def needs_output(self) -> bool:
        return True

    def __call__(self, moment: AfterStep[object, O], /) -> list[Record | Notice]:
        value = self.fn(moment.output)
        return records_of("output" if members(value) is None else "", value)


@attrs.frozen
class ClockFields(ProbeNeeds):
    fields: tuple[str, ...]

    @property
    def needs_samples(self) -> bool:
        return "samples" in self.fields

    def __call__(self, moment: Moment, /) -> list[Record]:
        values = ((field, getattr(moment, field)) for field in self.fields)
        return [Scalar(field, float(value)) for field, value in values if value is not None]


def members(value: object) -> Mapping[object, object] | None:
    """The named parts of a mapping, named tuple, dataclass or attrs object."""
    unnamed = isinstance(value, tuple | list) and not getattr(value, "_fields", ())
    return None if unnamed else children(value)


def records_of(name: str, value: object) -> list[Record | Notice]:
    """Numbers as scalars and strings as text, under `name/key` and `name/0`."""
    found = leaves(name, _as_dicts(value))
    fetch(leaf for _, leaf in found)
    records: list[Record | Notice] = []
    for tag, leaf in found:
        if not isinstance(leaf, NonNumber):
            records.append(Scalar(tag, float(leaf)))
        elif isinstance(leaf.value, str):
            records.append(Text(tag, leaf.value))
        else:
            records.append(
                Notice(
                    f"{tag!r} is a {type(leaf.value).__name__} that cannot be logged. Reduce it to "
                    "a number, or use probes.histogram or probes.image."
                )
            )
    return records


def _as_dicts(value: object) -> object:
    parts = children(value)
    return value if parts is None else {key: _as_dicts(part) for key, part in parts.items()}
