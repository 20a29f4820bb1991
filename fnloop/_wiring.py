"""The only place that wires the parts of a run together."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import attrs
import torch

from fnloop import _arguments as arguments
from fnloop._attachments import Attachments
from fnloop._checkpoint.contents import configs
from fnloop._checkpoint.contents.generators import GeneratorService
from fnloop._checkpoint.manager import CheckpointManager
from fnloop._checkpoint.plans import has_a_fallback
from fnloop._checkpoint.record.keeping import RecordKeeper
from fnloop._checkpoint.resuming.experiments import why_over
from fnloop._checkpoint.resuming.rollback import Pending
from fnloop._checkpoint.resuming.start import Found, Start
from fnloop._checkpoint.signal_events import SignalEvents
from fnloop._checkpoint.signals import SignalService
from fnloop._checkpoint.specs import saving_specs_in, specs_in
from fnloop._checks import hints, metrics, triggers
from fnloop._checks.data import require_enough
from fnloop._data.changes import OtherData
from fnloop._data.cursor import DataCursor
from fnloop._data.group_outputs import StepService
from fnloop._data.sharing import SharedData, is_inside_a_run
from fnloop._debug.rehearsal.records import Instructions
from fnloop._debug.rehearsal.run import RehearsedRun
from fnloop._debug.watchdog import Watchdog
from fnloop._distributed.coordinator import RankCoordinator
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.protocols import Coordinator
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._language.plan import Alone, AnyPlan, Fold, active, joined_unchecked
from fnloop._process import scratch
from fnloop._state.objects.stateful import Updater
from fnloop._state.traversal import reached, trainers_in
from fnloop._terminal import printable
from fnloop._torch import ranks

if TYPE_CHECKING:
    from fnloop._debug.replay.run import ReplayedRun


def run_with_rollbacks(config: RunConfig, start: Start, attachments: Attachments) -> Result:
    """One call of `run` has one `Run`, and another after each rollback."""

    def all_parts() -> AnyPlan:
        return joined_unchecked((config.own_plan, *attachments.plans(), config.extra_plan))

    whole = all_parts()
    rehearsal = _under_a_tool(config, whole.parts)
    coordinator = RankCoordinator() if ranks.world()[1] > 1 else Coordinator()
    origin: Start | Pending = start
    with SignalService(coordinator) as signals, SignalEvents() as events:
        wiring = _Wiring(attachments, coordinator, signals, events, RecordKeeper(), rehearsal)
        while True:
            outcome = wiring.run(config, active([whole])[0].parts, origin)
            if isinstance(outcome, Result):
                break
            origin, whole = outcome, all_parts()
            config = attrs.evolve(config, uptime=outcome.uptime)
    if rehearsal:
        rehearsal.end_the_script_if_cut()
    return outcome


class _Wiring(NamedTuple):
    """What lasts for a whole call of `run`."""

    attachments: Attachments
    coordinator: Coordinator
    signals: SignalService
    events: SignalEvents
    record: RecordKeeper
    rehearsal: RehearsedRun | ReplayedRun | None

    def run(
        self, config: RunConfig, parts: Sequence[AnyPlan], start: Start | Pending
    ) -> Result | Pending:
        if left_out := _steps_left_out(config.step, parts):
            config = attrs.evolve(config, steps_left_out=left_out)
        if given := next((spec.config for spec in specs_in(parts) if spec.config), None):
            settings = MappingProxyType(dict(configs.flattened(given, separator="/")))
            config = attrs.evolve(config, settings=settings)
        with CheckpointManager(self.record) as checkpoints:
            try:
                if earlier := checkpoints.find_start(config, parts, start):
                    snapshot = earlier.result._snapshot
                    stopping = None if config.continue_stopped else snapshot.stopping
                    config = attrs.evolve(config, start=attrs.evolve(snapshot, stopping=stopping))
                    if earlier.saved_limits:
                        config = attrs.evolve(config, epoch_length=earlier.epoch_length)
                specs, saves = specs_in(parts), bool(saving_specs_in(parts))
                cursor = DataCursor(config.data, config.epoch_length, self.coordinator, saved=saves)
                cursor.side = checkpoints.unlisted
                if any(spec.changes != "refuse" for spec in specs):
                    cursor.on_other_data = OtherData("go on")
                elif earlier:
                    action: Literal["refuse", "warn"] = (
                        "warn" if isinstance(start, Pending) else "refuse"
                    )
                    cursor.on_other_data = OtherData(action, earlier.seed)
                actual = self.rehearsal.adjusted(config, checkpoints) if self.rehearsal else config
                if not isinstance(start, Pending):
                    if earlier and _is_over(earlier, actual):
                        is_given = isinstance(start, Result) and earlier.saved_limits is None
                        return cast("Result", start) if is_given else earlier.result
                    if earlier and self.coordinator.rank == 0 and not self.rehearsal:
                        _announce(earlier)
                    require_enough(config)
                    metrics.before_the_run(parts)
                    triggers.before_the_run([p for p in parts if not has_a_fallback(p)], config)
                services = [
                    GeneratorService(),
                    StepService(),
                    self.rehearsal or metrics.MetricCheck(),
                    Watchdog(cursor, lambda: checkpoints.is_saving),
                    checkpoints,
                    self.signals,
                    self.events,
                ]
                with SharedData(cursor, config.parent):
                    run = Run(actual, cursor, self.coordinator, services)
                    self.attachments.unfinished = None
                    try:
                        result = run.execute(self.attachments.serve)
                    finally:
                        self.attachments.unfinished = run.unfinished
                return checkpoints.rollback or result
            except BaseException as error:
                hints.add_to(error, config.data)
                if error is self.signals.exit:
                    # The ranks leave together, as the first exit has the launcher signal the rest.
                    self.coordinator.gather(None)
                else:
                    self.coordinator.abort(error)
                raise
            finally:
                self.coordinator.close()


def _under_a_tool(config: RunConfig, parts: Sequence[AnyPlan]) -> RehearsedRun | ReplayedRun | None:
    """`None` in a real run, and for a trial such as the rate finder's, which stays whole."""
    attempt = scratch.current()
    if attempt is None or any(isinstance(part, Alone) for part in parts):
        return None
    is_inner = config.parent is not None or is_inside_a_run()
    if (target := Instructions.read(attempt.folder).replay) is None:
        return RehearsedRun(attempt, parts, None if is_inner else next(attempt.runs))
    if is_inner or not (saving_specs_in(parts) or trainers_in(config.step)):
        return None
    from fnloop._debug.replay.run import ReplayedRun  # It imports the debugger.

    attempt.note_that_training_began()
    return ReplayedRun(attempt, target, parts)


def _announce(earlier: Found) -> None:
    if earlier.name:
        line = f"Resuming from {earlier.name}, after iteration {earlier.result.iteration}."
        print(printable(line), file=sys.stderr)


def _steps_left_out(step: object, parts: Sequence[AnyPlan]) -> Callable[[], int] | None:
    """Counts the updates that were skipped for not being finite, if a fold or metric may care."""
    if isinstance(step, Updater):
        found = [step]
    else:
        measures = torch.is_grad_enabled() and any(
            isinstance(p, Fold) or p.publishes for p in parts
        )
        found = reached(Updater, step) if measures else []
    found = [each for each in found if each.steps_left_out() is not None]
    return (lambda: sum(each.steps_left_out() or 0 for each in found)) if found else None


def _is_over(earlier: Found, config: RunConfig) -> bool:
    """Whether nothing is left to do after an earlier run. If so, say why."""
    start, limits = earlier.result, (earlier.saved_limits, config.limits)
    place = (start.clock, start._snapshot.phase)
    why = why_over(
        start.status, start.reason, place, limits, continue_stopped=config.continue_stopped
    )
    if why and ranks.world()[0] == 0:
        arguments.warn(f"No step was taken: the run to resume {why}.")
    return bool(why)
