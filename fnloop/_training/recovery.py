"""Rolling a run back from a loss that is not finite, or that spikes."""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any, Final, TypeAlias, TypeVar, overload

from fnloop import _arguments as arguments
from fnloop._checkpoint.specs import Rollback
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import fold, on
from fnloop._torch.outputs import Amount, WithLoss, amount, loss_of

O = TypeVar("O")

_Watch: TypeAlias = tuple[tuple[float, ...], float, str | None]
"""The latest healthy losses; the size of the first ones; and what is wrong with this one."""
_FEWEST: Final = 16
"""With fewer losses to compare with, nothing counts as a spike."""
_DEVIATIONS: Final = 6
_SHARE_OF_THE_FIRST: Final = 0.5
_AT_AN_EPOCHS_END: Final = 10


# fmt: off
@overload
def recover(
    *, window: int = ..., limit: int = ..., factor: float = ...
) -> Plan[object, WithLoss]: ...
@overload
def recover(
    fn: Callable[[O], Amount], *, window: int = ..., limit: int = ..., factor: float = ...
) -> Plan[object, O]: ...
# fmt: on
def recover(
    fn: Callable[[Any], Amount] = loss_of, *, window: int = 128, limit: int = 3, factor: float = 2
) -> Plan[object, Any]:
    """Go back to a checkpoint and skip the batch, when the loss is not finite or spikes.

    If the trouble comes back at once, each further try skips twice as many batches. The run needs
    a checkpoint plan. The check waits for an accelerator.

    Args:
        fn: Gives the loss from the step's output.
        window: The number of healthy losses to compare with.
        limit: After this many tries at one place, it raises `FloatingPointError`.
        factor: A spike is over this many times the window's highest loss, over six standard
            deviations above its mean, and over half of the run's first losses.

    Raises:
        ValueError: In the run, if it has no checkpoint plan.
        FloatingPointError: In the run, after `limit` tries at one place.

    Example:
        >>> import warnings
        >>> saving = fl.checkpoint("runs/a", {}, resume=True)
        >>> with warnings.catch_warnings(action="ignore"):
        ...     fl.Loop(float).run([1, "nan", 1], saving, fl.recover()).skipped
        (2,)
    """
    example = "fl.recover(lambda out: out.loss, window=128, limit=3)"
    arguments.function(fn, "fn", ("output",), example)
    window = arguments.whole(window, "window", example, least=2)
    limit = arguments.whole(limit, "limit", example)
    factor = arguments.real(factor, "factor", "factor=3", above=1)

    def judge(state: _Watch, moment: AfterStep[object, object]) -> _Watch:
        losses, first, _ = state
        # An update that was left out, or had no sample, did no harm.
        if not any(part.samples is None or part.size for part in moment.parts):
            return losses, first, None
        value = float(amount(fn(moment.output), "recover()"))
        if not math.isfinite(value):
            return losses, first, f"the loss is {value}"
        if len(losses) < min(window, _FEWEST):
            losses = (*losses, value)
            return losses, min(map(abs, losses)), None
        # An epoch's last batch may be a single sample, whose loss varies far more than a mean.
        is_last = moment.epoch_iteration == moment.epoch_length
        floor = first * (_AT_AN_EPOCHS_END if is_last else _SHARE_OF_THE_FIRST)
        if _is_a_spike(value, losses, floor, factor):
            return losses, first, f"the loss spiked to {value:.4g}, from at most {max(losses):.4g}"
        return (*losses, value)[-window:], first, None

    unseen: _Watch = ((), 0.0, None)
    watch = fold("recover", Events.ITERATION_COMPLETED, unseen, judge, stage=Stage.UPDATE)

    def act(moment: Moment) -> Rollback | None:
        if (trouble := moment.state(watch)[2]) is None:
            return None
        here = takewhile(lambda each: each.iteration >= moment.iteration, moment.rollbacks[::-1])
        skipped = [each.skipped for each in here]
        if (tries := len(skipped)) >= limit:
            numbers = [number for each in skipped for number in each]
            raise FloatingPointError(
                f"At iteration {moment.iteration} {trouble}, and {tries} rollback(s) have not got "
                f"past it by skipping the batches {min(numbers)} to {max(numbers)}. For a stretch "
                f"of bad data, add fl.skip_batches(range({max(numbers) + 1}, ...)). If the step "
                "draws its own batches, draw them in the data instead. Otherwise lower the "
                "learning rate, or clip the gradients."
            )
        return Rollback(trouble, skip=2**tries)

    when = Events.ITERATION_COMPLETED
    return plan(watch, on(when, act, label="recover", stage=Stage.UPDATE, rolls_back=True))


def _is_a_spike(value: float, losses: tuple[float, ...], floor: float, factor: float) -> bool:
    highest = max(losses)
    # The range serves for losses that can be negative, and is the smaller for all others.
    if value <= highest + (factor - 1) * max(abs(highest), highest - min(losses)):
        return False
    mean = math.fsum(losses) / len(losses)
    deviation = math.hypot(*(each - mean for each in losses)) / math.sqrt(len(losses))
    # Near a loss of zero, one hard sample gives many times the usual loss.
    return value > mean + _DEVIATIONS * deviation and abs(value) > floor
