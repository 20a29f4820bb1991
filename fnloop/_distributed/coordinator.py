"""Keeping the ranks of a run synchronised: on each epoch's length, each batch and each decision.

Ranks that train synchronise after every iteration in which a handler of any rank may give a
command. Between those they do so about five times a second, for signals and the time: waiting for
each other on every short step would cost a tenth of it.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Final, cast

import torch
from torch import nn

from fnloop._data import bases, sources
from fnloop._data.cursor import DataCursor
from fnloop._distributed import collectives, shares
from fnloop._distributed.layout import LayoutCheck
from fnloop._distributed.running import RunningValues
from fnloop._interpreter.protocols import Coordinator, Decision
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Phase
from fnloop._language.clock import Status, limit_reached
from fnloop._language.filters import NEVER
from fnloop._language.moments import Moment
from fnloop._state.traversal import names_in_reach, reached, trainers_in
from fnloop._torch import ranks

_NOTHING: Final = object()
_BY_PRIORITY: Final = (None, Status.FINISHED, Status.EXHAUSTED, Status.SUSPENDED, Status.STOPPED)
_SECONDS_APART: Final = 0.2
_MOST_STEPS_APART: Final = 32
"""Steps may turn slow at any time, and a signal must not wait long then."""


class RankCoordinator(Coordinator):
    """With gradients on, the ranks train in lockstep. With them off, each evaluates by itself."""

    gather = staticmethod(collectives.gather)
    of_replicas = staticmethod(ranks.of_replicas)
    alone = staticmethod(ranks.alone)

    def __init__(self) -> None:
        self.rank, self.size = ranks.world()
        self._may_evaluate = False
        """Whether the run measures with gradients on, but no optimizer was found."""
        self._length_holds = False
        """Whether every rank is sure to have a batch until the epoch's agreed length."""
        self._sized_by: bases.Seekable | None = None
        """The data, if it knows every rank's sizes, so that they need not be exchanged."""
        self._uncounted: collectives.Sizes | None = None
        """The sizes of the batches under way, until they are added to the clock."""
        self._for_the_step: collectives.Sizes | None = None
        self._confirms_batches = False
        """Whether no rank steps before all have their batch, as fetching one again is slow."""
        self.running: RunningValues | None = None
        self._undo = ExitStack()

    def open(self, run: Run) -> None:
        self._next_sync = 0  # After a rollback, the last run's would lie far ahead.
        self._config, self._clock, self._bus = run.config, run.clock, run.bus
        self._last_sync, self._specs = (run.clock.iteration, 0.0), run.plans.specs
        self._layout = LayoutCheck(run)
        self.in_lockstep = torch.is_grad_enabled()
        self.independent = not self.in_lockstep
        measures = any(part.publishes for part in run.plans.parts())
        self._may_evaluate = (
            self.in_lockstep and measures and not (ranks.replicas() or _trains(run.config.step))
        )
        self.running = RunningValues(run, can_join=self.in_lockstep)
        self._joined_at, self._joined_samples = 0.0, run.clock.samples or 0
        if uneven := shares.uneven_samplers(run.config.data):
            self._refuse_to_evaluate("the DistributedSampler repeats or drops samples")
        if self.independent:
            shares.refuse_accelerates_padding(run.config.data, run.config.step)
        if uneven and self.independent:
            models = reached(nn.Module, run.config.step)
            shares.refuse_uneven_shards(models, run.config.data, self.size)
            for sampler in uneven:
                self._undo.enter_context(shares.without_padding(sampler))

    def close(self) -> None:
        self._undo.close()

    def abort(self, error: BaseException) -> None:
        self._uncounted = self._for_the_step = None  # They would keep the connections open.
        collectives.abort(error)
        if self.running:
            self.running.abort()

    def wrap_step(self, step: Callable[[object], object]) -> Callable[[object], object]:
        with_sizes = getattr(step, "with_rank_sizes", None)

        def counted_step(batch: object) -> object:
            sizes, self._for_the_step = self._for_the_step, None
            output = with_sizes(batch, sizes) if with_sizes and sizes else step(batch)
            self._count_samples()
            return output

        return counted_step

    def epoch_length(self, own: int | None, *, resumed: bool = False) -> int | None:
        """In training, an epoch is as long as the shortest rank's data."""
        if not self.in_lockstep:
            return own
        sure = bool(sources.length_of(self._config.data)) and not sources.is_stream(
            self._config.data
        )
        data = self._config.data if isinstance(self._config.data, bases.Seekable) else None
        plain = self._config.size is None and self._config.epoch_length is None
        layout = data.layout() if data is not None and plain else None
        seeks = isinstance(sources.stateful(self._config.data), bases.Seekable)
        fragile = bool(self._specs) and not seeks and sources.has_workers(self._config.data)
        row = [-1 if own is None else own, sure, *(layout or (0, 0, 0))]
        rows = collectives.exchange([*row, fragile])
        self._confirms_batches = any(each[-1] for each in rows)
        lengths = [row[0] for row in rows]
        self._length_holds = all(row[1] for row in rows)
        alike = layout and self._length_holds and all(row[2:] == rows[0][2:] for row in rows)
        self._sized_by = data if alike else None
        if len(set(lengths)) > 1:
            self._refuse_to_evaluate("the longer shares of the data lose samples")
        agreed = None if min(lengths) < 0 else int(min(lengths))
        if resumed and agreed != self._clock.epoch.length:  # The data or the ranks have changed.
            self._length_holds, self._sized_by = False, None
        return agreed

    def next_batch(self, batches: Iterator[object]) -> Iterator[object]:
        clock, bus = self._clock, self._bus
        batch = next(batches, _NOTHING)
        if self._confirms_batches:
            collectives.exchange([])
        if self._length_holds:
            if clock.epoch_batches == clock.epoch.length:
                return
            if batch is _NOTHING:
                raise ValueError(
                    f"The data ended after {clock.epoch_batches} batches, short of its len(), "
                    "which the other ranks rely on. Correct its __len__, or remove that."
                )
        counted = clock.samples is not None
        if self._sized_by is not None:
            sizes: collectives.Sizes = self._sized_by.latest_sizes.copy
            self._for_the_step = sizes
            if counted:
                clock.size, self._uncounted = self._config.size_of(batch), sizes
                self._count_samples()
        elif counted or not self._length_holds:
            size = -1 if batch is _NOTHING else self._config.size_of(batch) if counted else 0
            # A step that counts its batches otherwise than the loop must exchange its own sizes.
            agrees = counted and getattr(self._config.step, "size_of", None) in (
                None,
                self._config.size,
            )
            sizes = collectives.exchange_sizes(size)
            if not self._length_holds and min(sizes()) < 0:
                if max(sizes()) >= 0:
                    self._refuse_to_evaluate("the longer shares of the data lose samples")
                return
            if counted:
                clock.size, self._uncounted = size, sizes
            self._for_the_step = sizes if agrees else None
            # Unless something can see the clock first, the sizes travel during the step.
            if (
                self._config.is_clocked
                or clock.iteration >= min(bus.started.due, bus.around.due) - 1
            ):
                self._count_samples()
        if self._layout.is_due:
            self._layout.compare(batch)
        yield batch

    def agree_on_batch(self, found: bool, skips: bool) -> tuple[bool, bool]:
        rows = collectives.exchange([found, skips]) if self.in_lockstep else [[found, skips]]
        return all(row[0] for row in rows), any(row[1] for row in rows)

    def give_up_the_batch(self, *, elsewhere: bool) -> bool:
        if self._confirms_batches:
            if not elsewhere:
                collectives.report_a_lost_batch()
            self._next_sync = 0
        return self._confirms_batches or not self.in_lockstep

    def _count_samples(self) -> None:
        if self._uncounted is not None:
            self._clock.samples = (self._clock.samples or 0) + sum(self._uncounted())
            self._uncounted = None

    def skips_boundary(self, phase: Phase) -> bool:
        if self.running and self.in_lockstep:
            self.running.note()
        return (
            self._clock.iteration < self._next_sync
            and phase is Phase.IN_EPOCH
            and not limit_reached(self._config.limits, self._clock.now(), in_epoch=True)
        )

    def agree(self, own: Decision, *, plans_changed: bool) -> Decision:
        if self.independent and own.phase is Phase.IN_EPOCH and not own.end:
            return own._replace(requests=(0,) * len(own.requests))
        priority = _BY_PRIORITY.index(own.end and own.end.status)
        due, timed = (0, False) if plans_changed else self._bus.next_command()
        row = [priority, own.phase is Phase.EPOCH_OVER, due, timed, self._clock.own_seconds()]
        assert self.running
        first = self.running.first_wanted()
        row += [
            NEVER if first is None else first,
            (self._clock.samples or 0) - self._joined_samples,
        ]
        columns = zip(*collectives.exchange([*row, *own.requests]), strict=True)
        priorities, overs, dues, timeds, seconds, firsts, samples, *requests = columns
        status, end = _BY_PRIORITY[int(max(priorities))], None
        # An epoch that is over on any rank completes on all, before a limit ends the run.
        if status in (Status.STOPPED, Status.SUSPENDED) or (status and not any(overs)):
            end = collectives.gather(own.end)[priorities.index(max(priorities))]
        phase = Phase.EPOCH_OVER if any(overs) else own.phase
        if self.in_lockstep:
            self._schedule_next_sync(phase, seconds[0], int(min(dues)), timed=any(timeds))
            # A checkpoint, and an epoch's final values, must come after all earlier points.
            is_urgent = phase is not Phase.IN_EPOCH or any(map(any, requests))
            self._join_running(int(min(firsts)), seconds[0], is_urgent, end is not None)
        elif self._clock.samples is not None:
            self._joined_samples += int(sum(ranks.of_replicas([*samples])))
            self._clock.samples = self._joined_samples
        joined = (functools.reduce(operator.or_, map(int, each)) for each in requests)
        return Decision(end, phase, tuple(joined))

    def _join_running(self, first: int, seconds: float, is_urgent: bool, is_the_end: bool) -> None:
        assert self.running
        is_due = is_urgent or seconds - self._joined_at >= _SECONDS_APART
        if is_the_end or (first <= self._clock.iteration and is_due):
            self._joined_at = seconds
            self.running.join(min(first, self._clock.iteration), is_the_end=is_the_end)
        elif first > self._clock.iteration:
            self.running.forget()

    def _schedule_next_sync(self, phase: Phase, seconds: float, due: int, *, timed: bool) -> None:
        """Set the clock to rank 0's, and fix the next synchronisation, from what all ranks know."""
        clock = self._clock
        iteration, (earlier, then) = clock.iteration, self._last_sync
        self._last_sync = (iteration, seconds)
        pace = max(seconds - then, 1e-9) / max(iteration - earlier, 1)
        # A young run synchronises more often, as its pace is not known yet.
        apart = min(
            int(_SECONDS_APART / pace), (iteration - self._config.start.clock.iteration) // 5
        )
        apart = min(apart, _MOST_STEPS_APART)
        stepping = phase is Phase.IN_EPOCH and iteration > earlier
        # A filter of time can hold only just after the clock moves, which then needs a sync.
        if not (
            timed and stepping and apart > 1 and seconds - clock.now().seconds < _SECONDS_APART / 2
        ):
            clock.hold_at(seconds)
            due = 0 if timed else due
        self._next_sync = min(iteration + apart, due) if stepping else 0

    def _refuse_to_evaluate(self, problem: str) -> None:
        if self._may_evaluate:
            raise ValueError(
                "This run trains nothing, but has gradients on. So the ranks take their batches "
                f"together, and {problem}. If it is an evaluation, add fl.eval_mode(model). If it "
                "does train, pass data_parallel=dist.group.WORLD to the Loop."
            )


def running_values(moment: Moment) -> RunningValues:
    """Those of the moment's run, which has several ranks."""
    coordinator = cast("DataCursor", moment._epoch.run.cursor()).ranks
    assert isinstance(coordinator, RankCoordinator)
    assert coordinator.running
    return coordinator.running


def _trains(step: object) -> bool:
    return bool(trainers_in(step)) or not {"backward", "grad"}.isdisjoint(names_in_reach(step))
