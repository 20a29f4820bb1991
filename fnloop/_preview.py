"""What fires when, worked out from a plan's triggers alone."""

from collections.abc import Iterator
from typing import NamedTuple, NoReturn, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._language.clock import Clock, Tick, limits_from
from fnloop._language.events import ITERATION_EVENTS, BuiltIn, Event, Events, Trigger
from fnloop._language.filters import AllOf, AnyOf, Filter, Not
from fnloop._language.moments import Moment
from fnloop._language.outline import Line, outline
from fnloop._language.plan import Plan, joined_unchecked
from fnloop._loop import Loop
from fnloop._tables import Table, Tabular

B = TypeVar("B")
O = TypeVar("O")


class Forecast(NamedTuple):
    """When one handler fires on one event."""

    name: str
    event: Trigger[Moment]
    counts: tuple[int, ...]
    """Where it is sure to fire: iterations for an iteration's event, epochs for an epoch's."""
    depends_on: tuple[str, ...]
    """What decides any other firings: "time", "batch sizes", "results", "Emit" or "an error"."""


@attrs.frozen(repr=False)
class Preview(Tabular):
    """A forecast for each handler and event, in the order they run. It prints as a table."""

    forecasts: tuple[Forecast, ...]
    _lines: tuple[Line, ...]

    def _table(self) -> Table:
        rows = [
            (line.place, line.condition, line.label, str(len(each.counts)), _in_words(each))
            for line, each in zip(self._lines, self.forecasts, strict=True)
        ]
        return Table(("event", "filter", "handler", "times", "at"), rows)

    def __repr__(self) -> str:
        return str(self)


def preview(
    plan: Plan[B, O] | Loop[B, O],
    /,
    *,
    epoch_length: int | None = None,
    epochs: int | None = None,
    iterations: int | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
) -> Preview:
    """What would fire when, in a run that no handler ends early. Only filters are called.

    Args:
        plan: A plan, or a loop with its attachments.
        epoch_length: The batches in an epoch. Without it, the data is an endless stream.
        epochs: A limit, as in `Loop.run`.
        iterations: A limit.
        samples: A limit. It needs `batch_size`.
        batch_size: The size of every batch, for filters of the `samples` clock.

    Returns:
        A `Preview`, which prints as a table.

    Example:
        >>> handler = fl.on(Events.ITERATION_COMPLETED(fl.every(4)), print)
        >>> print(fl.preview(handler, epochs=1, epoch_length=10))
        event ... iteration 4, 8
    """
    example = "fl.preview(plan, epochs=3, epoch_length=500, batch_size=32)"
    limits = limits_from(epochs, iterations, samples)
    if epoch_length is not None:
        epoch_length = arguments.whole(epoch_length, "epoch_length", example)
    if batch_size is not None:
        batch_size = arguments.whole(batch_size, "batch_size", example)
    ends = [
        limits.iterations,
        limits.epochs and epoch_length and limits.epochs * epoch_length,
        limits.samples and batch_size and -(-limits.samples // batch_size),
    ]
    if not any(ends) or (limits.samples and not batch_size):
        raise ValueError(
            "A preview needs to know where the run ends: epochs need epoch_length, and samples "
            f"need batch_size. For example: {example}"
        )
    run = _ImaginedRun(min(filter(None, ends)), epoch_length, batch_size)
    parts = (plan.plan, plan.attached) if isinstance(plan, Loop) else (plan,)
    lines = tuple(outline(joined_unchecked(parts)))
    return Preview(tuple(map(run.forecast, lines)), lines)


class _UnknownError(Exception):
    """A filter has asked for something that a preview cannot know."""


class _TimelessClock(Clock):
    @property
    def seconds(self) -> NoReturn:
        raise _UnknownError("time")


class _SizelessClock(_TimelessClock):
    @property
    def samples(self) -> NoReturn:
        raise _UnknownError("batch sizes")


@attrs.frozen
class _ImaginedRun:
    iterations: int
    epoch_length: int | None
    batch_size: int | None

    def forecast(self, line: Line) -> Forecast:
        event, only = line.event, line.only
        if not isinstance(event, BuiltIn) or event is Events.FAILED:
            cause = "Emit" if isinstance(event, Event) else "results"
            return Forecast(
                line.label, event, (), ("an error" if event is Events.FAILED else cause,)
            )
        if event in ITERATION_EVENTS and not only._reads:
            return Forecast(line.label, event, only.counts(self.iterations), ())
        counts, unknowns = [], set[str]()
        for tick in self._ticks(event):
            verdict = _verdict(only, tick)
            if verdict is True:
                counts.append(tick.count)
            elif verdict:
                unknowns |= verdict
        return Forecast(line.label, event, tuple(counts), tuple(sorted(unknowns)))

    def _ticks(self, event: Trigger[Moment]) -> Iterator[Tick]:
        last = self.iterations
        length = self.epoch_length or last + 1
        places: Iterator[tuple[int, int]]
        if event in ITERATION_EVENTS:
            places = ((n, (n - 1) // length + 1) for n in range(1, last + 1))
        elif event is Events.EPOCH_STARTED:
            places = ((n, n // length + 1) for n in range(0, last, length))
        elif event is Events.EPOCH_COMPLETED:
            places = ((n, n // length) for n in range(length, last + 1, length))
        else:
            places = iter([(0, 0) if event is Events.STARTED else (last, (last - 1) // length + 1)])
        previous = self._clock(0, 0)
        for count, place in enumerate(places, 1):
            now = self._clock(*place)
            yield Tick(
                count, now, previous, now.epoch_iteration if event in ITERATION_EVENTS else 1
            )
            previous = now

    def _clock(self, iteration: int, epoch: int) -> Clock:
        within = iteration - max(epoch - 1, 0) * (self.epoch_length or 0)
        kind = _TimelessClock if self.batch_size else _SizelessClock
        samples = iteration * (self.batch_size or 0)
        return kind(iteration, epoch, within, self.epoch_length if epoch else None, 0.0, samples)


def _verdict(only: Filter, tick: Tick) -> bool | set[str]:
    """Whether the filter holds, or what that depends on."""
    if isinstance(only, Not):
        inner = _verdict(only.inner, tick)
        return not inner if isinstance(inner, bool) else inner
    if isinstance(only, AllOf | AnyOf):
        decisive = isinstance(only, AnyOf)
        unknowns = set[str]()
        for member in only.members:
            verdict = _verdict(member, tick)
            if verdict is decisive:
                return decisive
            if isinstance(verdict, set):
                unknowns |= verdict
        return unknowns or not decisive
    try:
        return bool(only(tick))
    except _UnknownError as unknown:
        return {str(unknown)}


def _in_words(forecast: Forecast) -> str:
    counts = list(map(str, forecast.counts[:7]))
    if len(counts) > 6:
        counts[3:] = ["...", str(forecast.counts[-1])]
    if counts and forecast.event in (Events.STARTED, Events.COMPLETED):
        sure = "the start" if forecast.event is Events.STARTED else "the end"
    else:
        unit = "iteration" if forecast.event in ITERATION_EVENTS else "epoch"
        sure = f"{unit} {', '.join(counts)}" if counts else ""
    unsure = f"depends on {' and '.join(forecast.depends_on)}" if forecast.depends_on else ""
    return "; otherwise ".join(filter(None, (sure, unsure))) or "never"
