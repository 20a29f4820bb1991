"""Deciding after each step whether the run goes on, goes back, or ends."""

import math
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import attrs

from fnloop._checkpoint.recovery.losses import FEWEST, Losses
from fnloop._checkpoint.recovery.trial import LENGTH, Trial
from fnloop._checkpoint.specs import Retry

CASE: Final = "fnloop.recover case"
"""The name of the scope whose state a rollback carries along."""
_JUMP: Final = 10
"""Healthy weights, or squared gradients, do not grow so many times in one step."""


class Step(NamedTuple):
    """What one iteration has shown, the worst of all ranks."""

    batch: int
    iteration: int
    loss: float | None
    """It is `None` if the step made no update."""
    norm: float
    statistics: float
    """The norm of batch norm's running variances."""
    rollbacks: int
    skipped_in_a_row: int


class Case:
    """What must outlast a rollback."""

    trial: Trial | None = None
    judged_until = 0
    """No batch up to this one is suspected again."""
    acquitted = -2 * LENGTH
    """The latest suspect that was not to blame."""
    pause = 0

    def state_dict(self) -> dict[str, object]:
        counts = (self.judged_until, self.acquitted, self.pause)
        return {"trial": self.trial and attrs.asdict(self.trial), "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.trial = state["trial"] and Trial(**state["trial"])
        self.judged_until, self.acquitted, self.pause = state["counts"]


@attrs.define
class Judge:
    """All ranks give it the same steps, so all come to the same decisions."""

    case: Case
    window: int
    limit: int
    factor: float
    can_repeat: bool
    """Whether the data gives the same batches after a rollback."""
    losses: Losses = attrs.Factory(Losses)
    largest_norm: float = 0.0
    largest_statistics: float = 0.0
    squares: float = 0.0
    """A recent size of the optimizers' squared gradients."""
    latest_batch: int = 0

    def state_dict(self) -> dict[str, object]:
        own = (self.largest_norm, self.largest_statistics, self.squares, self.latest_batch)
        return {"losses": attrs.asdict(self.losses), "others": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.losses = Losses(**state["losses"])
        self.largest_norm, self.largest_statistics, self.squares, self.latest_batch = state[
            "others"
        ]

    def needs_squares(self, step: Step) -> bool:
        is_new = self.case.trial is None and step.loss is not None and math.isfinite(step.loss)
        return is_new and (step.iteration % FEWEST == 0 or not self.squares or self._spikes(step))

    def is_in_doubt(self, batch: int) -> bool:
        """Whether this batch's iteration may yet be undone."""
        trial = self.case.trial
        return trial is not None and batch >= min([trial.suspect, *trial.skipped])

    def after(self, step: Step, squares: float | None) -> Retry | None:
        previous, self.latest_batch = self.latest_batch, step.batch
        if step.loss is None:
            return None
        fault, trial = self._fault_in(step), self.case.trial
        if trial and step.batch >= trial.suspect:
            return self._in_a_trial(trial, step, fault)
        if fault:
            return self._skipping(step, fault)
        if trial is None and step.batch > self.case.judged_until and self._spikes(step):
            is_stalled = squares is not None and squares > _JUMP * self.squares > 0
            return self._suspecting(step, previous, is_stalled=is_stalled)
        self.squares = self.squares if squares is None else squares
        self.largest_norm = max(self.largest_norm, step.norm)
        self.largest_statistics = max(self.largest_statistics, step.statistics)
        self.losses.add(step.loss, step.iteration, self.window)
        return None

    def at_the_end(self) -> Retry | None:
        """The data has ended, so a trial is decided on what is known."""
        if (trial := self.case.trial) is None:
            return None
        if trial.without_it is not None:
            return self._verdict(trial, at_the_end=True)
        if trial.was_harmless(self.losses, at_the_end=True):
            self._close(trial.with_it, trial.suspect)
            return None
        return self._first_retry(trial)

    def _fault_in(self, step: Step) -> str | None:
        if not math.isfinite(step.loss or 0):
            return f"the loss is {step.loss}"
        if not math.isfinite(step.norm):
            return "the update made a weight NaN or infinite"
        if not math.isfinite(step.statistics):
            return "a running variance is not finite"
        if len(self.losses.latest) >= FEWEST and step.norm > _JUMP * self.largest_norm > 0:
            return f"the update made the weights {step.norm / self.largest_norm:.3g} times as large"
        return None

    def _spikes(self, step: Step) -> bool:
        if len(self.losses.latest) < min(self.window, FEWEST) - bool(self.case.trial):
            return False
        return self._inflates(step) or self.losses.is_a_spike(step.loss or 0, self.factor)

    def _inflates(self, step: Step) -> bool:
        """Batch norm hides a huge input from the training loss, but not from an evaluation."""
        return step.statistics > _JUMP**2 * self.largest_statistics > 0

    def _skipping(self, step: Step, fault: str) -> Retry:
        if step.skipped_in_a_row >= self.limit:
            raise FloatingPointError(
                f"At iteration {step.iteration} {fault}, as with the {step.skipped_in_a_row} "
                f"batch(es) before it, which were skipped. For a longer stretch of bad data, add "
                f"fl.skip_batches(range({step.batch}, ...)). If the step draws its own batches, "
                "draw them in the data instead. Otherwise lower the learning rate, or clip the "
                "gradients."
            )
        return Retry(
            fault,
            batches=(step.batch,),
            iteration=step.iteration,
            latest=step.iteration - 1,
            kept=step.rollbacks,
            carried={CASE: self.case.state_dict()},
        )

    def _suspecting(self, step: Step, previous: int, *, is_stalled: bool) -> Retry | None:
        assert step.loss is not None
        reason = f"the loss spiked to {step.loss:.4g}, from at most {max(self.losses.latest):.4g}"
        is_extreme = self.losses.is_extreme(step.loss)
        if self._inflates(step):
            growth = step.statistics / self.largest_statistics
            reason, is_extreme = f"the running variances grew {growth:.3g} times", True
        if not self.can_repeat:  # A trial would lose batches, so only the spike's size can tell.
            if is_extreme:
                return self._skipping(step, reason)
            self._close({step.batch: step.loss}, step.batch)
            return None
        facts = (
            reason,
            step.rollbacks,
            is_extreme,
            is_extreme and (is_stalled or self._inflates(step)),
        )
        earlier = previous if previous > self.case.judged_until else None
        self.case.trial = trial = Trial(step.batch, step.iteration, earlier, *facts)
        return self._first_retry(trial) if trial.is_harmful else None

    def _in_a_trial(self, trial: Trial, step: Step, fault: str | None) -> Retry | None:
        assert step.loss is not None
        if trial.without_it is None:
            trial.with_it[step.batch] = math.inf if fault else step.loss
            if not fault and trial.was_harmless(self.losses, at_the_end=False):
                self._close(trial.with_it, step.batch)
                return None
            return self._first_retry(trial) if fault or trial.is_over(step.batch) else None
        if not (fault or self._spikes(step)):
            trial.without_it[step.batch] = step.loss
            return self._verdict(trial, at_the_end=False) if trial.is_over(step.batch) else None
        if fault:
            trial.not_finite.append(step.batch)
        elif step.batch == trial.suspect:  # The batch before it was not the cause.
            trial.skipped = [trial.suspect]
        elif trial.previous and not trial.without_it:  # The spike stays without the suspect.
            trial.skipped, trial.previous = [trial.previous], None
        else:
            trial.skipped.append(step.batch)
        if trial.is_over(step.batch) and not trial.is_to_blame(self.losses, at_the_end=False):
            return self._acquitting(trial)
        return self._retry(trial)

    def _first_retry(self, trial: Trial) -> Retry:
        trial.skipped = [trial.suspect]
        return self._retry(trial)

    def _retry(self, trial: Trial) -> Retry:
        trial.without_it = {}
        return self._going_back(trial, [*trial.skipped, *trial.not_finite], is_a_test=True)

    def _verdict(self, trial: Trial, *, at_the_end: bool) -> Retry | None:
        if not trial.is_to_blame(self.losses, at_the_end=at_the_end):
            return self._acquitting(trial)
        self._close(trial.without_it or {}, self.latest_batch)
        return None

    def _acquitting(self, trial: Trial) -> Retry:
        """The batches that are not finite will show again, and be skipped for their own sake."""
        # A loss that keeps rising would otherwise be tested at every step.
        is_again = trial.suspect - self.case.acquitted < 2 * LENGTH + self.case.pause
        self.case.pause = 2 * self.case.pause + LENGTH if is_again else 0
        self.case.acquitted = trial.suspect
        self._close({}, trial.suspect + self.case.pause)
        return self._going_back(trial, [], is_a_test=False)

    def _close(self, losses: Mapping[int, float], batch: int) -> None:
        self.case.trial, self.case.judged_until = None, max(self.case.judged_until, batch)
        for value in losses.values():
            self.losses.add(value, self.losses.healthy_at, self.window)

    def _going_back(self, trial: Trial, batches: list[int], *, is_a_test: bool) -> Retry:
        return Retry(
            trial.reason,
            batches=tuple(sorted(batches)),
            iteration=trial.iteration,
            latest=trial.iteration - 1,
            spare=1,
            kept=trial.earlier_rollbacks,
            carried={CASE: self.case.state_dict()},
            is_a_test=is_a_test,
        )
