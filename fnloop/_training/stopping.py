"""Ending a run early: early stopping, a time limit, and a loss that is not finite."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias, TypeVar, overload

from fnloop import _arguments as arguments
from fnloop._arguments import Mode
from fnloop._language.commands import Stop, Suspend
from fnloop._language.events import Events, published
from fnloop._language.moments import AfterStep, Moment, Published
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import fold, on, scope
from fnloop._language.ranking import is_better
from fnloop._language.schedules import every
from fnloop._torch.losses import WATCHING, is_of_no_target
from fnloop._torch.outputs import Amount, WithLoss, amount, loss_of

O = TypeVar("O")

_Watch: TypeAlias = tuple[float, tuple[float, int, int], int]
"""The value to beat; the best value with its iteration and epoch; the failures in a row."""


def early_stop(
    metric: str, *, mode: Mode, patience: int, min_delta: float = 0, name: str | None = None
) -> Plan[object, object]:
    """Stop at the `patience`-th final value in a row that is no better. NaN is never better.

    A value is better if it beats the last better one by more than `min_delta`. The result's
    `reason` says what the best value was, and when. `name` tells two on one metric apart.

    Example:
        >>> stopping = fl.early_stop("loss", mode="min", patience=2)
        >>> fl.Loop(float).run([1], fl.mean("loss", abs), stopping, epochs=9).epoch
        3
    """
    example = 'fl.early_stop("val/loss", mode="min", patience=3)'
    when = published(metric)
    label = name or f"early_stop {metric}"
    mode = arguments.direction(mode)
    patience = arguments.whole(patience, "patience", example)
    min_delta = arguments.real(min_delta, "min_delta", "min_delta=0.001", least=0)

    def count(state: _Watch, moment: Published) -> _Watch:
        bar, best, failures = state
        failures *= failures < patience  # A run that is continued gets its patience anew.
        if is_better(moment.value, best[0], mode):
            best = (moment.value, moment.iteration, moment.epoch)
        if is_better(moment.value, bar, mode, min_delta):
            return moment.value, best, 0
        return bar, best, failures + 1

    unseen: _Watch = (math.nan, (math.nan, 0, 0), 0)
    watch = fold(label, when, unseen, count)

    def decide(moment: Published) -> Stop | None:
        _, (value, iteration, epoch), failures = moment.state(watch)
        if failures < patience or moment.rank:  # Rank 0's value decides, as for keep_best.
            return None
        best = f"the best was {value:.6g}, at iteration {iteration} (epoch {epoch})"
        return Stop(
            f"{metric} did not improve {failures} time{'s' * (failures > 1)} in a row; "
            f"{'every value was NaN' if math.isnan(value) else best}"
        )

    return plan(watch, on(when, decide, label=label))


def time_limit(seconds: float) -> Plan[object, object]:
    """Suspend the run once it has gone on for this long. A resumed run gets the time anew.

    Example:
        >>> import time
        >>> fl.Loop(time.sleep).run([0.01], fl.time_limit(0.05), until_stopped=True).status.value
        'suspended'
    """
    seconds = arguments.real(seconds, "seconds", "fl.time_limit(4 * 3600)", above=0)

    def opened(moment: Moment) -> nullcontext[float]:
        # The scope opens again after a rollback, which gives no more time.
        return nullcontext(seconds + (0 if moment.event is Events.STARTED else moment.uptime))

    deadline = scope(opened, label="time_limit")

    def check(moment: Moment) -> Suspend | None:
        late = moment.uptime >= moment.resource(deadline)
        return Suspend(f"reached the time limit of {seconds:g} seconds") if late else None

    # It fires only when the clock has moved, so that ranks need not synchronise on every step.
    when = Events.ITERATION_COMPLETED(every(seconds=1e-3)) | Events.EPOCH_COMPLETED
    return plan(deadline, on(when, check, label="time_limit"))


@overload
def require_finite() -> Plan[object, WithLoss]: ...
@overload
def require_finite(fn: Callable[[O], Amount]) -> Plan[object, O]: ...
def require_finite(fn: Callable[[Any], Amount] = loss_of) -> Plan[object, Any]:
    """Raise `FloatingPointError` in the iteration whose loss, or `fn(output)`, is not finite.

    No checkpoint follows an error. The check waits for an accelerator.

    Raises:
        FloatingPointError: In the run.

    Example:
        >>> fl.Loop(float).run([1, "nan"], fl.require_finite())
        Traceback (most recent call last):
        FloatingPointError: The loss is nan at iteration 2 ...
    """
    arguments.function(fn, "fn", ("output",), "fl.require_finite(lambda out: out.loss)")

    def check(moment: AfterStep[object, object]) -> None:
        value = float(amount(loss := fn(moment.output), "require_finite()"))
        # A skipped update has no parts.
        if not math.isfinite(value) and moment.parts and not is_of_no_target(loss, moment):
            raise FloatingPointError(
                f"The loss is {value} at iteration {moment.iteration} (epoch {moment.epoch}). "
                "Check that batch, lower the learning rate, or look for a log or root of zero. To "
                "see the first module that is not finite, resume with the plan "
                f"fl.find_non_finite(model, when=fl.at({moment.iteration})). To get past such "
                "batches, use fl.recover() in place of fl.require_finite()."
            )

    checking = on(Events.ITERATION_COMPLETED, check, label="require_finite", stage=Stage.UPDATE)
    return plan(WATCHING, checking)
