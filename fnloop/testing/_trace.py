"""Running a plan on stand-in batches, to see what fires when."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar, overload

import attrs

import fnloop as fl
from fnloop import _arguments as arguments
from fnloop._language.outline import outline
from fnloop._language.plan import Alone
from fnloop._tables import Table, Tabular

B = TypeVar("B")
O = TypeVar("O")


class FakeTimer:
    """A `timer=` for a `Loop` that moves only when told to."""

    def __init__(self) -> None:
        self._seconds = Fraction()  # Exact, so that ten steps of 0.1 make a second.

    def __call__(self) -> float:
        return float(self._seconds)

    def advance(self, seconds: float) -> None:
        seconds = arguments.real(seconds, "seconds", "timer.advance(1.5)", least=0)
        self._seconds += Fraction(repr(float(seconds)))


class Firing(NamedTuple):
    """One call of a handler or fold, or one opening of a `during`."""

    name: str
    event: fl.Trigger[fl.Moment]
    iteration: int
    epoch: int


@attrs.frozen(eq=False)
class Trace(Tabular):
    """What fired in a run, in order. It prints as a table."""

    firings: tuple[Firing, ...]
    result: fl.Result
    _names: tuple[str, ...]

    def iterations(self, name: str | None = None) -> list[int]:
        """The iteration of each firing: of one handler, or of all."""
        return [firing.iteration for firing in self._of(name)]

    def epochs(self, name: str | None = None) -> list[int]:
        """The epoch of each firing: of one handler, or of all."""
        return [firing.epoch for firing in self._of(name)]

    def _of(self, name: str | None) -> list[Firing]:
        known = dict.fromkeys([*self._names, *(firing.name for firing in self.firings)])
        if name is not None and name not in known:
            raise KeyError(f"The plan has no handler {name!r}. It has {[*known]}.")
        return [firing for firing in self.firings if name in (None, firing.name)]

    def _table(self) -> Table:
        rows = [(str(f.iteration), str(f.epoch), repr(f.event), f.name) for f in self.firings]
        return Table(("iteration", "epoch", "event", "handler"), rows)


# fmt: off
@overload
def trace(
    plan: fl.Plan[int, int], batches: int, /, *,
    seconds_per_step: float = ..., size: Callable[[int], int] | None = ...,
    epochs: int | None = ..., iterations: int | None = ..., samples: int | None = ...,
    epoch_length: int | None = ..., start: fl.Result | None = ...,
) -> Trace: ...
@overload
def trace(
    plan: fl.Plan[B, B], batches: Iterable[B], /, *,
    seconds_per_step: float = ..., size: Callable[[B], int] | None = ...,
    epochs: int | None = ..., iterations: int | None = ..., samples: int | None = ...,
    epoch_length: int | None = ..., start: fl.Result | None = ...,
) -> Trace: ...
@overload
def trace(
    plan: fl.Plan[B, O], batches: Iterable[B], /, *, step: Callable[[B], O],
    seconds_per_step: float = ..., size: Callable[[B], int] | None = ...,
    epochs: int | None = ..., iterations: int | None = ..., samples: int | None = ...,
    epoch_length: int | None = ..., start: fl.Result | None = ...,
) -> Trace: ...
# fmt: on
def trace(
    plan: fl.Plan[Any, Any],
    batches: int | Iterable[object],
    /,
    *,
    step: Callable[[Any], object] = lambda batch: batch,
    seconds_per_step: float = 1.0,
    size: Callable[[Any], int] | None = None,
    epochs: int | None = None,
    iterations: int | None = None,
    samples: int | None = None,
    epoch_length: int | None = None,
    start: fl.Result | None = None,
) -> Trace:
    """Run a plan for real, on a fake timer, and record what fires when.

    Args:
        plan: Its handlers are called, with whatever effects they have.
        batches: One epoch of stand-ins. A number n stands for the batches 1 to n.
        step: By default each batch is its own output.
        seconds_per_step: How far each step moves the timer.

    The other arguments are those of `Loop` and `Loop.run`.

    Returns:
        A `Trace`, which prints as a table.

    Example:
        >>> handler = fl.on(Events.ITERATION_COMPLETED(fl.every(2)), lambda m: None)
        >>> testing.trace(handler, 5).iterations()
        [2, 4]
    """
    arguments.real(seconds_per_step, "seconds_per_step", "seconds_per_step=0.5", least=0)
    timer = FakeTimer()
    firings: list[Firing] = []

    def timed_step(batch: object) -> object:
        timer.advance(seconds_per_step)
        return step(batch)

    def record(span: fl.Span) -> None:
        if span.kind == "handler" and span.event is not None:
            firings.append(Firing(span.name, span.event, span.clock.iteration, span.clock.epoch))

    recorder: fl.Plan[object, object] = fl.observe(lambda moment: nullcontext(record))
    if any(isinstance(part, Alone) for part in fl.plan(plan).parts):
        recorder = fl.alone(recorder)
    result = fl.Loop(timed_step, size=size, timer=timer).run(
        range(1, batches + 1) if isinstance(batches, int) else batches,
        recorder,
        plan,
        epochs=epochs,
        iterations=iterations,
        samples=samples,
        epoch_length=epoch_length,
        start=start,
    )
    names = tuple(line.label for line in outline(plan))
    return Trace(tuple(firings), result, names)
