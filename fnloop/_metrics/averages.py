"""Running averages of something in the step's output."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch

from fnloop import _arguments as arguments
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import count_samples, fold
from fnloop._torch.outputs import Amount, amount, selector

B = TypeVar("B")
O = TypeVar("O")


@overload
def mean(
    name: str, fn: Callable[[O], Amount], *, per: Trigger[Moment] | None = ...
) -> Plan[object, O]: ...
@overload
def mean(
    name: str,
    fn: Callable[[B, O], Amount],
    *,
    with_batch: Literal[True],
    per: Trigger[Moment] | None = ...,
) -> Plan[B, O]: ...
def mean(
    name: str,
    fn: Callable[..., Amount],
    *,
    with_batch: bool = False,
    per: Trigger[Moment] | None = None,
) -> Plan[Any, Any]:
    """The mean of `fn(output)` over the epoch so far, weighted by each batch's size.

    Args:
        name: The metric's.
        fn: Gives the batch's own mean, or a tensor of values to average.
        with_batch: Call `fn(batch, output)`.
        per: The mean is final, and begins anew, whenever this fires, in place of each epoch.

    Example:
        >>> pairs = fl.mean("loss", abs, per=Events.ITERATION_COMPLETED(fl.every(2)))
        >>> [point.value for point in fl.Loop(float).run([1, 3, 5, 7], pairs).history["loss"]]
        [2.0, 6.0]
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
            reset=Events.EPOCH_STARTED if per is None else None,
            per=per,
            stage=Stage.MEASURE,
            publish=_quotient,
            merge=_summed,
        ),
    )


def _quotient(state: tuple[Amount, int]) -> Amount:
    return state[0] / state[1] if state[1] else math.nan


def _summed(states: list[tuple[Amount, int]]) -> tuple[Amount, int]:
    return sum(float(total) for total, _ in states), sum(count for _, count in states)


# fmt: off
@overload
def smoothed(
    name: str, fn: Callable[[O], Amount], *, decay: float | None = ..., window: int | None = ...
) -> Plan[object, O]: ...
@overload
def smoothed(
    name: str, fn: Callable[[B, O], Amount], *, decay: float | None = ...,
    window: int | None = ..., with_batch: Literal[True],
) -> Plan[B, O]: ...
# fmt: on
def smoothed(
    name: str,
    fn: Callable[..., Amount],
    *,
    decay: float | None = None,
    window: int | None = None,
    with_batch: bool = False,
) -> Plan[Any, Any]:
    """A running average of `fn(output)`, from the first value on and across epochs.

    A value that is not finite shows, and the average then recovers.

    Args:
        name: The metric's.
        fn: Gives a number, or a tensor of values to average.
        decay: The share of the average that each batch keeps. The default is 0.98.
        window: In place of a decay: the plain mean of the last so many batches.
        with_batch: Call `fn(batch, output)`.

    Raises:
        TypeError: It has both a decay and a window.

    Example:
        >>> fl.Loop(float).run([0, 2, 4], fl.smoothed("loss", abs, window=2)).metrics
        {'loss': 3.0}
    """
    example = 'fl.smoothed("loss", lambda out: out.loss, decay=0.9)'
    selector(name, fn, with_batch, example)
    source = repr(name)
    if window is None:
        decay = arguments.real(0.98 if decay is None else decay, "decay", example, least=0, below=1)
    elif decay is not None:
        raise TypeError(f"The average {name!r} has both a decay and a window. Drop one of them.")
    length = arguments.whole(1 if window is None else window, "window", "window=100")

    # A decaying average is a window of one, so a run can be resumed with either kind.
    def add(kept: tuple[Amount, ...], moment: AfterStep[object, object]) -> tuple[Amount, ...]:
        for part in moment.parts:
            if part.samples is not None and not part.size:
                continue
            value = amount(fn(part.batch, part.output) if with_batch else fn(part.output), source)
            if decay is None or not kept:
                kept = (*kept, value)[-length:]
                continue
            average = kept[0] if len(kept) == 1 else _mean_of(kept)
            blend = decay * average + (1 - decay) * value
            # An average that is not finite would stay so for ever, so it begins anew.
            if type(average) is float:
                kept = (blend if average - average == 0 else value,)
            else:
                kept = (torch.where(torch.as_tensor(average).isfinite(), blend, value),)
        return kept

    none: tuple[Amount, ...] = ()
    return fold(
        name,
        Events.ITERATION_COMPLETED,
        none,
        add,
        stage=Stage.MEASURE,
        publish=_mean_of,
        merge=lambda windows: tuple(float(value) for each in windows for value in each),
    )


def _mean_of(values: Sequence[Amount]) -> Amount:
    if len(values) == 1:
        return values[0]
    return sum(values) / len(values) if values else math.nan
