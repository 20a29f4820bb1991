"""A run that starts from another run's old checkpoint, and saves to a folder of its own."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

import attrs

from fnloop._checkpoint.format import files
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.remote import store_at
from fnloop._checkpoint.targets import BestTarget, CheckpointTarget
from fnloop._distributed import collectives
from fnloop._interpreter.result import Point, Result

_SINKS: Final = "fnloop.sinks"
"""The scope whose state has the trackers' run ids, and the points to drop on resuming."""


def is_a_fork(
    start: str | os.PathLike[str], file: File, latest: Sequence[CheckpointTarget]
) -> bool:
    """Whether the parent may have gone beyond the file. From its very end, a run only continues."""
    if collectives.gather(not latest or any(target.entries for target in latest))[0]:
        return False
    entries = retention.entries(store_at(_folder_of(start)))
    later = (each for each in entries if each.iteration > file.ours["iteration"])
    return collectives.gather(file.ours["status"] is None or any(later))[0]


def forked(result: Result) -> Result:
    """The start of a run that logs as a new one, and leaves its parent's curves alone."""
    scopes = {name: state for name, state in result._snapshot.scopes.items() if name != _SINKS}
    return attrs.evolve(result, snapshot=attrs.evolve(result._snapshot, scopes=scopes))


def with_best_files(
    result: Result, targets: Sequence[BestTarget], start: str | os.PathLike[str] | None
) -> Result:
    """Make `result.best` agree with the best files, where the history is older than those.

    The files are copied from the folder of `start`. If the best is no longer there, the earlier
    values stop counting.
    """
    best_after = dict(result._snapshot.best_after)
    for target in targets:
        metric, mode = target.spec.metric, target.spec.mode
        if target.retention and metric in result._snapshot.history:
            best = result.best(metric, mode=mode)
            if not _gets_a_file(target, best, result, start):
                best_after[metric] = result.iteration
    best_after = collectives.gather(best_after)[0] if targets else best_after
    return attrs.evolve(result, snapshot=attrs.evolve(result._snapshot, best_after=best_after))


def _gets_a_file(
    target: BestTarget, best: Point, result: Result, start: str | os.PathLike[str] | None
) -> bool:
    wanted = retention.entry_of(retention.name_for(target.prefix, best.iteration, best.value))
    if wanted is None or target.pending_score is not None or target.entries:
        return True
    if start is not None:
        parent = store_at(_folder_of(start))
        found = [e for e in retention.entries(parent) if e.prefix == target.prefix]
        found = [e for e in found if e.iteration <= result.iteration][: target.spec.keep]
        for entry in found if wanted in found else ():
            with suppress(files.DamagedError, FileNotFoundError):  # The parent may still run.
                _copy(files.read(parent.fetch(entry.name)), entry, target, result)
    if wanted not in target.entries and best.iteration == result.iteration:
        target.pending_score = best.value  # The objects have just been loaded from that point.
    return wanted in target.entries or target.pending_score is not None


def _copy(file: File, entry: retention.Entry, target: BestTarget, result: Result) -> None:
    store, own = target.spec.store, target.retention
    if not own or files.identity_in(file.ours) != result._snapshot.identity:
        return
    if (manifest := file.ours["shards"]) and isinstance(store, Folder):
        name = Path(manifest["folder"]).name
        shutil.copytree(file.path.with_name(name), store.path / name, dirs_exist_ok=True)
    score = entry.badness if target.spec.mode == "min" else -entry.badness
    epoch = file.ours["ranks"][0]["run"]["clock"]["epoch"]
    metadata = target.metadata(entry.iteration, epoch, score)
    with file.path.open("rb") as source:
        store.save(entry.name, lambda copy: shutil.copyfileobj(source, copy), metadata)
    own.add(entry.name)


def _folder_of(start: str | os.PathLike[str]) -> str | Path:
    is_a_url = "://" in str(start)
    return os.fspath(start).rpartition("/")[0] if is_a_url else Path(start).expanduser().parent
