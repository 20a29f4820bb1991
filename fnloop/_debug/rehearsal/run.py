"""One run inside a rehearsal: it is shortened, recorded, and perhaps cut."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Final

import attrs

from fnloop._checkpoint.contents.unlisted import functions_of
from fnloop._checkpoint.manager import CheckpointManager
from fnloop._checkpoint.plans import asks_for_saves
from fnloop._checkpoint.specs import Rollback
from fnloop._checks.metrics import MetricCheck, needed_by
from fnloop._data import sources
from fnloop._debug.fingerprints.parts import Fingerprinter
from fnloop._debug.rehearsal import records, variables
from fnloop._debug.rehearsal.records import Cut, Instructions, Place, When
from fnloop._distributed.evaluating import Evaluation
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Phase
from fnloop._language.clock import Status
from fnloop._language.commands import EndEpoch, Suspend
from fnloop._language.events import Events, Trigger
from fnloop._language.filters import always
from fnloop._language.moments import AfterStep, BeforeStep, Moment
from fnloop._language.plan import (
    AnyPlan,
    During,
    Fold,
    Handler,
    MainOnly,
    Stage,
    joined_unchecked,
    triggers_of,
)
from fnloop._language.primitives import on, scope
from fnloop._language.schedules import after, per_epoch
from fnloop._process import scratch
from fnloop._state.traversal import trainers_in
from fnloop._torch import ranks

_OWN: Final = "rehearsal"


class RehearsedRun(MetricCheck):
    """It stands in for the check of metrics, as a short run may not reach what publishes one."""

    def __init__(self, attempt: scratch.Scratch, parts: Sequence[AnyPlan], run: int | None) -> None:
        """`run` is the number of an outermost run. An inner one is only shortened."""
        self._folder, self._parts, self._number = attempt.folder, parts, run
        self._instructions = Instructions.read(attempt.folder)
        self._named = {str(stand_in): place for place, stand_in in attempt.places.items()}
        self._fired: set[AnyPlan] = set()
        self._is_cut = False
        self._start: tuple[int, int] | None = None
        """The epochs and iterations before the run, which a rollback does not change."""
        attempt.note_that_training_began()
        if run == self._instructions.size.runs:
            self._note("ending", why="too many runs")
            raise Cut

    def adjusted(self, config: RunConfig, checkpoints: CheckpointManager) -> RunConfig:
        """The run never goes beyond the script's own limits."""
        self._specs, self._unlisted = checkpoints.specs(), checkpoints.unlisted
        objects = {
            f"{key} of plan {number}" if number > 1 else key: each
            for number, spec in enumerate(self._specs, 1)
            for key, each in spec.objects.items()
        }
        self._fingerprinter = Fingerprinter(objects)
        size, limits, clock = self._instructions.size, config.limits, config.start.clock
        start = (clock.epoch - (config.start.phase is Phase.IN_EPOCH), clock.iteration)
        self._start = self._start or self._instructions.starts.get(str(self._number), start)
        epochs, iterations = start = self._start
        more_epochs, length = (1, size.batches) if self._number is None else (size.epochs, 0)
        length = length or size.iterations * (size.epochs if limits.epochs == epochs + 1 else 1)
        added: list[AnyPlan] = [
            on(triggers_of(part)[0], _Noting(self._fired, part), label=_OWN, commands=False)
            for part in self._watched_parts()
        ]
        if sources.is_one_shot(config.data) and not (limits.epochs or config.epoch_length):
            most = iterations + length * more_epochs  # This run would have no epoch's end.
            limits = attrs.evolve(limits, iterations=min(limits.iterations or most, most))
        else:
            most = epochs + more_epochs
            limits = attrs.evolve(limits, epochs=min(limits.epochs or most, most))
            enough = Events.ITERATION_COMPLETED(per_epoch(after(length - 1)))
            added.append(on(enough, _end_the_epoch, label=_OWN))
        if self._number is not None:
            when = Events.ITERATION_STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
            added += [
                *self._earlier_evaluations(),
                scope(lambda moment: nullcontext(self._fingerprinter), name=f"fnloop.{_OWN}"),
                on(when, self._at_event, label=_OWN, stage=Stage.REPORT),
            ]
            self._note(
                "run",
                run=self._number,
                start=start,
                saves=bool(self._specs),
                places=[self._named.get(str(spec.store)) for spec in self._specs if spec.resume],
                resumes=any(spec.resume for spec in self._specs),
                trains=bool(trainers_in(config.step)),
            )
        extra = joined_unchecked([config.extra_plan, *added])
        return attrs.evolve(config, limits=limits, extra_plan=extra)

    def open(self, run: Run) -> None:
        super().open(run)
        self._run = run
        self._note_variables("start")

    def finish(self, result: Result) -> None:
        if self._is_cut and result.status is Status.SUSPENDED:
            self._note_variables("cut")
        elif self._number is not None and not any(type(r) is Rollback for r in self._run.requests):
            history = {f"history/{name}": points for name, points in result.history.items()}
            self._is_cut = False
            self._record(result, "run end", {}, {"status": result.status.value, **history})
        fired = {part: part in self._fired for part in self._watched_parts()}
        self._note("handlers", fired={repr(part): value for part, value in fired.items()})
        if all(value or needed_by(part) for part, value in fired.items()):
            super().finish(result)

    def end_the_script_if_cut(self) -> None:
        if self._is_cut:
            self._note("ending", why="cut")
            raise Cut

    def _earlier_evaluations(self) -> Iterator[AnyPlan]:
        """Each evaluation that waits for a count or a time also runs at every epoch's end."""
        groups = [part for part in self._parts if isinstance(part, MainOnly)]
        when: Trigger[Moment] = Events.EPOCH_COMPLETED | Events.COMPLETED
        for part in self._parts:
            if not (isinstance(part, Handler) and _is_an_evaluation(part)):
                continue
            if any(only is not always for only in part.when.events.values()):
                yield (again := attrs.evolve(part, when=when, label=_OWN, declared=tuple))
                if any(part in group.members for group in groups):
                    yield MainOnly((again,))

    def _at_event(self, moment: Moment) -> Suspend | None:
        if isinstance(moment, AfterStep):
            place = self._record(moment, "after the step", {}, {"output": moment.output})
        elif isinstance(moment, BeforeStep):
            place = self._record(moment, "before the step", {"batch": moment.batch}, {})
        else:
            place = self._record(moment, "epoch end", {}, {})
        if place != self._instructions.cut:
            return None
        self._is_cut = True
        return Suspend("the rehearsal cuts the run here")

    def _record(
        self, now: Moment | Result, when: When, first: dict[str, object], then: dict[str, object]
    ) -> Place:
        place = Place(self._number or 0, now.iteration, now.epoch, when)
        metrics = {f"metrics/{name}": value for name, value in now.metrics.items()}
        found = self._unlisted.digests() if self._unlisted else {}
        parts = self._fingerprinter.parts(first, then, metrics)
        self._note(
            "point", place=place, parts=parts | {f"variables/{k}": v for k, v in found.items()}
        )
        return place

    def _note_variables(self, at: str) -> None:
        if self._number is not None:
            config = self._run.config
            listed = [item for spec in self._specs for item in spec.objects.items()]
            roots = [*listed, *functions_of(config, self._parts)]
            self._note(
                "variables", run=self._number, at=at, values=variables.summaries(roots, config.data)
            )

    def _watched_parts(self) -> Iterator[AnyPlan]:
        for part in self._parts:
            if isinstance(part, Handler | Fold | During) and not _is_an_evaluation(part):
                on_failure = [*triggers_of(part)[0].events] == [Events.FAILED]
                if not on_failure and not asks_for_saves(part):  # The cuts take checkpoints.
                    yield part

    def _note(self, kind: str, **fields: object) -> None:
        # A loop with distributed=False is still one of several processes.
        rank = ranks.world()[0] or int(os.environ.get("RANK", 0))
        records.append(self._folder, rank, kind, **fields)


@attrs.frozen(eq=False)
class _Noting:
    """Fires whenever the part does."""

    fired: set[AnyPlan]
    part: AnyPlan

    def __call__(self, moment: Moment) -> None:
        self.fired.add(self.part)


def _end_the_epoch(moment: Moment) -> EndEpoch | None:
    """An epoch that is over anyway is left to end by itself, as its loader may clean up then."""
    return None if moment.epoch_iteration == moment.epoch_length else EndEpoch()


def _is_an_evaluation(part: AnyPlan) -> bool:
    return isinstance(part, Handler) and isinstance(part.fn, Evaluation)
