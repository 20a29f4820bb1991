"""Running averages of something in the step's output."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._data.group_outputs import Measuring, selected
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import count_samples, fold
from fnloop._torch.losses import SUM, WATCHING, Watch
from fnloop._torch.outputs import Amount, amount, choose, selector
from fnloop._torch.sizes import given_size

B = TypeVar("B")
O = TypeVar("O")

_Sums: TypeAlias = tuple[Amount, ...]
"""The total and the count by size; then, while all values are known losses, by denominator."""
_ARRAYS: Final = (Tensor, np.ndarray)


@overload
def mean(name: str, *, per: Trigger[Moment] | None = ...) -> Plan[object, object]: ...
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
    fn: Callable[..., Amount] | None = None,
    *,
    with_batch: bool = False,
    per: Trigger[Moment] | None = None,
) -> Plan[Any, Any]:
    """The mean of `fn(output)` over the epoch so far, as if all batches were one.

    Args:
        name: The name under which the value is published.
        fn: Gives a tensor of values, which counts by its elements; or the batch's own mean. That
            counts by the batch's size or, for cross-entropy and NLL, by what it was divided by.
            The default is the output's field or key of that name, and for `"loss"` its loss.
        with_batch: Call `fn(batch, output)`.
        per: The mean is final, and begins anew, whenever this fires, in place of each epoch.

    Example:
        >>> pairs = fl.mean("loss", abs, per=Events.ITERATION_COMPLETED(fl.every(2)))
        >>> [point.value for point in fl.Loop(float).run([1, 3, 5, 7], pairs).history["loss"]]
        [2.0, 6.0]
    """
    measure = selector(name, fn, with_batch, 'fl.mean("loss", lambda out: out.loss)')
    source = repr(name)

    def add(state: _Sums, moment: AfterStep[object, object]) -> _Sums:
        for part, value in selected(measure, moment):
            if isinstance(value, _ARRAYS) and value.ndim:
                value = _averaged(moment, value)
            size = value.elements if type(value) is _Averaged else part.size
            if not size:  # An empty batch's mean is NaN, and must not spoil the rest.
                continue
            own = value.mean if type(value) is _Averaged else amount(value, source)
            total, count, *as_a_loss = state
            state = (total + own * size, count + size)
            if (as_a_loss or not count) and not given_size.get():
                watch = moment.resource(WATCHING)
                state += _added(as_a_loss or (0.0, 0.0), watch, value, own, moment.iteration, size)
        return state

    empty: _Sums = (0.0, 0)
    return plan(
        count_samples(),
        WATCHING,
        fold(
            name,
            Events.ITERATION_COMPLETED,
            empty,
            Measuring(add, measure, _averaged),
            reset=Events.EPOCH_STARTED if per is None else None,
            per=per,
            stage=Stage.MEASURE,
            publish=_quotient,
            merge=_summed,
        ),
    )


class _Averaged(NamedTuple):
    mean: Amount
    elements: int


def _averaged(moment: Moment, value: object) -> object:
    if isinstance(value, _ARRAYS) and value.ndim:
        elements = math.prod(value.shape)
        return _Averaged(amount(value, "a mean") if elements else 0.0, elements)
    return value


def _added(
    sums: Sequence[Amount], watch: Watch, value: object, own: Amount, iteration: int, size: int
) -> _Sums:
    """The total and the denominator with this value; or nothing, if it is no known loss."""
    total, count = sums
    denominator = watch.denominator(value, iteration, size, among_sums=count == SUM)
    if type(denominator) is float:
        if 0 < denominator < SUM:
            return total + own * denominator, count + denominator
        if math.isnan(denominator):
            return ()
    term = choose(denominator == 0, 0.0, own * choose(denominator == SUM, 1.0, denominator))
    return total + term, count + denominator


def _quotient(state: _Sums) -> Amount:
    by_size = state[0] / state[1] if state[1] else math.nan
    if len(state) == 2:
        return by_size
    total, count = state[2:]
    divisor = choose(count == SUM, 1.0, choose(count > 0, count, math.nan))
    return choose(count != count, by_size, total / divisor)


def _summed(states: list[_Sums]) -> _Sums:
    """The losses' denominators count only if every rank knows them."""
    columns = zip(*(state for state in states if state[1]), strict=False)
    return tuple(sum(map(float, column)) for column in columns) or (0.0, 0)


# fmt: off
@overload
def smoothed(
    name: str, *, decay: float | None = ..., window: int | None = ...
) -> Plan[object, object]: ...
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
    fn: Callable[..., Amount] | None = None,
    *,
    decay: float | None = None,
    window: int | None = None,
    with_batch: bool = False,
) -> Plan[Any, Any]:
    """A running average of `fn(output)`, from the first value on and across epochs.

    A value that is not finite shows, and the average then recovers.

    Args:
        name: The name under which the value is published.
        fn: Gives a number, or a tensor of values to average. The default is as for `mean`.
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
    measure = selector(name, fn, with_batch, example)
    source = repr(name)
    if window is None:
        decay = arguments.real(0.98 if decay is None else decay, "decay", example, least=0, below=1)
    elif decay is not None:
        raise TypeError(f"The average {name!r} has both a decay and a window. Drop one of them.")
    length = arguments.whole(1 if window is None else window, "window", "window=100")

    # A decaying average is a window of one, so a run can be resumed with either kind.
    def add(kept: tuple[Amount, ...], moment: AfterStep[object, object]) -> tuple[Amount, ...]:
        for part, found in selected(measure, moment):
            if part.samples is not None and not part.size:
                continue
            value = amount(found, source)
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
        Measuring(add, measure, lambda moment, value: amount(value, source)),
        stage=Stage.MEASURE,
        publish=_mean_of,
        merge=lambda windows: tuple(float(value) for each in windows for value in each),
    )


def _mean_of(values: Sequence[Amount]) -> Amount:
    if len(values) == 1:
        return values[0]
    return sum(values) / len(values) if values else math.nan
