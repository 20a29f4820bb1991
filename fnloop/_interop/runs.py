"""What became of runs: their results and summaries, without their scripts and their weights."""

import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, Final

from fnloop._arguments import Mode
from fnloop._checkpoint.contents import configs
from fnloop._checkpoint.format import codec, snapshots
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.record import contents
from fnloop._checkpoint.resuming.experiments import HIGHEST_EXPLICIT_SEED
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.saving.live import while_it_writes
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.protocol import Store
from fnloop._checkpoint.stores.remote import Place
from fnloop._interop import places
from fnloop._interpreter.result import Result
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.clock import Clock, RolledBack, Status
from fnloop._language.moments import Readings
from fnloop._language.ranking import mode_by_name
from fnloop._language.readings import NonNumber, Numbers

_ARGUMENT: Final = re.compile(r"-+([A-Za-z][^=]*)(?:=(.*))?|([A-Za-z+][^=]*)=(.*)", re.DOTALL)


@while_it_writes
def load_result(place: Place) -> Result:
    """The `Result` of a run's folder, file or URL, without its script or its classes.

    It has the status, clock, metrics, history and rollbacks of the newest checkpoint. A run that
    is still running, failed or was killed counts as suspended there, and `reason` says which. To go
    on training, pass the file itself as `start=`.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: No file is intact and fnloop's.

    Example:
        >>> saving = fl.checkpoint("runs/a", resume=True)
        >>> result = fl.Loop(float).run([1, 3], fl.mean("loss", abs), saving)
        >>> fl.load_result("runs/a").records()
        [{'iteration': 2, 'epoch': 1, 'loss': 2.0}]
    """
    file = _own_file(place)
    run, note = (file.ours["ranks"][0][key] for key in ("run", "note"))
    results = run["results"]
    with suppress(ValueError):  # Without their classes, results stay plain data.
        results = codec.decode(results, note[2].get("results") if note else None)
    snapshot = Snapshot(
        clock=Clock(**run["clock"]),
        finals=run["metrics"] | {name: NonNumber(value) for name, value in results.items()},
        history=snapshots.history_from(run["history"]),
        skipped=tuple(run["skipped"]),
        rollbacks=tuple(RolledBack(**each) for each in run["rollbacks"]),
        best_after=run["best_after"],
    )
    readings = Readings(Numbers(run["metrics"]), MappingProxyType(results))
    status, reason = file.ours["status"], file.ours["reason"]
    if not status and (store := places.run_at(place)) and (record := contents.read(store)):
        reason = "{status}: {reason}".format(**ending_of(record, None))
    return Result(Status(status or "suspended"), reason, snapshot, {}, readings)


def _own_file(place: Place) -> File:
    file = places.read(place, weights=False)
    if not file.ours:
        raise ValueError(f"{file.path} was not written by fnloop, so it has no run's results.")
    return file


def summary_of(file: File) -> dict[str, Any]:
    ours, run = file.ours, file.ours["ranks"][0]["run"]
    return {
        "status": ours["status"] or "under way",
        "reason": ours["reason"],
        "progress": dict(run["clock"]),
        "limits": dict(ours["limits"]),
        "metrics": {name: contents.extremes(rows) for name, rows in run["history"].items()},
        "config": ours["config"],
        "record": ours["record"],
    }


def ending_of(record: Mapping[str, Any], newest: Mapping[str, Any] | None) -> dict[str, str]:
    """The status and reason of the latest start. `newest` is the summary of the newest file."""
    start = record["starts"][-1]
    if start["end"]:
        return {key: start["end"][key] for key in ("status", "reason")}
    if contents.is_alive(record):
        return {
            "status": "running",
            "reason": f"since {start['time'][:19]} UTC, on {start['host']}",
        }
    is_its_own = (
        newest and newest["record"] and newest["record"]["starts"][-1]["time"] == start["time"]
    )
    if newest and is_its_own and newest["status"] != "under way":  # Only the record was cut short.
        return {key: newest[key] for key in ("status", "reason")}
    return {"status": "killed", "reason": f"it was last seen at {record['updated'][:19]} UTC"}


def summary_in(record: Mapping[str, Any]) -> dict[str, Any]:
    metrics = {
        name: {end: point | {"value": float(point["value"])} for end, point in points.items()}
        for name, points in record["metrics"].items()
    }
    own = {key: record[key] for key in ("progress", "limits", "config")}
    return own | {"metrics": metrics, "record": record}


def compare_runs(*runs: Place) -> list[dict[str, Any]]:
    """A dict for each run: `run`, `status`, `reason`, `progress`, `metrics` and `settings`.

    Each metric has its `last`, `lowest` and `highest` point, and its `best` if `keep_best` or its
    name tells which that is. `settings` has only those that differ between the runs. A place that
    is no run has the status `"no run"`, and one that cannot be read `"damaged"`.

    Raises:
        FileNotFoundError: A path does not exist.

    Example:
        >>> for lr in (0.1, 0.2):
        ...     saving = fl.checkpoint(f"runs/{lr}", resume=True, config={"lr": lr, "width": 8})
        ...     result = fl.Loop(float).run([1], saving)
        >>> [row["settings"] for row in fl.compare_runs("runs/0.1", "runs/0.2")]
        [{'lr': 0.1}, {'lr': 0.2}]
    """
    rows = [_row(each) for each in runs]
    readable = [row for row in rows if row["progress"]]
    keys = dict.fromkeys(key for row in readable for key in row["settings"])
    shown = [key for key in keys if _differs(key, readable)]
    return [
        row | {"settings": {k: row["settings"][k] for k in shown if k in row["settings"]}}
        for row in rows
    ]


def _differs(key: str, rows: Sequence[Mapping[str, Any]]) -> bool:
    """The folder that each run saves to says nothing beyond the run's name."""
    values = [row["settings"].get(key) for row in rows]
    pairs = zip(values, rows, strict=True)
    is_the_folder = all(
        type(v) is str and os.sep in v and Path(v).name == Path(r["run"]).name for v, r in pairs
    )
    return len({*map(repr, values)}) > 1 and not is_the_folder


@while_it_writes
def _row(place: Place) -> dict[str, Any]:
    store = places.run_at(place)
    name = str(store) if "://" in str(place) and store else str(place)
    row: dict[str, Any] = {"run": name, "progress": {}, "metrics": {}, "settings": {}}
    try:
        entries, record = (places.entries_of(store), contents.read(store)) if store else ([], None)
        if not (entries or record or (store is None and retention.entry_of(Path(name).name))):
            return row | {"status": "no run", "reason": "it holds no checkpoint of fnloop's"}
        is_cut_short = record and not record["starts"][-1]["end"] and not contents.is_alive(record)
        must_read = not record or (
            entries and (is_cut_short or not _looks_whole(store, entries[0]))
        )
        found = summary_of(_own_file(place)) if must_read else {}
        if record:
            found = summary_in(record) | ending_of(record, found or None)
    except (ValueError, KeyError, TypeError, RuntimeError, PermissionError) as error:
        return row | {"status": "damaged", "reason": str(error)}
    prefixes = {entry.prefix for entry in entries}
    metrics = {
        name: _with_the_best(name, each, prefixes) for name, each in found["metrics"].items()
    }
    own = {key: found[key] for key in ("status", "reason", "progress")}
    return row | own | {"metrics": metrics, "settings": _settings(found)}


def _looks_whole(store: Store | None, entry: retention.Entry) -> bool:
    """A file that was cut short has no index. One in a bucket is not downloaded to find out."""
    return not isinstance(store, Folder) or zipfile.is_zipfile(store.fetch(entry.name))


def _with_the_best(
    name: str, points: Mapping[str, object], prefixes: set[str]
) -> dict[str, object]:
    modes: tuple[Mode, ...] = ("min", "max")
    mode = next((m for m in modes if retention.prefix_for(name, m) in prefixes), mode_by_name(name))
    return {**points, "best": mode and points["lowest" if mode == "min" else "highest"]}


def _settings(summary: Mapping[str, Any]) -> dict[str, object]:
    """The config, or without one the command line; an explicit seed; and the commit."""
    record, config = summary["record"] or {}, summary["config"]
    found = dict(configs.flattened(config) if config else _options(record.get("command", ())[1:]))
    is_named = any("seed" in key for key in found)
    if not is_named and record.get("seed", HIGHEST_EXPLICIT_SEED) < HIGHEST_EXPLICIT_SEED:
        found["seed"] = record["seed"]
    if git := record.get("git"):
        found.setdefault("commit", git["commit"][:8] + "+" * git["changed"])
    return found


def _options(words: Sequence[str]) -> Iterable[tuple[str, object]]:
    found: dict[str, object] = {}
    key = "arguments"
    for word in words:
        if option := _ARGUMENT.fullmatch(word):
            value = option[2] or option[4]
            found[option[1] or option[3]] = value or True
            key = "arguments" if value else option[1] or option[3]
        else:
            found[key] = word if found.get(key, True) is True else f"{found[key]} {word}"
    return found.items()
