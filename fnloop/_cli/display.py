"""A description of checkpoints, as text or for JSON."""

import datetime
import math
from collections.abc import Mapping
from typing import Any

from fnloop._tables import Table
from fnloop._terminal import printable


def text(found: Mapping[str, Any]) -> str:
    from fnloop._checkpoint.contents.configs import flattened

    clock = found["progress"]
    progress = [f"iteration {clock['iteration']:,}", f"epoch {clock['epoch']}"]
    progress += [f"{clock['samples']:,} samples"] if clock["samples"] else []
    progress += [f"after {datetime.timedelta(seconds=round(clock['seconds']))}"]
    limits = [f"{name}={limit}" for name, limit in found["limits"].items() if limit]
    facts = {
        "File": found["file"],
        "Status": f"{found['status']} ({found['reason']})".removesuffix(
            " (it was saved under way)"
        ),
        "Progress": ", ".join(progress),
        "Limits": ", ".join(limits) or "none",
        "Ranks": str(found["ranks"]),
        "Versions": ", ".join(f"{name} {number}" for name, number in found["versions"].items()),
    }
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
        Table(["file", "size", "intact"], files),
    ]
    head = "\n".join(f"{name:9} {printable(value)}" for name, value in facts.items())
    return "\n\n".join([head, *(table.as_text() for table in tables if table.rows)])


def for_json(value: object) -> object:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(for_json, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _size(entry: Mapping[str, Any]) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(entry["bytes"], "B")
