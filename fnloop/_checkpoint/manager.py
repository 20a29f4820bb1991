"""The service that takes one run's checkpoints: it decides at each boundary which are due."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Final

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents import discovery
from fnloop._checkpoint.contents.unlisted import Unlisted
from fnloop._checkpoint.record.keeping import RecordKeeper
from fnloop._checkpoint.resuming import restore, rollback
from fnloop._checkpoint.resuming.start import Found, Start, find_start
from fnloop._checkpoint.saving import preflight
from fnloop._checkpoint.saving.finiteness import Weights
from fnloop._checkpoint.saving.saver import Saver
from fnloop._checkpoint.specs import (
    BestSpec,
    CheckpointSpec,
    Rollback,
    Save,
    SavingSpec,
    saving_specs_in,
)
from fnloop._checkpoint.targets import BestTarget, CheckpointTarget, Target, latest_of
from fnloop._data import replay
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.errors import note_second
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Ending
from fnloop._language.clock import Status, Tick
from fnloop._language.filters import never
from fnloop._language.plan import AnyPlan
from fnloop._language.schedules import at, every
from fnloop._state.objects.stateful import Stateful
from fnloop._torch import ranks

_ROLLBACK: Final = 1
"""The lowest bit of a request. Each higher one is a target's."""
_SECONDS_BETWEEN_LOOKS: Final = 1


class CheckpointManager(Service):
    """Every run has one, as a checkpoint plan may be attached at any time.

    It is also a context manager, which holds the stores from `find_start` until the run is over.
    """

    def __init__(self, record: RecordKeeper) -> None:
        self._record = record
        self._saved_record: Mapping[str, Any] | None = None
        self._is_recorded = False
        self._has_ended = False
        self._targets: list[Target] = []
        self._saver = Saver(self._targets, record)
        self._writer = self._saver.writer
        self.unlisted: Unlisted | None = None
        self._identity: str | None = None
        self._save_at: int | None = None
        """After a rollback, the last iteration before the batches that it skips."""
        self._awaits_a_step = False
        self.is_saving = False
        self.rollback: rollback.Pending | None = None
        """Once it is set, the run ends without a save."""

    def find_start(
        self, config: RunConfig, parts: Sequence[AnyPlan], start: Start | rollback.Pending
    ) -> Found | None:
        """Reserve the stores, and load the objects if the run resumes from a file."""
        specs = dict.fromkeys(saving_specs_in(parts))
        if ranks.world()[1] > 1:
            # This also connects the ranks before anything can fail, so that all hear of it.
            counts = [int(count) for (count,) in collectives.exchange([len(specs)])]
            if len(set(counts)) > 1:
                raise ValueError(
                    f"The ranks have different numbers of checkpoint plans: {counts}. Give every "
                    "rank the same ones. Each has state to save, and only rank 0 writes."
                )
        for spec in specs:
            known = start.objects.get(spec) if isinstance(start, rollback.Pending) else None
            target = self._add_target(spec, config, parts, known)
            preflight.require_shared(target.spec, target.prefix)
            if start is None and isinstance(target, CheckpointTarget):
                preflight.require_rank_zeros_files(target.spec)
        self._saver.data_at_the_start = restore.description(config) if specs else None
        expects = rollback.is_expected(config, parts, saves=bool(self._latest()))
        if not specs and start is None:
            return None
        self._saver.expects_rollbacks = bool(specs) and any(collectives.gather(expects))
        if self._latest():
            preflight.settle_gradient_sums(self.specs(), config)
        found: Found | None
        if isinstance(start, rollback.Pending):
            self.unlisted, self._save_at = start.unlisted, start.record.returned_to
            found = rollback.go_back(self._targets, config, parts, start)
        else:
            follow = partial(self._follow_unlisted, config, parts)
            found = find_start(self._targets, config, parts, start, follow)
            for target in self._latest() if self._saver.expects_rollbacks else ():
                if target.retention and not target.entries:
                    target.pending_score = 0.0
        self._saver.origins = [*found.origins] if found else []
        self._saved_record = found.record if found else None
        self._identity = (found.result._snapshot if found else config.start).identity
        if unlisted := self.unlisted or self._follow_unlisted(config, parts, self._identity):
            unlisted.before_the_scopes()
        return found

    def specs(self) -> list[CheckpointSpec]:
        """Those of the `checkpoint` plans, each with its objects."""
        return [target.spec for target in self._latest()]

    def open(self, run: Run) -> None:
        self._run, self._looked_at = run, run.clock.iteration
        if self.unlisted:
            self.unlisted.after_the_scopes(run)
        for target in self._targets:
            self._prepare(target)
        if self._latest():
            self._record.begin(run, self._latest(), self._saved_record)
            self._is_recorded = True
        if self._save_at and self._save_at > run.clock.iteration:
            run.bus.interrupt_when(at(self._save_at), on_all_ranks=True)
        if (
            self._latest()
            and (why := replay.why_inexact(run.config.data))
            and ranks.world()[0] == 0
        ):
            arguments.warn(f"This run may not resume bit for bit: {why}")

    def request(self) -> int:
        """Whether this rank wants a rollback, and a bit for each target that it wants saved."""
        if not (self._targets or self._run.plans.specs or self._run.requests):
            return 0
        self._writer.check()
        self._follow_attachments()
        self._look_at_the_first_step()
        self._take_commands()
        self._add_due_saves()
        due = sum(target.is_due() << index for index, target in enumerate(self._targets, 1))
        return due | any(isinstance(each, Rollback) for each in self._run.requests)

    def ending(self, request: int, end: Ending | None) -> Ending | None:
        if not request & _ROLLBACK:
            return end
        with self._saving():
            self._writer.wait()
            own = [each for each in self._run.requests if isinstance(each, Rollback)]
            self.rollback = rollback.agreed(self._run, own, self._targets, self.unlisted)
        return Ending(Status.SUSPENDED, f"it rolls back, as {self.rollback.record.reason}")

    def at_boundary(self, request: int, end: Ending | None) -> None:
        if end and end.status is Status.SUSPENDED:
            return  # The save at the end follows at once.
        if request:
            with self._saving():
                chosen, snapshot = self._chosen(request), self._run.snapshot()
                self._saver.save(self._run, chosen, snapshot, None, self.unlisted)
        if end and self.unlisted:
            self.unlisted.end_of_training()

    def finish(self, result: Result) -> None:
        if self.rollback:
            return
        due = self.request()
        if not self._targets:
            self.ending(due, None)
            return
        with self._saving():
            rows = collectives.gather(due)
            # A handler of COMPLETED may yet ask for a rollback.
            if self.ending(max(row & _ROLLBACK for row in rows), None):
                return
            chosen, end = (
                [*self._latest(), *self._chosen(rows[0])],
                Ending(result.status, result.reason),
            )
            self._saver.save(self._run, chosen, result._snapshot, end, self.unlisted)
            self._writer.wait()
            self._record.end(end.status.value, end.reason)
            # No rank leaves before the write is done, or the launcher would end the writer.
            collectives.gather(None)
        self._has_ended = True

    def wait_for_the_writes(self) -> None:
        self._writer.wait()

    def close(self, error: BaseException | None) -> None:
        """Finish the write under way while the scopes are open, as a store may need them."""
        try:
            self._writer.wait()
        except Exception as second:
            if error is None:
                raise
            note_second(error, second, "writing a checkpoint")

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with ExitStack() as stack:
            for target in self._targets:
                stack.callback(target.close)
            if self._is_recorded:
                stack.callback(self._close_the_record, error)
            stack.callback(self._writer.close)
            if self.unlisted and self._identity and not self.rollback:
                self.unlisted.close(self._identity)

    def _close_the_record(self, error: BaseException | None) -> None:
        """After a signal the run has saved, and its exit is no failure."""
        if isinstance(error, Exception) or (error and not self._has_ended):
            with suppress(RuntimeError):  # The device of a metric's value may be what has failed.
                self._record.note(self._run)
            self._record.end("failed", collectives.first_failure(error))
        self._record.close(has_failed=error is not None)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        self.is_saving = True
        try:
            with self._run.timing.span("saving"):
                yield
        finally:
            self.is_saving = False

    def _add_due_saves(self) -> None:
        """Ask for the saves that no trigger asks for: milestones, and those after a long gap."""
        now = self._run.clock.now()
        is_new, self._looked_at = now.iteration > self._looked_at, now.iteration
        for target in self._latest():
            is_a_milestone = is_new and (
                now.iteration == self._save_at or target.spec.also_keep(Tick(now.iteration))
            )
            if is_a_milestone or now.seconds - target.saved_at >= target.spec.longest_gap:
                target.pending_score = 0.0

    def _latest(self) -> list[CheckpointTarget]:
        return latest_of(self._targets)

    def _chosen(self, bits: int) -> list[Target]:
        return [target for index, target in enumerate(self._targets, 1) if bits >> index & 1]

    def _take_commands(self) -> None:
        requests = self._run.requests
        for command in [each for each in requests if isinstance(each, Save)]:
            requests.remove(command)
            if command.plan is None:
                asked: list[Target] = [*self._latest()]
                if not asked:
                    raise ValueError("fl.Save() has nowhere to save. Add fl.checkpoint(...).")
            else:
                named = saving_specs_in(command.plan.parts)
                asked = [each for each in self._targets if each.given in named]
            for target in asked:
                target.pending_score = 0.0 if command.score is None else float(command.score)

    def _prepare(self, target: Target) -> None:
        """The objects are loaded, and the scopes are open."""
        run = self._run
        preflight.require_ready(target.spec.store)
        preflight.require_savable(target.spec, run.snapshot(), run.config.data)
        if isinstance(target, CheckpointTarget):
            spec, target.saved_at = target.spec, run.clock.now().seconds
            target.weights = Weights(spec.objects)
            timed = every(seconds=_SECONDS_BETWEEN_LOOKS) if spec.longest_gap < math.inf else never
            for only in {spec.also_keep, timed} - {never}:
                run.bus.interrupt_when(only, on_all_ranks=only is spec.also_keep)
            preflight.warn_of_cudnn_dropout(spec)
            self._awaits_a_step, self._watched_from = True, run.clock.iteration

    def _add_target(
        self,
        spec: SavingSpec,
        config: RunConfig,
        parts: Sequence[AnyPlan],
        objects: Mapping[str, Stateful] | None = None,
    ) -> Target:
        if objects is None:
            objects = (
                discovery.objects_of(config, parts, spec) if spec.finds_objects else spec.objects
            )
        if isinstance(spec, BestSpec):
            self._targets.append(BestTarget(spec, objects))
        elif isinstance(spec, CheckpointSpec):
            self._targets.append(CheckpointTarget(spec, objects))
        return self._targets[-1]

    def _follow_unlisted(
        self, config: RunConfig, parts: Sequence[AnyPlan], identity: str
    ) -> Unlisted | None:
        if specs := self.specs():
            self.unlisted = Unlisted(
                config, parts, specs, identity, may_go_back=self._saver.expects_rollbacks
            )
        return self.unlisted

    def _look_at_the_first_step(self) -> None:
        """Check again after the first step, as some state, such as Adam's, exists only then."""
        run = self._run
        if self._awaits_a_step and run.clock.iteration == self._watched_from:
            run.bus.interrupt()
        elif self._awaits_a_step and self.unlisted:
            self._awaits_a_step = False
            self.unlisted.capture(contents=False)
            for target in self._latest():
                preflight.require_savable(target.spec, run.snapshot(), run.config.data)

    def _follow_attachments(self) -> None:
        specs = saving_specs_in(self._run.plans.specs)
        for target in [target for target in self._targets if target.given not in specs]:
            self._writer.wait()
            if self._is_recorded and self._latest() == [target]:
                self._record.end("suspended", "its checkpoint plan was detached")
                self._record.close(has_failed=False)
                self._is_recorded = False
            self._targets.remove(target)
            target.close()
        for spec in [s for s in specs if all(target.given is not s for target in self._targets)]:
            config, parts = self._run.config, self._run.plans.parts()
            target = self._add_target(spec, config, parts)
            target.refuse_another_runs_files(config.start.identity, None)
            if not self.unlisted:
                self._follow_unlisted(config, parts, config.start.identity)
            self._prepare(target)
