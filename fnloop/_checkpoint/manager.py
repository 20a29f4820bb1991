"""One run's checkpoints: when it saves, and the signals that make it."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint import preflight, restore, save, signals, targets
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._checkpoint.targets import CheckpointTarget
from fnloop._checkpoint.writer import AsyncWriter
from fnloop._data import replay, sources
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.errors import note_second
from fnloop._interpreter.plans import ActivePlans
from fnloop._interpreter.result import Result
from fnloop._interpreter.snapshot import Ending, Snapshot, Status
from fnloop._language.plan import AnyPlan
from fnloop._torch import ranks


class Access(NamedTuple):
    """What the custody needs of its run."""

    job: RunConfig
    roster: ActivePlans
    odometer: RunClock
    interrupt: Callable[[], None]
    snapshot: Callable[[], Snapshot]


class CheckpointManager:
    """In a run without checkpoints it does nothing."""

    _run: Access

    def __init__(self) -> None:
        self._posts: list[CheckpointTarget] = []
        self._scribe = AsyncWriter()
        self._watch = signals.Watch()
        self._signal = 0
        """The one that the ranks have agreed on."""
        self._obeyed: BaseException | None = None
        self._first_step: preflight.Stepped | None = None

    def find_start(
        self, job: RunConfig, parts: Sequence[AnyPlan], start: targets.Start
    ) -> targets.Found | None:
        keepers = dict.fromkeys(part for part in parts if isinstance(part, CheckpointSpec))
        if ranks.world()[1] > 1:
            # This also connects the ranks before anything can fail, so that all hear of it.
            counts = [int(count) for (count,) in ranks.exchange([len(keepers)])]
            if len(set(counts)) > 1:
                raise ValueError(
                    f"The ranks have different numbers of checkpoint plans: {counts}. Give every "
                    "rank the same ones. Each has state to save, and only rank 0 writes."
                )
        for keeper in keepers:
            self._posts.append(CheckpointTarget(keeper))
        return targets.find_start(self._posts, job, parts, start)

    def open(self, run: Access) -> None:
        self._run = run
        for post in self._posts:
            self._prepare(post)
        if self._latest():
            self._first_step = preflight.Stepped()
            if (why := replay.why_inexact(run.job.data)) and ranks.world()[0] == 0:
                arguments.warn(f"This run may not resume bit for bit: {why}")

    @property
    def watches_signals(self) -> bool:
        return signals.Watch.current is self._watch

    @property
    def signal(self) -> int:
        return self._watch.received

    def due(self, asked: dict[CheckpointSpec, float]) -> int:
        """A bit for each post that this rank wants a file from."""
        if not (self._posts or self._run.roster.keepers):
            return 0
        self._scribe.check()
        self._follow_attachments()
        self._look_at_the_first_step()
        bits = 0
        for index, post in enumerate(self._posts):
            post.asked = score = asked.pop(post.keeper, post.asked)
            if score is not None:
                if not post.keeper.ranking or (post.shelf and post.shelf.would_keep(score)):
                    bits |= 1 << index
                else:
                    post.asked = None
        return bits

    def at_a_boundary(self, end: Ending | None, number: int, due: int) -> Ending | None:
        """Take the checkpoints that are due. A signal suspends a run that would go on."""
        self._signal = number or self._signal
        if number and end is None:
            end = Ending(Status.SUSPENDED, f"received {signal.Signals(number).name}")
        # For a suspended run, the save at the end follows at once.
        if due and not (end and end.status is Status.SUSPENDED):
            self._save(self._chosen(due), self._run.snapshot(), None)
        return end

    def save_at_the_end(self, result: Result, asked: dict[CheckpointSpec, float]) -> None:
        due = self.due(asked)
        if self._posts:
            chosen = [*self._latest(), *self._chosen(ranks.gather(due)[0])]
            self._save(chosen, result._snapshot, Ending(result.status, result.reason))
            self._scribe.wait()
            # No rank leaves before the write is done, or the launcher would end the writer.
            self._signal = max(self._signal, *ranks.gather(self._watch.received))

    def obey_signal(self) -> None:
        if self._signal:
            sources.drop_workers(self._run.job.data)
            self._obeyed = signals.exit_for(self._signal)
            raise self._obeyed

    def settle(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Finish the write under way while the scopes are open, as a store may need them."""
        try:
            self._scribe.wait()
        except Exception as second:
            if error is None:
                raise
            note_second(error, second, "writing a checkpoint")

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with ExitStack() as stack:
            stack.callback(vars(self).pop, "_run", None)  # A cycle.
            stack.callback(self._watch.disarm)
            for post in self._posts:
                stack.callback(post.close)
            stack.callback(self._scribe.close)
            if self._first_step:
                self._first_step.close()
            if error is not None and error is not self._obeyed and ranks.world()[1] > 1:
                ranks.give_up(error)
            elif self._obeyed:
                ranks.gather(None)  # The first to exit has the launcher signal the rest again.
        if error is None and self._watch.received:  # It came while the scopes closed.
            raise signals.exit_for(self._watch.received)

    def _latest(self) -> list[CheckpointTarget]:
        return [post for post in self._posts if not post.keeper.ranking]

    def _chosen(self, bits: int) -> list[CheckpointTarget]:
        return [post for index, post in enumerate(self._posts) if bits >> index & 1]

    def _prepare(self, post: CheckpointTarget) -> None:
        run, keeper = self._run, post.keeper
        post.begin()
        preflight.require_ready(keeper.store)
        preflight.require_savable(keeper, run.snapshot(), run.job.data)
        if not keeper.ranking:
            preflight.require_complete(keeper, run.job, run.roster.parts())
            preflight.warn_of_cudnn_dropout(keeper)
            preflight.settle_gradient_sums(keeper, run.job)
            self._watch.arm(keeper.signals, run.interrupt)

    def _look_at_the_first_step(self) -> None:
        """Some state exists only after it. Better to refuse that now than at the first save."""
        run, stepped = self._run, self._first_step
        if stepped and run.odometer.iteration == run.job.start.clock.iteration:
            run.interrupt()
        elif stepped:
            self._first_step = None
            stepped.close()
            for post in self._latest():
                stepped.require_listed_in(post.keeper)
                preflight.require_savable(post.keeper, run.snapshot(), run.job.data)

    def _follow_attachments(self) -> None:
        keepers = self._run.roster.keepers
        for post in [post for post in self._posts if post.keeper not in keepers]:
            self._scribe.wait()
            self._posts.remove(post)
            post.close()
        for keeper in [k for k in keepers if all(post.keeper is not k for post in self._posts)]:
            self._posts.append(post := CheckpointTarget(keeper))
            post.refuse_another_runs_files(self._run.job.start.identity, None)
            self._prepare(post)
        if not (self._latest() or self._watch.received):
            self._watch.disarm()

    def _save(self, chosen: list[CheckpointTarget], snapshot: Snapshot, end: Ending | None) -> None:
        self._scribe.wait()
        for post in chosen:
            parts = self._run.roster.parts()
            preflight.require_finite_weights(post.keeper, parts, snapshot.clock.iteration)
        # Best files go first, as a run that resumes from this boundary will not write them.
        best = [post for post in chosen if post.keeper.ranking]
        first: list[CheckpointTarget] = []
        if best and (end is None or end.status is Status.SUSPENDED):
            # But a restart that finds no run to resume would take them for another run's.
            bare = ranks.gather([not post.entries for post in self._posts])[0]
            first = [p for p, b in zip(self._posts, bare, strict=True) if b and p.keeper.resume]
        writes = []
        for post in dict.fromkeys([*first, *best, *chosen]):
            header = {
                "status": end and end.status.value,
                "reason": str(end.reason) if end else "it was saved under way",
                "limits": attrs.asdict(self._run.job.limits),
                "data": restore.description(self._run.job),
                "settings": post.settings,
                "owed": {each.prefix: each.asked for each in best if post in first},
            }
            writes.append(save.staged_write(post, self._scribe, snapshot, header))
        for post in chosen:
            post.asked = None
        self._scribe.submit(writes, self._run.interrupt)
