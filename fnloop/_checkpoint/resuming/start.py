"""Choosing what a run starts from: `start=`, or the newest checkpoint that has all its objects."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import torch

from fnloop._checkpoint.contents.unlisted import Unlisted
from fnloop._checkpoint.format import encoding, files, migrations
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.resuming import forks, restore
from fnloop._checkpoint.stores import visibility
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.targets import (
    CheckpointTarget,
    Target,
    best_of,
    have_all_objects,
    latest_of,
)
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._language.clock import Limits
from fnloop._language.plan import AnyPlan

Start: TypeAlias = Result | str | os.PathLike[str] | None
Origin: TypeAlias = tuple[str | None, int]
"""What a run was given as `start=`: a file's run, and the iteration."""
_Files: TypeAlias = dict[CheckpointTarget, File]


@attrs.frozen
class Found:
    """What a run resumes from."""

    result: Result
    saved_limits: Limits | None = None
    """The limits of the run that wrote the file, if the start is a file."""
    epoch_length: int | None = None
    """For a file: the script's, or the saved one if that is kept."""
    seed: int | None = None
    """For a file: the global seed of the saved run, if this process has another."""
    origins: Sequence[Origin] = ()
    name: str | None = None
    """For a file: where it is, as the user would name it."""
    record: Mapping[str, Any] | None = None


def find_start(
    targets: Sequence[Target],
    config: RunConfig,
    parts: Sequence[AnyPlan],
    start: Start,
    unlisted_for: Callable[[str], Unlisted | None],
) -> Found | None:
    """Choose between `start` and the newest checkpoint, and load the objects from a file."""
    file = None if isinstance(start, Result | None) else files.read(visibility.start_file(start))
    begun = start.iteration if isinstance(start, Result) else None
    begun = file.ours.get("iteration", 0) if file else begun
    latest, best = latest_of(targets), best_of(targets)
    identity = start._snapshot.identity if isinstance(start, Result) else None
    identity = files.identity_in(file.ours) if file else identity
    # A result is made anew when the script starts again, and then has another identity.
    origins: list[Origin] = [] if begun is None else [(identity if file else None, begun)]
    changes = next((each.spec.changes for each in latest), "refuse")
    later = newest_files([each for each in latest if each.spec.resume], latest, begun)
    newest = next(iter(later.values()), None)
    is_another = newest and origins and not _began_from(newest, origins[0], start)
    can_go_back = all(isinstance(each.spec.store, Folder) for each in targets)
    if newest and is_another and not (changes == "ignore" or (changes == "apply" and can_go_back)):
        raise FileExistsError(
            f"{newest.path} is ahead of start=, and its run did not begin from there. To go back "
            "to start=, name another folder for the checkpoints, or in a local folder pass "
            'changes="apply". '
            "To resume from the later file, "
            'drop start=, or pass changes="ignore" to fl.checkpoint.'
        )
    if is_another and changes == "apply":
        later, newest = {}, None
        for retention in [each.retention for each in targets if each.retention]:
            retention.move_away_after(begun or 0)
    elif newest:
        file, begun, identity = newest, newest.ours["iteration"], files.identity_in(newest.ours)
        origins = [*(newest.ours["origins"] or origins)]
    for each in latest if newest else ():
        each.set_aside_files_after(begun or 0, identity)
    for target in targets:
        if target not in later:
            target.refuse_another_runs_files(identity, begun)
    if file is None:
        if not isinstance(start, Result):
            return None
        start = attrs.evolve(start, snapshot=migrations.fitted(start._snapshot, config.data, parts))
        return Found(forks.with_best_files(start, best, None), origins=origins)

    if not latest and file.ours and (held := _state_in(file)):
        raise ValueError(
            f"The run would resume from {file.path}, but no plan says which objects take "
            f"{held}, so none would be loaded. Add fl.checkpoint(to, resume=True)."
        )
    if changes == "ignore" and file.ours:
        config = attrs.evolve(config, epoch_length=file.ours["data"]["epoch_length"])
    sources = later or dict.fromkeys(latest, file)
    result = restore.resume(file, sources, config, parts, unlisted_for)
    take_over(targets, sources, file)
    if not later and not isinstance(start, Result | None) and forks.is_a_fork(start, file, latest):
        result = forks.forked(result)
    result = forks.with_best_files(result, best, None if isinstance(start, Result) else start)
    seeds = [each for each in file.ours["experiment"]["seeds"][:1] if each != torch.initial_seed()]
    limits = Limits(**file.ours["limits"])
    name = f"{next(iter(later)).spec.store}/{file.path.name}" if later else str(file.path)
    record = file.ours["record"] if later else None
    seed = next(iter(seeds), None)
    return Found(result, limits, config.epoch_length, seed, origins, name, record)


def _state_in(file: File) -> object:
    changes = file.ours["ranks"][0]["changes"]
    return [*file.contents] or (changes and not encoding.is_empty(changes) and "its variables")


def _began_from(later: File, origin: Origin, start: Start) -> bool:
    if later.ours["origins"] is not None:
        return origin in map(tuple, later.ours["origins"])
    # Earlier formats do not say. A run keeps the identity of the file that it began from.
    is_beside = (
        not isinstance(start, Result | None)
        and Path(start).resolve().parent == later.path.resolve().parent
    )
    return origin[0] in (None, files.identity_in(later.ours)) and not is_beside


def take_over(targets: Sequence[Target], loaded: _Files, file: File) -> None:
    """Give the plans that loaded no file what they need of the saved run."""
    for target in targets:
        if target not in loaded:
            target.share_origins(loaded)
        saved = {entry.iteration for entry in target.entries}
        if target.retention and file.ours["iteration"] not in saved:
            target.pending_score = file.ours["owed"].get(target.prefix)


def newest_files(
    resuming: Sequence[CheckpointTarget], targets: Sequence[CheckpointTarget], begun: int | None
) -> _Files:
    """The files of the newest boundary after `begun` that together have every plan's objects."""
    newest = {t: file for t in resuming if (file := t.later_file(begun))}
    if not newest:
        return {}
    ahead = max(newest, key=lambda target: newest[target].ours["iteration"])
    file = newest[ahead]
    if have_all_objects([ahead], targets):
        return {ahead: file}
    saved = collectives.gather([{entry.iteration for entry in t.entries} for t in targets])[0]
    for iteration in sorted({n for each in saved for n in each}, reverse=True):
        holders = [target for target, own in zip(targets, saved, strict=True) if iteration in own]
        if (begun is None or iteration > begun) and have_all_objects(holders, targets):
            found = _of_one_boundary(holders, iteration, newest, files.identity_in(file.ours))
            if have_all_objects(found, targets):
                return found
    if file.ours["first_of_several"]:  # The run was killed between its very first writes.
        for target in newest:
            target.set_aside_files_after(
                -1 if begun is None else begun, files.identity_in(file.ours)
            )
        return {}
    missing = [t.spec for t in targets if not have_all_objects([ahead], [t])]
    if missing[0].changes == "refuse":
        raise FileNotFoundError(
            f"The run would resume from {file.path}, but {missing[0]!r} has no file of that "
            "iteration. If its files were moved, put them back. For its objects to begin anew, "
            'give that plan changes="apply".'
        )
    return {ahead: file}


def _of_one_boundary(
    targets: Collection[CheckpointTarget],
    iteration: int,
    read: Mapping[CheckpointTarget, File],
    identity: str | None,
) -> _Files:
    """One iteration may have several boundaries, and a later one's file replaces the earlier's."""
    found: _Files = {}
    places = []
    for target in targets:
        is_read = target in read and read[target].ours["iteration"] == iteration
        file = read[target] if is_read else target.file_at(iteration)
        if file and files.identity_in(file.ours) == identity:
            run = file.ours["ranks"][0]["run"]
            places.append((run["clock"]["epoch"], run["phase"]))
            if places[-1] == places[0]:
                found[target] = file
    return found
