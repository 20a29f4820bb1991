"""Running averages of something in the step's output."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from fnloop import _arguments as arguments
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import count_samples, fold
from fnloop._support.outputs import Amount, amount

B = TypeVar("B")
O = TypeVar("O")


@overload
def mean(name: str, fn: Callable[[O], Amount]) -> Plan[object, O]: ...
@overload
def mean(name: str, fn: Callable[[B, O], Amount], *, with_batch: Literal[True]) -> Plan[B, O]: ...
def mean(name: str, fn: Callable[..., Amount], *, with_batch: bool = False) -> Plan[Any, Any]:
    """The mean of `fn(output)` over the epoch so far, weighted by each batch's size.

    `fn` gives the batch's own mean, or a tensor of values to average. With `with_batch=True` it is
    called as `fn(batch, output)`.
    """
    measure = selector(name, fn, with_batch, 'fl.mean("loss", lambda out: out.loss)')
    source = repr(name)

    def add(state: tuple[Amount, int], moment: AfterStep[object, object]) -> tuple[Amount, int]:
        total, count = state
        for part in moment.parts:
            if size := part.size:  # An empty batch's mean is NaN, and must not spoil the rest.
                total = total + amount(measure(part.batch, part.output), source) * size
                count += size
        return total, count

    empty: tuple[Amount, int] = (0.0, 0)
    return plan(
        count_samples(),
        fold(
            name,
            Events.ITERATION_COMPLETED,
            empty,
            add,
            reset=Events.EPOCH_STARTED,
            stage=Stage.MEASURE,
            publish=lambda state: state[0] / state[1] if state[1] else math.nan,
            merge=lambda states: (sum(float(t) for t, _ in states), sum(n for _, n in states)),
        ),
    )


@overload
def smoothed(name: str, fn: Callable[[O], Amount], *, decay: float = ...) -> Plan[object, O]: ...
@overload
def smoothed(
    name: str, fn: Callable[[B, O], Amount], *, decay: float = ..., with_batch: Literal[True]
) -> Plan[B, O]: ...
def smoothed(
    name: str, fn: Callable[..., Amount], *, decay: float = 0.98, with_batch: bool = False
) -> Plan[Any, Any]:
    """An exponential running average of `fn(output)`, from the first value on and across epochs."""
    example = 'fl.smoothed("loss", lambda out: out.loss, decay=0.9)'
    selector(name, fn, with_batch, example)
    decay = arguments.real(decay, "decay", example, least=0, below=1)
    source = repr(name)

    def blend(average: Amount | None, moment: AfterStep[object, object]) -> Amount | None:
        for part in moment.parts:
            if part.samples is not None and not part.size:
                continue
            value = amount(fn(part.batch, part.output) if with_batch else fn(part.output), source)
            average = value if average is None else decay * average + (1 - decay) * value
        return average

    return fold(
        name,
        Events.ITERATION_COMPLETED,
        None,
        blend,
        stage=Stage.MEASURE,
        publish=lambda average: math.nan if average is None else average,
        merge=lambda averages: _mean_of([float(each) for each in averages if each is not None]),
    )


def _mean_of(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def selector(
    name: str, fn: Callable[..., object], with_batch: bool, example: str
) -> Callable[[object, object], object]:
    """Check a metric's name and function, and give both of its forms one signature."""
    arguments.text(name, "A metric's name", example)
    parameters = ("batch", "output") if with_batch else ("output",)
    hint = f"{example}, or with_batch=True for a function of (batch, output)"
    arguments.function(fn, f"The function of {name!r}", parameters, hint)
    return fn if with_batch else lambda batch, output: fn(output)
