"""From a checkpoint file to the result that a run resumes from, with its objects loaded."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Final

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop._checkpoint.contents import devices, gradients, objects, per_rank
from fnloop._checkpoint.contents.unlisted import Unlisted
from fnloop._checkpoint.format import codec, migrations, snapshots
from fnloop._checkpoint.format.encoding import Encoded
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.resuming import experiments, kernels, regrouping, schedules, settings, since
from fnloop._checkpoint.targets import CheckpointTarget
from fnloop._data import settings as data_settings
from fnloop._data.cursor import DataPosition
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.clock import Limits, Status
from fnloop._language.plan import AnyPlan, Fold
from fnloop._language.readings import Reader
from fnloop._state.kinds import ITEMS
from fnloop._state.objects.stateful import Stateful
from fnloop._state.traversal import schedulers_within
from fnloop._torch import ranks

_BY_RANKS: Final = ("length", "batch_size", "number of batches in a group")
"""The data's settings that may differ on another number of ranks."""


def resume(
    file: File,
    files: Mapping[CheckpointTarget, File],
    config: RunConfig,
    parts: Sequence[AnyPlan],
    unlisted_for: Callable[[str], Unlisted | None],
    *,
    in_this_run: bool = False,
) -> Result:
    """`file` has the run's own state. Each target's objects come from its own in `files`.

    With `in_this_run` it is a rollback, so whatever differs from the file is the run's own work.
    """
    if not file.ours:
        raise ValueError(
            f"{file.path} holds no run to resume, only objects. Load those with "
            "fl.load_checkpoint(path, state), and run without start=."
        )
    regrouped = per_rank.shares_in(file) != collectives.gather(ranks.data_share())
    own = per_rank.own_part(file, regrouped=regrouped)
    folds = [part for part in parts if isinstance(part, Fold)]
    known = {kind for fold in folds for kind in codec.classes_in(fold.initial)}
    if not in_this_run and any(target.spec.changes == "ignore" for target in files):
        saved = file.ours["data_at_first"].items()  # The baseline must already have these.
        data_settings.adopt(
            config.data, {k: v for k, v in saved if not regrouped or k not in _BY_RANKS}
        )
    unlisted = unlisted_for(own["run"]["identity"])
    loads = [
        _Load(target, own_file, regrouped, in_this_run, unlisted)
        for target, own_file in files.items()
    ]
    moves = loads[0].moves if loads else devices.Moves({}, {})
    for load in loads[1:]:
        moves.known = load.moves.known | moves.known

    def decoded(part: Mapping[str, Any]) -> Snapshot:
        # Decoding changes its input, and another rank's part may be this one's too.
        run = copy.deepcopy(part["run"]) if regrouped else part["run"]
        return snapshots.decoded(run, part["note"], known, moves)

    snapshot = decoded(own)

    in_data = (
        [] if in_this_run and not regrouped else _changes_in_data(file.ours, config, regrouped)
    )
    differences = [each for load in loads for each in load.differences()]
    if not loads or loads[0].changes == "refuse":
        differences += in_data
    status, limits = Status(file.ours["status"] or "suspended"), Limits(**file.ours["limits"])
    is_over = experiments.why_over(
        status,
        file.ours["reason"],
        (snapshot.clock, snapshot.phase),
        (limits, config.limits),
        continue_stopped=config.continue_stopped,
    )
    for load in () if in_this_run else loads:
        differences += load.other_experiment(config.limits, is_over=bool(is_over))
    changes = per_rank.own_changes(file, regrouped=regrouped)
    for load in () if in_this_run else loads:
        differences += load.other_schedules(unlisted, changes)
    if differences:
        raise ValueError(
            f"This run differs from the one saved in {file.path}: {'; '.join(differences)}. "
            'To go on all the same, pass fl.checkpoint(..., changes="apply") for the new settings, '
            'or changes="ignore" for the saved ones. To begin anew, name another folder.'
        )

    held = [*{id(each): each for load in loads for each in load.held.values()}.values()]
    if unlisted:
        unlisted.reset(changes)
    since.make_changes_again(parts, snapshot.scopes)
    snapshot = migrations.fitted(snapshot, config.data, parts)
    new_schedules = _new_schedules(loads, held)
    with unlisted.restoring(changes, moves) if unlisted else nullcontext():
        for load in loads:
            load.load_objects(moves)
    for load in loads:
        load.target.data = None if in_data else file.ours["data_at_first"]
        load.apply_settings(held)
    for schedule, changed in new_schedules:
        schedule.apply(changed)
    if not (regrouped or in_this_run or is_over):
        on_the_cpu = any("cpu" in each for each in own["devices"].values())
        kernels.warn_of_others(file.ours["kernels"], on_the_cpu=on_the_cpu)
    if regrouped:
        regrouping.warn(file, config.data)
        snapshot = regrouping.on_other_ranks(snapshot, file, folds, decoded)
    if not in_data and regrouping.has_the_same_updates(file.ours, config.data):
        if regrouped or file.ours["data"]["batch_size"] != description(config)["batch_size"]:
            snapshot = regrouping.in_other_batches(snapshot)
    elif regrouped or in_data:
        snapshot = regrouping.on_other_data(snapshot, config)
    if in_this_run and isinstance(position := snapshot.position, DataPosition):
        snapshot = attrs.evolve(snapshot, position=position._replace(from_a_file=False))

    states = {fold: snapshot.folds[fold.name] for fold in folds if fold.name in snapshot.folds}
    view: dict[object, object] = dict([*snapshot.finals.items(), *states.items()])
    return Result(
        status, file.ours["reason"], snapshot, view, Reader(config.flatten).readings(view)
    )


class _Load:
    """One plan's objects, and the file that they are loaded from."""

    def __init__(
        self,
        target: CheckpointTarget,
        file: File,
        regrouped: bool,
        in_this_run: bool,
        unlisted: Unlisted | None,
    ) -> None:
        self.target, self.file, self._regrouped = target, file, regrouped
        self.held, self.changes = target.spec.objects, target.spec.changes
        if in_this_run:
            self.changes = "ignore" if self.changes == "refuse" else self.changes
        self._own = per_rank.own_part(file, regrouped=regrouped)
        self.moves = devices.Moves(self._own["devices"], self.held)
        _require_same_classes(file, self.held)
        self.in_schedules: list[tuple[LRScheduler, list[schedules.Change]]] = []
        self._in_settings = {
            key: settings.changes(
                _first_groups(each, unlisted),
                file.ours["settings"][key],
                _saved_settings(file, key),
            )
            for key, each in self.held.items()
            if isinstance(each, Optimizer) and key in file.ours["settings"]
        }

    def differences(self) -> list[str]:
        """What the plan refuses to resume with."""
        missing = [f"{k!r} is not in the file" for k in self.held if k not in self.file.contents]
        changed = [f"in {k!r}, {each}" for k, found in self._in_settings.items() for each in found]
        return [*missing, *changed] if self.changes == "refuse" else []

    def other_experiment(self, limits: Limits, *, is_over: bool) -> list[str]:
        """Rank 0's script counts, as a config or a seed may have the rank in it."""
        ours, target = self.file.ours, self.target
        found = experiments.other_config(ours, target.spec.config, limits)
        found = [f"in the config, {each}" for each in found]
        if is_over:  # The old result would pass for that of a new experiment.
            found += experiments.other_marks(ours["experiment"], target.marks)
        return collectives.gather(found)[0] if self.changes == "refuse" else []

    def other_schedules(self, unlisted: Unlisted | None, changes: Encoded | None) -> list[str]:
        """Note how each scheduler differs, and return the differences that are refused."""
        found = []
        for key, each in self.held.items():
            if isinstance(each, LRScheduler) and key in self.file.contents:
                at_first, saved = self.file.ours["schedules"].get(key, {}), self.file.contents[key]
                functions = getattr(each, "lr_lambdas", ())
                is_fixed = not (unlisted and unlisted.has_changed(functions, changes))
                changed = schedules.changes(each, at_first, saved, compare_rates=is_fixed)
                self.in_schedules += [(each, changed)] if changed else []
                found += [f"in the scheduler {key!r}, {change.description}" for change in changed]
                if self.changes == "ignore" and any(c.key == "lr_lambda" for c in changed):
                    raise ValueError(
                        f"The scheduler {key!r} has an lr_lambda that gives other rates than "
                        'before. A function is not saved, so changes="ignore" cannot keep the old '
                        'one. Pass that function again, or changes="apply" for the new one.'
                    )
        return found if self.changes == "refuse" else []

    def load_objects(self, moves: devices.Moves) -> None:
        own, held = self._own, self.held
        file = self.file if self._regrouped else per_rank.with_own_objects(self.file)
        objects.load(file, {key: each for key, each in held.items() if key in file.contents}, moves)
        migrations.restore_owned_state(own, held, moves)
        if self._regrouped:
            return
        per_rank.load_the_rest(self.file, held, moves)
        for key, saved in own["gradients"].items():
            if isinstance(owner := held.get(key), Optimizer):
                gradients.restore(owner, saved)

    def apply_settings(self, everything: Sequence[object]) -> None:
        """Keep the script's new settings, or else remember those of the original run."""
        target, ours = self.target, self.file.ours
        if self.changes == "apply":
            for key, found in self._in_settings.items():
                if isinstance(optimizer := self.held[key], Optimizer):
                    settings.apply(found, optimizer, schedulers_within(everything))
            return
        if ours["experiment"]["seeds"]:
            target.marks = ours["experiment"]
        if self.changes == "ignore" and ours["config"] is not None:
            target.config = ours["config"]
        target.settings |= {k: v for k, v in ours["settings"].items() if k in target.settings}
        for key, each in self.held.items():
            if isinstance(each, LRScheduler):
                target.schedules[key] = ours["schedules"].get(key) or schedules.of(each)


def _new_schedules(
    loads: Sequence[_Load], held: Sequence[object]
) -> list[tuple[schedules.NewSchedule, list[schedules.Change]]]:
    """The schedules to apply, kept as the script has built them."""
    to_apply: dict[Optimizer, list[schedules.Change]] = {}
    for load in loads:
        for scheduler, changed in load.in_schedules if load.changes == "apply" else ():
            to_apply.setdefault(scheduler.optimizer, []).extend(changed)
    listed = [each for each in held if isinstance(each, LRScheduler)]
    chained = {id(inner) for each in listed for inner in schedulers_within([each])[1:]}
    outer = [each for each in listed if id(each) not in chained]
    return [
        (schedules.NewSchedule([each for each in outer if each.optimizer is optimizer]), changed)
        for optimizer, changed in to_apply.items()
    ]


def _first_groups(optimizer: Optimizer, unlisted: Unlisted | None) -> list[dict[str, Any]]:
    """The groups as the script made them, before any run in this process."""
    starts = (
        unlisted.baseline.start_of(g, ITEMS) if unlisted else None for g in optimizer.param_groups
    )
    return [s.held if s else g for s, g in zip(starts, optimizer.param_groups, strict=True)]


def description(config: RunConfig) -> dict[str, object]:
    """What must stay the same about the data."""
    return data_settings.of(config.data, config.epoch_length)


def _require_same_classes(file: File, held: Mapping[str, Stateful]) -> None:
    for key, before in file.ours["classes"].items():
        must_match = isinstance(held.get(key), Optimizer | LRScheduler)
        if must_match and (now := type(held[key]).__name__) != before:
            raise ValueError(
                f"In {file.path}, {key!r} is a {before}, whose state a {now} cannot take. Use that "
                "class again. Or start a run in a new folder from the saved weights: "
                'fl.load_checkpoint(path, {"model": model}).'
            )


def _changes_in_data(ours: Mapping[str, Any], config: RunConfig, regrouped: bool) -> list[str]:
    # Rank 0's data counts, as that was saved, and as all ranks must come to one decision.
    now = collectives.gather(description(config))[0]
    expected_to_differ: Sequence[str] = _BY_RANKS if regrouped else ()
    if regrouping.has_the_same_updates(ours, config.data):
        expected_to_differ = ["batch_size"]
    # A dataset whose length varies by epoch begins a new process as it began the first.
    saved, at_first = ours["data"], ours["data_at_first"]
    return [
        f"the data's {key} was {saved[key]} and is now {now[key]}"
        for key in now
        if key in saved
        and key not in expected_to_differ
        and now[key] not in (saved[key], at_first.get(key, saved[key]))
    ]


def _saved_settings(file: File, key: str) -> settings.Settings:
    return settings.of(file.contents[key]["param_groups"])
