"""A run that starts from another run's old checkpoint, and saves to a folder of its own."""

import os
from collections.abc import Sequence
from typing import Final

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint import retention
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.stores.remote import store_at
from fnloop._checkpoint.targets import CheckpointTarget
from fnloop._distributed import collectives
from fnloop._interpreter.result import Result
from fnloop._language.clock import Clock

_SINKS: Final = "fnloop.sinks"
"""The scope whose state has the trackers' run ids, and the points to drop on resuming."""


def is_a_fork(
    start: str | os.PathLike[str], file: File, latest: Sequence[CheckpointTarget]
) -> bool:
    """Whether the parent may have gone beyond the file. From its very end, a run only continues."""
    if collectives.gather(not latest or any(target.entries for target in latest))[0]:
        return False
    folder = os.fspath(start).rpartition("/")[0] if "://" in str(start) else file.path.parent
    later = (e for e in retention.entries(store_at(folder)) if e.iteration > file.ours["iteration"])
    return collectives.gather(file.ours["status"] is None or any(later))[0]


def forked(result: Result) -> Result:
    """The start of a run that logs as a new one, and leaves its parent's curves alone."""
    scopes = {name: state for name, state in result._snapshot.scopes.items() if name != _SINKS}
    return attrs.evolve(result, snapshot=attrs.evolve(result._snapshot, scopes=scopes))


def warn_of_a_best_file_elsewhere(result: Result, target: CheckpointTarget, start: Clock) -> None:
    """At a run's end: its history may go back further than its own files do."""
    ranking = target.spec.ranking
    if not (ranking and target.retention and ranking.metric in result._snapshot.history):
        return
    best = result.best(ranking.metric, mode=ranking.mode)
    own = retention.entry_of(retention.name_for(target.prefix, best.iteration, best.value))
    if (
        own
        and not target.retention.has_met_damage
        and best.iteration <= start.iteration
        and not any(entry.badness <= own.badness for entry in target.entries)
    ):
        arguments.warn(
            f"The best {ranking.metric} is {best.value:.6g}, at iteration {best.iteration}, before "
            f"this run began to save to {target.spec.store}. The best file there is a worse one; "
            "look in the folder of the run that it started from."
        )
