"""Choosing what a run starts from: `start=`, or the newest checkpoint that has all its objects."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents.unlisted import Unlisted
from fnloop._checkpoint.format import files, migrations
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.resuming import forks, restore
from fnloop._checkpoint.stores import visibility
from fnloop._checkpoint.targets import CheckpointTarget, have_all_objects, latest_of
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._language.clock import Limits
from fnloop._language.plan import AnyPlan

Start: TypeAlias = Result | str | os.PathLike[str] | None
_Files: TypeAlias = dict[CheckpointTarget, File]


@attrs.frozen
class Found:
    """What a run resumes from."""

    result: Result
    saved_limits: Limits | None = None
    """The limits of the run that wrote the file, if the start is a file."""


def find_start(
    targets: Sequence[CheckpointTarget],
    config: RunConfig,
    parts: Sequence[AnyPlan],
    start: Start,
    unlisted_for: Callable[[str], Unlisted | None],
) -> Found | None:
    """Choose between `start` and the newest checkpoint, and load the objects from a file."""
    file = None if isinstance(start, Result | None) else files.read(visibility.start_file(start))
    begun = start.iteration if isinstance(start, Result) else None
    begun = file.ours.get("iteration", 0) if file else begun
    latest = latest_of(targets)
    if later := newest_files([each for each in latest if each.spec.resume], latest, begun):
        file = next(iter(later.values()))
        begun = file.ours["iteration"]
        if start is not None:
            arguments.warn(
                f"The run resumes from {file.path}, which is ahead of start=. To go back to "
                "start=, name another folder for the checkpoints."
            )
    identity = start._snapshot.identity if isinstance(start, Result) else None
    identity = files.identity_in(file.ours) if file else identity
    for target in latest if later else ():
        target.set_aside_files_after(begun or 0, identity)
    for target in targets:
        if target not in later:
            target.refuse_another_runs_files(identity, begun)
    if file is None:
        if not isinstance(start, Result):
            return None
        start = attrs.evolve(start, snapshot=migrations.fitted(start._snapshot, config.data, parts))
        return Found(forks.with_best_files(start, targets, None))

    if not targets and file.contents and file.ours:
        arguments.warn(
            f"The run resumes from {file.path}, but no plan says which objects take "
            f"{[*file.contents]}, so none is loaded. Add fl.checkpoint(to, state, resume=True)."
        )
    sources = later or dict.fromkeys(latest or targets, file)
    result = restore.resume(file, sources, config, parts, unlisted_for)
    take_over(targets, sources, file)
    if not later and not isinstance(start, Result | None) and forks.is_a_fork(start, file, latest):
        result = forks.forked(result)
    result = forks.with_best_files(result, targets, None if isinstance(start, Result) else start)
    return Found(result, Limits(**file.ours["limits"]))


def take_over(targets: Sequence[CheckpointTarget], loaded: _Files, file: File) -> None:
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
    arguments.warn(
        f"This run does not resume bit for bit: it resumes from {file.path}, but {missing[0]!r} "
        "has no file of that iteration, so its objects begin anew. If its files were moved, stop "
        "the run and put them back."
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
