"""Keeping the ranks of a run in step. With one process, nothing here does anything.

Ranks that train meet after every iteration in which a handler of any rank may give a command.
Between those they meet about five times a second, for signals and the time: waiting for each other
on every short step would cost a tenth of it.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

import torch
from torch.utils.data import DistributedSampler

from fnloop import _arguments as arguments
from fnloop._data import sources
from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.config import RunConfig, limit_reached
from fnloop._interpreter.snapshot import Ending, Phase, Status
from fnloop._torch import ranks
from fnloop._torch.find_state import trainers_in

_NOTHING: Final = object()
_BY_PRIORITY: Final = (None, Status.FINISHED, Status.EXHAUSTED, Status.SUSPENDED, Status.STOPPED)
_SECONDS_APART: Final = 0.2
_MOST_STEPS_APART: Final = 32
"""Steps may turn slow at any time, and a signal must not wait long then."""


class Decision(NamedTuple):
    """What is to happen at a boundary."""

    end: Ending | None
    phase: Phase
    signal: int
    saves: int
    """A bit for each checkpoint plan that is due."""


class RankCoordinator:
    def __init__(self, job: RunConfig, odometer: RunClock, switchboard: EventBus) -> None:
        self._job = job
        self._odometer = odometer
        self._switchboard = switchboard
        self.rank, self.size = ranks.world()
        self.in_step = False
        """Whether the ranks train, and so take each iteration together."""
        self.evaluating = False
        """Whether each goes through its own batches, to meet the others at the end."""
        self._may_evaluate = False
        """Whether it measures with gradients on, but with no optimizer in sight."""
        self._length_holds = False
        """Whether every rank is sure to have a batch until the epoch's agreed length."""
        self._sized_by: sources.Seekable | None = None
        """The data, if it knows every rank's sizes, so that they need not be exchanged."""
        self._sizes: Callable[[], list[int]] | None = None
        """Of the batches under way, until they are counted."""
        self._last_met = (odometer.iteration, 0.0)
        self._next_meeting = 0

    def open(self, *, measures: bool) -> None:
        if self.size > 1:
            self.in_step = torch.is_grad_enabled()
            self.evaluating = not self.in_step
        self._may_evaluate = self.in_step and measures and not trainers_in(self._job.step)
        if self.evaluating or self._may_evaluate:
            _warn_of_padding(self._job.data)

    def give_up(self, error: BaseException) -> None:
        self._sizes = None
        if self.size > 1:
            ranks.give_up(error)

    def epoch_length(self, own: int | None) -> int | None:
        """That of the shortest rank, in training."""
        if not self.in_step:
            return own
        sure = bool(sources.length_of(self._job.data)) and not sources.is_stream(self._job.data)
        data = self._job.data if isinstance(self._job.data, sources.Seekable) else None
        plain = self._job.size is None and self._job.epoch_length is None
        layout = data.layout() if data is not None and plain else None
        rows = ranks.exchange([-1 if own is None else own, sure, *(layout or (0, 0, 0))])
        lengths = [row[0] for row in rows]
        self._length_holds = all(row[1] for row in rows)
        alike = layout and self._length_holds and all(row[2:] == rows[0][2:] for row in rows)
        self._sized_by = data if alike else None
        if len(set(lengths)) > 1:
            self._cut_short()
        return None if min(lengths) < 0 else int(min(lengths))

    def rejoin(self, own: int | None) -> None:
        """Agree again on the epoch that a run resumes in, so that it goes on as it began."""
        if self.epoch_length(own) != self._odometer.frame.epoch_length:
            self._length_holds, self._sized_by = False, None

    def next_batch(self, batches: Iterator[object]) -> Iterator[object]:
        """One batch, if every rank has one."""
        odometer, board = self._odometer, self._switchboard
        batch = next(batches, _NOTHING)
        if self._length_holds:
            if odometer.epoch_iteration == odometer.frame.epoch_length:
                return
            if batch is _NOTHING:
                raise ValueError(
                    f"The data ended after {odometer.epoch_iteration} batches, short of its len(), "
                    "which the other ranks rely on. Correct its __len__, or remove that."
                )
        counted = odometer.samples is not None
        if self._sized_by is not None:
            sizes = ranks.share_sizes(self._sized_by.latest_sizes.copy, self._job.step)
            if counted:
                odometer.size, self._sizes = self._job.size_of(batch), sizes
                self.count(None)
        elif counted or not self._length_holds:
            size = -1 if batch is _NOTHING else self._job.size_of(batch) if counted else 0
            # Decided by what all ranks share: a step inside another may get a changed batch.
            shares = counted and getattr(self._job.step, "size_of", None) in (None, self._job.size)
            sizes = ranks.exchange_sizes(size, self._job.step if shares else None)
            if not self._length_holds and min(sizes()) < 0:
                if max(sizes()) >= 0:
                    self._cut_short()
                return
            if counted:
                odometer.size, self._sizes = size, sizes
            # Unless something can see the clock first, the sizes travel during the step.
            if (
                self._job.is_clocked
                or odometer.iteration >= min(board.started.due, board.around.due) - 1
            ):
                self.count(None)
        yield batch

    def count(self, output: object) -> object:
        """Add all ranks' samples to the clock. A step's output passes through."""
        if self._sizes is not None:
            self._odometer.samples = (self._odometer.samples or 0) + sum(self._sizes())
            self._sizes = None
        return output

    def is_apart(self, phase: Phase) -> bool:
        """Whether this boundary passes without a meeting."""
        return (
            self._odometer.iteration < self._next_meeting
            and phase is Phase.IN_EPOCH
            and not limit_reached(self._job.limits, self._odometer.clock(), in_epoch=True)
        )

    def agree(self, own: Decision, *, busy: bool) -> Decision:
        """`busy` says that the next iteration brings changes which cannot be foreseen."""
        if self.evaluating and own.phase is Phase.IN_EPOCH and not own.end:
            return own._replace(signal=0, saves=0)
        priority = _BY_PRIORITY.index(own.end and own.end.status)
        due, timed = (0, False) if busy else self._switchboard.next_command()
        row = [priority, own.phase is Phase.EPOCH_OVER, own.signal, own.saves, due, timed]
        rows = ranks.exchange([*row, self._odometer.own_seconds()])
        priorities, overs, signals, saves, dues, timeds, seconds = zip(*rows, strict=True)
        status, end = _BY_PRIORITY[int(max(priorities))], None
        # An epoch that is over on any rank completes on all, before a limit ends the run.
        if status in (Status.STOPPED, Status.SUSPENDED) or (status and not any(overs)):
            end = ranks.gather(own.end)[priorities.index(max(priorities))]
        phase = Phase.EPOCH_OVER if any(overs) else own.phase
        if self.in_step:
            self._part(phase, seconds[0], int(min(dues)), timed=any(timeds))
        return Decision(
            end, phase, int(max(signals)), functools.reduce(operator.or_, map(int, saves))
        )

    def _part(self, phase: Phase, seconds: float, due: int, *, timed: bool) -> None:
        """Set the clock to rank 0's, and fix the next meeting, from what all ranks know."""
        odometer = self._odometer
        iteration, (earlier, then) = odometer.iteration, self._last_met
        self._last_met = (iteration, seconds)
        pace = max(seconds - then, 1e-9) / max(iteration - earlier, 1)
        # The pace is trusted only as the run grows.
        apart = min(int(_SECONDS_APART / pace), (iteration - self._job.start.clock.iteration) // 5)
        apart = min(apart, _MOST_STEPS_APART)
        stepping = phase is Phase.IN_EPOCH and iteration > earlier
        # A filter of time can hold only just after the clock moves, which then takes a meeting.
        if not (
            timed
            and stepping
            and apart > 1
            and seconds - odometer.clock().seconds < _SECONDS_APART / 2
        ):
            odometer.hold_at(seconds)
            due = 0 if timed else due
        self._next_meeting = min(iteration + apart, due) if stepping else 0

    def _cut_short(self) -> None:
        if self._may_evaluate:
            self._may_evaluate = False
            arguments.warn(
                "The epoch ends with the rank that has the fewest batches, as in training. If this "
                "is an evaluation, add fl.eval_mode(model) to it, so that every sample counts."
            )


def _warn_of_padding(data: object) -> None:
    for piece in sources.pieces(data):
        if isinstance(piece, DistributedSampler):
            extra = piece.total_size - (sources.length_of(piece.dataset) or 0)
            if extra:
                arguments.warn(
                    f"This evaluation's DistributedSampler {'repeats' if extra > 0 else 'drops'} "
                    f"{abs(extra)} of the samples to even out the ranks, which skews the metrics. "
                    "Use fl.loader(dataset, batch_size), which shards without padding."
                )
