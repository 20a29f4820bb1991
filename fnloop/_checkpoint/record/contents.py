"""The file `run.json`: reading it, and what it says of the run."""

import json
import math
import socket
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final

import numpy as np
import psutil
from torch import Tensor

from fnloop._checkpoint.stores.protocol import Store

NAME: Final = "run.json"
MARK: Final = "fnloop"
"""The key that tells the record from a script's own file of that name. It holds the format."""
SECONDS_BETWEEN_WRITES: Final = 60.0
_WRITES_MISSED: Final = 4


def read(store: Store) -> dict[str, Any] | None:
    """The record, or `None` if the store has no such file of fnloop's."""
    with suppress(FileNotFoundError, ValueError):
        found = json.loads(store.fetch(NAME).read_bytes()) if NAME in store.names() else None
        if isinstance(found, dict) and MARK in found and found.get("starts"):
            return found
    return None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def is_alive(record: Mapping[str, Any]) -> bool:
    """For a start without an end. On another host, only the file's age can tell."""
    start = record["starts"][-1]
    if start["host"] != socket.gethostname():
        age = datetime.now(UTC) - datetime.fromisoformat(record["updated"])
        return age.total_seconds() < _WRITES_MISSED * SECONDS_BETWEEN_WRITES
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(start["pid"])
        is_as_old = process.create_time() < datetime.fromisoformat(start["time"]).timestamp() + 2
        return bool(is_as_old and process.status() != psutil.STATUS_ZOMBIE)
    return False


def extremes(rows: Tensor) -> dict[str, dict[str, float]]:
    """The last, lowest and highest of a metric's rows of value, iteration and epoch."""
    table = rows.numpy()
    values = table[:, 0]
    ends = (0, 0) if np.isnan(values).all() else (np.nanargmin(values), np.nanargmax(values))
    points = (table[index].tolist() for index in (-1, *ends))
    return {
        name: {"value": value, "iteration": int(iteration), "epoch": int(epoch)}
        for name, (value, iteration, epoch) in zip(
            ("last", "lowest", "highest"), points, strict=True
        )
    }


def for_json(value: object) -> object:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(for_json, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
