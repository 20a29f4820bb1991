"""A description of checkpoints, as text."""

import datetime
import shlex
from collections.abc import Mapping
from typing import Any

from fnloop._tables import Table
from fnloop._terminal import printable


def text(found: Mapping[str, Any]) -> str:
    from fnloop._checkpoint.contents.configs import flattened

    limits = [f"{name}={limit}" for name, limit in found["limits"].items() if limit]
    record = found["record"] or {}
    git = record.get("git")
    facts = {
        "File": found["file"],
        "Status": f"{found['status']} ({found['reason']})".removesuffix(
            " (it was saved under way)"
        ),
        "Progress": found["progress"] and _progress(found["progress"]),
        "Limits": found["limits"] and (", ".join(limits) or "none"),
        "Ranks": found["ranks"] and str(found["ranks"]),
        "Command": shlex.join(record.get("command", ())),
        "Commit": git and git["commit"] + ", with changes" * git["changed"],
        "Versions": ", ".join(f"{name} {number}" for name, number in found["versions"].items()),
    }
    starts = [
        [each["time"][:19], str(each["iteration"]), *_ending(each["end"])]
        for each in record.get("starts", ())
    ]
    objects = [
        [key, each["class"] or "", f"{each['tensors']:,}", f"{each['values']:,}", _size(each)]
        for key, each in found["objects"].items()
    ]
    metrics = [
        [name, *(f"{point['value']:.6g} at {point['iteration']}" for point in points.values())]
        for name, points in found["metrics"].items()
    ]
    files = [[f["name"], _size(f), "no" if f["problem"] else "yes"] for f in found["files"]]
    tables = [
        Table(["object", "class", "tensors", "values", "size"], objects),
        Table(["metric", "last", "lowest", "highest"], metrics),
        Table(["config", "value"], [[k, repr(v)] for k, v in flattened(found["config"] or {})]),
        Table(["start (UTC)", "from", "to", "ended as"], starts),
        Table(["file", "size", "intact"], files),
    ]
    head = "\n".join(f"{name:9} {printable(value)}" for name, value in facts.items() if value)
    return "\n\n".join([head, *(table.as_text() for table in tables if table.rows)])


def _progress(clock: Mapping[str, Any]) -> str:
    parts = [f"iteration {clock['iteration']:,}", f"epoch {clock['epoch']}"]
    parts += [f"{clock['samples']:,} samples"] if clock["samples"] else []
    return ", ".join([*parts, f"after {datetime.timedelta(seconds=round(clock['seconds']))}"])


def _ending(end: Mapping[str, Any] | None) -> list[str]:
    return [str(end["iteration"]), end["status"]] if end else ["", ""]


def _size(entry: Mapping[str, Any]) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(entry["bytes"], "B")
