"""`recover`: the plan that shows each step to a `Judge`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Final, TypeVar, cast, overload

from torch import nn
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._checkpoint.recovery import weights
from fnloop._checkpoint.recovery.judge import CASE, Case, Judge, Step
from fnloop._checkpoint.specs import NeedsAFile, Retry
from fnloop._data import sources
from fnloop._data.cursor import DataCursor
from fnloop._distributed import collectives
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._state.traversal import reached, trainers_in
from fnloop._torch import compat
from fnloop._torch.losses import WATCHING, is_of_no_target
from fnloop._torch.outputs import Amount, WithLoss, amount, loss_of

O = TypeVar("O")

_RECENT: Final = 128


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
    fn: Callable[[Any], Amount] = loss_of, *, window: int = 128, limit: int = 50, factor: float = 2
) -> Plan[object, Any]:
    """Go back to a checkpoint and skip a batch that would ruin the run.

    That is one whose loss or update is not finite, or whose loss spikes and is then shown to harm
    the later ones. The run needs a checkpoint plan. The check waits for an accelerator.

    Args:
        fn: Gives the loss from the step's output.
        window: The number of healthy losses to compare with.
        limit: The most batches in a row that it skips for not being finite.
        factor: A spike is over this many times the window's highest loss, over six standard
            deviations above its mean, and over half of the run's first losses.

    Raises:
        ValueError: In the run, if it has no checkpoint plan.
        FloatingPointError: In the run, if the loss diverges or stays not finite.

    Example:
        >>> import warnings
        >>> saving = fl.checkpoint("runs/a", {}, resume=True)
        >>> with warnings.catch_warnings(action="ignore"):
        ...     fl.Loop(float).run([1, "nan", 1], saving, fl.recover()).skipped
        (2,)
    """
    example = "fl.recover(lambda out: out.loss, window=128, limit=50)"
    arguments.function(fn, "fn", ("output",), example)
    window = arguments.whole(window, "window", example, least=2)
    limit = arguments.whole(limit, "limit", example)
    factor = arguments.real(factor, "factor", "factor=3", above=1)
    case = scope(lambda moment: nullcontext(Case()), name=CASE)

    def opened(moment: Moment) -> nullcontext[_Recovery]:
        data = moment.data
        can_repeat = not sources.is_one_shot(data) or sources.stateful(data) is not None
        judge = Judge(moment.resource(case), window, limit, factor, can_repeat)
        return nullcontext(_Recovery(judge, moment))

    held = scope(opened, name="fnloop.recover")

    def check(moment: Moment) -> Retry | None:
        return moment.resource(held).check(moment, fn)

    when = Events.ITERATION_COMPLETED | Events.COMPLETED
    return plan(
        WATCHING, case, held, on(when, check, label="recover", stage=Stage.UPDATE, rolls_back=True)
    )


class _Recovery(NeedsAFile):
    """One run's judge, with what it is shown and what follows from its decisions."""

    def __init__(self, judge: Judge, moment: Moment) -> None:
        self._judge = judge
        self.state_dict, self.load_state_dict = judge.state_dict, judge.load_state_dict
        self._cursor = cast("DataCursor", moment._epoch.run.cursor())
        trial = judge.case.trial
        self._cursor.is_in_doubt = trial is not None and moment.iteration >= trial.iteration
        self._optimizers = [e for e in trainers_in(moment.step) if isinstance(e, Optimizer)]
        self._layers = [
            m for m in reached(nn.Module, moment.step) if "running_var" in compat.buffers_of(m)
        ]
        self._masks = weights.masks_in(self._optimizers)

    def iterations(self) -> list[int]:
        trial = self._judge.case.trial
        return [self._judge.losses.healthy_at, *([trial.iteration - 2] if trial else [])]

    def check(self, moment: Moment, fn: Callable[[Any], Amount]) -> Retry | None:
        judge, trial = self._judge, self._judge.case.trial
        if isinstance(moment, AfterStep):
            step = self._measured(moment, fn)
            squares = None
            if judge.needs_squares(step):
                (squares,) = _worst(moment, weights.squared_gradients_of(self._optimizers))
            retry = judge.after(step, squares)
        else:
            retry = judge.at_the_end()
        self._cursor.is_in_doubt = judge.is_in_doubt(judge.latest_batch)
        if retry:
            return retry
        is_convicted = trial and trial.without_it is not None and judge.case.trial is None
        if is_convicted and moment.rank == 0:
            arguments.warn(f"{moment.rollbacks[-1]}.")
        if is_convicted:
            self._refuse_an_unstable_run(moment)
        self._refuse_a_lost_run(moment)
        return None

    def _measured(self, moment: AfterStep[object, object], fn: Callable[[Any], Amount]) -> Step:
        # An update that was left out, or had no sample, did no harm.
        counts = any(part.samples is None or part.size for part in moment.parts)
        own = float(amount(found := fn(moment.output), "recover()")) if counts else None
        if own is not None and math.isnan(own) and is_of_no_target(found, moment):
            own = None
        norm = weights.norm_of(self._optimizers, self._masks)
        loss, *sizes = _worst(moment, own, norm, weights.variances_of(self._layers))
        clock, in_a_row = self._cursor.clocks()[0], 0
        for number in reversed(clock.skipped):
            if number != clock.batches - in_a_row - 1:
                break
            in_a_row += 1
        if in_a_row:  # Those that the script skips do not count.
            first = clock.batches - in_a_row
            in_a_row = sum(n >= first for each in moment.rollbacks for n in each.skipped)
        norm, variances = (each or 0 for each in sizes)
        return Step(
            clock.batches, moment.iteration, loss, norm, variances, len(moment.rollbacks), in_a_row
        )

    def _refuse_an_unstable_run(self, moment: Moment) -> None:
        """Near too high a learning rate, most batches do harm, and none is at fault."""
        numbers = [n for each in moment.rollbacks for n in each.skipped]
        since = max(numbers) - _RECENT
        skipped = sum(n > since for n in numbers)
        if skipped > max(_RECENT // 2, self._judge.limit):
            raise FloatingPointError(
                f"By iteration {moment.iteration}, {skipped} of the last {_RECENT} batches were "
                "skipped, so the training is unstable or the data is broken. Lower the learning "
                "rate, or check those batches. To go on all the same, raise limit= in fl.recover."
            )

    def _refuse_a_lost_run(self, moment: Moment) -> None:
        losses = self._judge.losses
        if moment.rollbacks and not moment.iteration:
            raise FloatingPointError(
                f"Every batch was skipped, as {moment.rollbacks[-1].reason}. Check the data and "
                "the first weights."
            )
        if losses.latest and losses.has_diverged():
            raise FloatingPointError(
                f"The loss has diverged: it grew from {losses.level():.4g} to "
                f"{losses.latest[-1]:.4g} by iteration {moment.iteration}, and no single batch is "
                f"to blame. The last checkpoint up to iteration {losses.healthy_at} is kept. Lower "
                "the learning rate or clip the gradients, and pass that file as start= to a run "
                'in a new folder, with changes="apply".'
            )


def _worst(moment: Moment, *own: float | None) -> list[float | None]:
    """Each number's highest value on any rank, where one that is not finite counts as that."""
    if moment.world_size == 1:
        return [*own]
    rows = collectives.exchange([*(each or 0 for each in own), *(each is not None for each in own)])
    columns = ([row[n] for row in rows if row[len(own) + n]] for n in range(len(own)))
    return [
        max(each, key=lambda v: v if math.isfinite(v) else math.inf, default=None)
        for each in columns
    ]
