"""What is in a checkpoint, and how two differ, without the user's classes or a copy in memory."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Final, TypedDict, cast

import torch
from torch import Tensor

from fnloop._checkpoint.contents import configs
from fnloop._checkpoint.format import files, shards
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.record import contents
from fnloop._checkpoint.saving.live import while_it_writes
from fnloop._checkpoint.stores.protocol import VanishedError
from fnloop._checkpoint.stores.remote import Place
from fnloop._interop import places, runs
from fnloop._interop.pickles import Unread
from fnloop._torch.digests import digests_of_tensors


class Inspection(TypedDict):
    file: str | None
    status: str
    reason: str
    progress: dict[str, float | None]
    limits: dict[str, int | None]
    ranks: int
    objects: dict[str, dict[str, str | int | None]]
    metrics: dict[str, dict[str, dict[str, float]]]
    config: dict[str, object] | None
    versions: dict[str, str | int]
    record: dict[str, Any] | None
    files: list[dict[str, str | int | None]]


_NOTHING: Final[dict[str, Any]] = {
    **dict.fromkeys(("file", "config", "record")),
    **{key: {} for key in ("progress", "limits", "objects", "metrics", "versions")},
    "status": "unknown",
    "reason": "it was not written by fnloop",
    "ranks": 0,
}


@while_it_writes
def inspect_checkpoints(path: Place) -> Inspection:
    """Describe a run's folder or URL, one of its files, or another library's, as plain data.

    Returns:
        `"files"` has each file's `name`, `bytes` and `problem`, which is `None` if it is intact.
        The other keys describe the newest intact one: `file`, `status`, `reason`, `progress`,
        `limits`, `ranks`, `objects`, `metrics`, `config` and `versions`. A folder's `status` is
        that of the run's `record`: running, finished, exhausted, stopped, suspended, failed or
        killed.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: No file is intact.

    Example:
        >>> result = fl.Loop(abs).run([1, 2], fl.checkpoint("runs/a", {}, resume=True))
        >>> fl.inspect_checkpoints("runs/a")["progress"]["iteration"]
        2
    """
    if (store := places.run_at(path)) is None:
        file = places.read(path)
        inside = file.path.rglob("*") if file.path.is_dir() else [file.path]
        size = sum(each.stat().st_size for each in inside)
        own = {
            "file": file.path.name,
            "files": [{"name": file.path.name, "bytes": size, "problem": None}],
        }
        return cast("Inspection", _NOTHING | _description(file) | own)
    listing: list[dict[str, object]] = []
    described, entries, record = None, places.entries_of(store), contents.read(store)
    for name in (entry.name for entry in entries):
        try:
            local = store.fetch(name)
            entry: dict[str, object] = {
                "name": name,
                "bytes": local.stat().st_size,
                "problem": None,
            }
            if not (file := files.read(local)).ours:
                raise ValueError(f"{local} was not written by fnloop. Move it out of the folder.")
            described = described or {"file": name, **_description(file)}
        except FileNotFoundError as error:
            if described is None:  # The run has deleted it, and so has written a newer one.
                raise VanishedError(*error.args) from error
            continue
        except ValueError as error:
            entry["problem"] = str(error).replace(str(local), name)
        listing.append(entry)
    if described is None and (listing or record is None):
        raise ValueError(listing[0]["problem"]) if listing else places.no_checkpoint(store)
    found = _NOTHING | (described or {}) | {"files": listing}
    if record:
        found |= ({} if described else runs.summary_in(record)) | runs.ending_of(record, described)
    return cast("Inspection", found | {"record": record or found["record"]})


@while_it_writes
def diff_checkpoints(a: Place, b: Place) -> dict[str, str]:
    """How two checkpoints differ, by part, such as `"model/fc.weight"`. It is empty if they agree.

    A folder stands for its newest checkpoint. The progress, objects, history and config are
    compared. Times and the states of generators are not, as unused ones may be unseeded.

    Returns:
        For each part that differs, a few words on how.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: A file is damaged.

    Example:
        >>> for name, data in {"a": [1], "b": [1, 2]}.items():
        ...     result = fl.Loop(abs).run(data, fl.checkpoint(name, {}, resume=True))
        >>> fl.diff_checkpoints("a", "b")
        {'iteration': '1 against 2'}
    """
    both = [places.read(each) for each in (a, b)]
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


def _description(file: File) -> dict[str, Any]:
    held = file.contents
    if not file.ours and all(map(is_a_weight, held.values())):
        held = {"weights": held}
    classes = file.ours.get("classes") or {
        k: _class_of(v) if isinstance(v, Unread) else type(v).__name__ for k, v in held.items()
    }
    found = {
        "objects": {
            str(key): {"class": classes.get(key), **_sizes(state)} for key, state in held.items()
        }
    }
    if not (ours := file.ours):
        return found
    versions = {"format": ours["format"], **ours["versions"]}
    return found | runs.summary_of(file) | {"ranks": len(ours["ranks"]), "versions": versions}


def _class_of(value: Unread) -> str:
    return "numpy.ndarray" if value.name.endswith("multiarray._reconstruct") else value.name


def is_a_weight(value: object) -> bool:
    return isinstance(value, Tensor) or _is_shard(value)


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


def _parts(file: File) -> Iterator[tuple[str, object]]:
    if not file.ours:
        yield from (
            each for key, state in file.contents.items() for each in _leaves(str(key), state)
        )
        for path in file.path.glob("*config.json"):
            settings = json.loads(path.read_bytes()) | {"transformers_version": None}
            yield from configs.flattened(settings, f"{path.name}/")
        return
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
    if isinstance(state, Unread):
        yield name, state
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
        how = " against ".join(shown) if shown != ["..."] * 2 else "the values differ"
        return None if repr(one) == repr(other) else how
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
