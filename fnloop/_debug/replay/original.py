"""What the real run has left: where its step is, and the checkpoint to reach it from."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fnloop._checkpoint.format import files, snapshots
from fnloop._checkpoint.record import contents
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.saving.live import while_it_writes
from fnloop._checkpoint.stores.protocol import Store, VanishedError
from fnloop._debug.rehearsal.records import Replay
from fnloop._interpreter.state import HistoryEntry
from fnloop._language.clock import RolledBack


class Original(NamedTuple):
    iteration: int
    batch: int
    """The number of the batch that the replay takes in that iteration."""
    rollbacks: tuple[RolledBack, ...] = ()
    """Those for the batches before it."""
    skipped_for: str | None = None
    """The reason for which the real run skipped that batch, if it did."""
    reached: int = 0
    history: Mapping[str, Sequence[HistoryEntry]] = {}
    seeds: Sequence[int] = ()
    config: Mapping[str, object] | None = None


@while_it_writes
def original_in(store: Store | None, target: Replay) -> Original:
    entries = _latest(store) if store else []
    record = (store and contents.read(store)) or {}
    seeds = record.get("seeds", ())
    if not (store and entries):
        return Original(target.number, target.number, seeds=seeds, config=record.get("config"))
    ours = retention.first_intact(store, entries, weights=False)[1].ours
    run = ours["ranks"][0]["run"]
    rollbacks = [RolledBack(**each) for each in run["rollbacks"]]
    reasons = {number: each.reason for each in rollbacks for number in each.skipped}
    skipped = {*run["skipped"], *reasons}
    if target.is_a_batch:
        batch, iteration = target.number, target.number - sum(n < target.number for n in skipped)
    else:
        iteration, before = target.number, target.number - 1
        for number in sorted(skipped):
            before += number <= before
        batch = next(n for n in count(before + 1) if n in reasons or n not in skipped)
    earlier = (e._replace(skipped=tuple(n for n in e.skipped if n < batch)) for e in rollbacks)
    return Original(
        iteration,
        batch,
        tuple(each for each in earlier if each.skipped),
        reasons.get(batch),
        ours["iteration"],
        snapshots.history_from(run["history"]),
        seeds or (ours["record"] or {}).get("seeds") or ours["experiment"]["seeds"][:1],
        ours["config"],
    )


@while_it_writes
def copy_the_nearest(store: Store, folder: Path, original: Original) -> None:
    """Put the newest intact file from before the batch into the folder that stands in."""
    folder.mkdir(parents=True, exist_ok=True)
    for entry in [each for each in _latest(store) if each.iteration < original.iteration]:
        try:
            file = files.read(store.fetch(entry.name))
        except files.DamagedError:
            continue
        if _batches_in(file.ours) < original.batch:
            manifest = file.ours["shards"] or {"checksums": ()}
            shards = [Path(manifest["folder"], name) for name in manifest["checksums"]]
            for name in (*shards, Path(entry.name)):
                _copy(file.path.parent / name, folder / name)
            return


def _latest(store: Store) -> list[retention.Entry]:
    return [each for each in retention.entries(store) if each.prefix == retention.LATEST]


def _batches_in(ours: Mapping[str, Any]) -> int:
    return int(ours["iteration"]) + len(ours["ranks"][0]["run"]["skipped"])


def _copy(source: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    try:
        shutil.copyfile(source, copy)
    except FileNotFoundError as error:
        raise VanishedError(*error.args) from error
