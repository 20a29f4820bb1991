"""What is in a checkpoint, and how two differ, without the user's classes or a copy in memory."""

import math
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from fnloop._checkpoint.contents import configs
from fnloop._checkpoint.format import files, shards
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.stores.remote import Place, local_file, store_to_read
from fnloop._torch.digests import digests_of_tensors


class Inspection(TypedDict):
    file: str
    status: str
    reason: str
    progress: dict[str, float | None]
    limits: dict[str, int | None]
    ranks: int
    objects: dict[str, dict[str, str | int | None]]
    metrics: dict[str, dict[str, dict[str, float]]]
    config: dict[str, object] | None
    versions: dict[str, str | int]
    files: list[dict[str, str | int | None]]


def inspect_checkpoints(path: Place) -> Inspection:
    """Describe a checkpoint file, or all those in a folder or at a URL, as plain data.

    Returns:
        `"files"` has each file's `name`, `bytes` and `problem`, which is `None` if it is intact.
        The other keys describe the newest intact one: `file`, `status`, `reason`, `progress`,
        `limits`, `ranks`, `objects`, `metrics`, `config` and `versions`.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: No file is intact and fnloop's.

    Example:
        >>> result = fl.Loop(abs).run([1, 2], fl.checkpoint("runs/a", {}, resume=True))
        >>> fl.inspect_checkpoints("runs/a")["progress"]["iteration"]
        2
    """
    listing, described = [], None
    for name, local in _files_at(path):
        entry: dict[str, object] = {"name": name, "bytes": local.stat().st_size, "problem": None}
        listing.append(entry)
        try:
            file = _read(local)
            described = described or {"file": name, **_description(file)}
        except ValueError as error:
            entry["problem"] = str(error).replace(str(local), name)
    if described is None:
        raise ValueError(listing[0]["problem"])
    return cast("Inspection", {**described, "files": listing})


def diff_checkpoints(a: Place, b: Place) -> dict[str, str]:
    """How two checkpoints differ, by part, such as `"model/fc.weight"`. It is empty if they agree.

    A folder stands for its newest checkpoint. The progress, objects, history and config are
    compared. Times and the states of generators are not, as unused ones may be unseeded.

    Returns:
        For each part that differs, a few words on how.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: A file is damaged, or is not fnloop's.

    Example:
        >>> for name, data in {"a": [1], "b": [1, 2]}.items():
        ...     result = fl.Loop(abs).run(data, fl.checkpoint(name, {}, resume=True))
        >>> fl.diff_checkpoints("a", "b")
        {'iteration': '1 against 2'}
    """
    both = [newest_file(each) for each in (a, b)]
    one, other = (dict(_parts(file)) for file in both)
    found = {}
    for name in one | other:
        if name not in one or name not in other:
            found[name] = f"only in the {'first' if name in one else 'second'}"
        elif how := _difference(whole(one[name], both[0]), whole(other[name], both[1])):
            points = [
                len(cast("Tensor", each[name])) for each in (one, other) if name[:8] == "history/"
            ]
            found[name] = "{} points against {}".format(*points) if len({*points}) > 1 else how
    return found


def newest_file(path: Place) -> File:
    """The file itself, or a folder's newest whose weights are finite."""
    found = (_read(local) for _, local in _files_at(path))
    newest = next(found)
    return next((each for each in chain([newest], found) if not each.ours["not_finite"]), newest)


def _files_at(path: Place) -> Iterator[tuple[str, Path]]:
    """The names and local paths: the latest checkpoints from the newest on, then the best."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    is_url = "://" in text
    if text.endswith(".pt") if is_url else Path(text).expanduser().is_file():
        yield text.rpartition("/")[2], local_file(text)
        return
    if text and not is_url and not Path(text).expanduser().exists():
        raise FileNotFoundError(f"{text} does not exist. Name a checkpoint file, or its folder.")
    store = store_to_read(path)
    entries = sorted(
        retention.entries(store), key=lambda e: (e.prefix != retention.LATEST, e.prefix)
    )
    if not entries:
        raise FileNotFoundError(f"{store} holds no checkpoint. Name the folder of fl.checkpoint.")
    yield from ((entry.name, store.fetch(entry.name)) for entry in entries)


def _read(path: Path) -> File:
    file = files.read(path)
    if not file.ours:
        raise ValueError(
            f"{path} was not written by fnloop. Its keys begin with {[*file.contents][:5]}, and "
            "fl.load_checkpoint can load weights from it."
        )
    return file


def _description(file: File) -> dict[str, object]:
    ours, run = file.ours, file.ours["ranks"][0]["run"]
    return {
        "status": ours["status"] or "under way",
        "reason": ours["reason"],
        "progress": dict(run["clock"]),
        "limits": dict(ours["limits"]),
        "ranks": len(ours["ranks"]),
        "objects": {
            key: {"class": ours["classes"].get(key), **_sizes(state)}
            for key, state in file.contents.items()
        },
        "metrics": {name: _extremes(rows.tolist()) for name, rows in run["history"].items()},
        "config": ours["config"],
        "versions": {"format": ours["format"], **ours["versions"]},
    }


def _sizes(state: object) -> dict[str, int]:
    shapes = [
        (math.prod(each.shape), each.dtype)
        if isinstance(each, Tensor)
        else (math.prod(each["shape"]), each["dtype"])
        for _, each in _leaves("", state)
        if isinstance(each, Tensor) or _is_shard(each)
    ]
    return {
        "tensors": len(shapes),
        "values": sum(count for count, _ in shapes),
        "bytes": sum(count * dtype.itemsize for count, dtype in shapes),
    }


def _extremes(rows: list[list[float]]) -> dict[str, object]:
    """The file does not say which way is better, so both are given."""
    points = [{"value": v, "iteration": int(n), "epoch": int(epoch)} for v, n, epoch in rows]
    numbers = [point for point in points if not math.isnan(point["value"])] or points
    return {
        "last": points[-1],
        "lowest": min(numbers, key=lambda point: point["value"]),
        "highest": max(numbers, key=lambda point: point["value"]),
    }


def _parts(file: File) -> Iterator[tuple[str, object]]:
    ranks = file.ours["ranks"]
    run = ranks[0]["run"]
    yield from ((key, run["clock"][key]) for key in ("iteration", "epoch"))
    yield from configs.flattened(file.ours["config"] or {}, "config/")
    for key, state in file.contents.items():
        yield from _leaves(key, state)
    for rank, own in enumerate(ranks):
        states = {key: state for key, (state, _) in own["objects"].items()}
        yield from _leaves(f"rank {rank}", own["buffers"] | states)
    yield from ((f"history/{name}", rows) for name, rows in run["history"].items())


def _leaves(name: str, state: object) -> Iterator[tuple[str, Any]]:
    if isinstance(state, list | tuple) and any(
        isinstance(each, Tensor | Mapping | list | tuple) for each in state
    ):
        state = dict(enumerate(state))
    if isinstance(state, Mapping) and not _is_shard(state):
        for key, value in state.items():
            yield from _leaves(f"{name}/{key}", value)
    else:
        yield name, state


def _is_shard(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"shard", "path", "shape", "dtype"}


def whole(value: Any, file: File) -> object:
    if not _is_shard(value):
        return value
    tensor = torch.empty(value["shape"], dtype=value["dtype"], device="cpu")
    shards.load(file.path, file.ours["shards"], {value["shard"]: tensor})
    return tensor


def _difference(one: object, other: object) -> str | None:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        shown = [text if len(text := repr(each)) <= 40 else "..." for each in (one, other)]
        return None if repr(one) == repr(other) else " against ".join(shown)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return " against ".join(f"{tuple(each.shape)} of {each.dtype}" for each in (one, other))
    if one.layout != torch.strided or one.is_quantized or one.is_complex():
        return None if len({*digests_of_tensors([one, other])}) == 1 else "the values differ"
    bits = [each.reshape(-1).contiguous().view(torch.uint8) for each in (one, other)]
    if torch.equal(*bits):
        return None
    changed = (bits[0] != bits[1]).view(one.numel(), -1).any(1)
    gaps = one.reshape(-1)[changed].double() - other.reshape(-1)[changed].double()
    return f"{len(gaps):,} of {one.numel():,} values differ, by up to {gaps.abs().max():.3g}"
