"""Finding a checkpoint, and loading objects from one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import attrs

from fnloop._checkpoint import objects, retention
from fnloop._checkpoint.format import files
from fnloop._checkpoint.stores.remote import Place, local_file, store_to_read
from fnloop._torch.stateful import Stateful, is_stateful


def latest_checkpoint(to: Place) -> Path:
    """The newest intact file of a `checkpoint` plan. From a remote store, it is a local copy."""
    store = store_to_read(to)
    found = [entry for entry in retention.entries(store) if entry.prefix == retention.LATEST]
    if not found:
        raise FileNotFoundError(f"{store} holds no checkpoint. Name the folder of fl.checkpoint.")
    return retention.first_intact(store, found)[1].path


def best_checkpoint(to: Place, metric: str | None = None) -> Path:
    """The best intact file of a `keep_best` plan. Name the metric if several share the store."""
    store = store_to_read(to)
    found = [entry for entry in retention.entries(store) if entry.prefix != retention.LATEST]
    if metric is not None:
        wanted = (retention.prefix_for(metric, "min"), retention.prefix_for(metric, "max"))
        found = [entry for entry in found if entry.prefix in wanted]
    kinds = sorted({entry.prefix for entry in found})
    if not kinds:
        of = f" of {metric!r}" if metric else ""
        raise FileNotFoundError(f"{store} holds no best file{of}. Name the folder of fl.keep_best.")
    if len(kinds) > 1:
        raise ValueError(
            f"{store} holds the best files of several metrics: {', '.join(kinds)}. "
            'Name one, as in fl.best_checkpoint(to, "val/loss").'
        )
    return retention.first_intact(store, found)[1].path


def load_checkpoint(
    path: str | os.PathLike[str], state: Mapping[str, object] | Stateful, *, strict: bool = True
) -> None:
    """Load objects from a file of fnloop's or ignite's, or from a bare state dict.

    Each stays on the device that it is on, wherever the file was saved.

    Args:
        path: The file, or its fsspec URL. Nothing in it is unpickled unsafely.
        state: The objects by their keys in the file; or one object, if the file has just one.
        strict: With `False`, a model takes only those weights whose names and shapes fit.
    """
    example = 'fl.load_checkpoint(fl.best_checkpoint("runs/a"), {"model": model})'
    single = is_stateful(state)
    named = cast("Mapping[str, object]", {"model": state} if single else state)
    held = objects.named(named, example)
    file = files.read(local_file(path))
    if single and file.ours and len(file.contents) == 1:
        held = dict(zip(file.contents, held.values(), strict=True))
    elif len(held) == 1 and not file.ours and not _has_entries(file, held):
        file = attrs.evolve(file, contents=dict.fromkeys(held, file.contents))
    if missing := [key for key in held if key not in file.contents]:
        raise KeyError(f"{path} has no {missing}. Use some of its keys: {[*file.contents][:10]}.")
    objects.load(file, held, strict=strict)


def _has_entries(file: files.File, held: Mapping[str, Stateful]) -> bool:
    """Whether the file names its objects, rather than being one object's state."""
    values = file.contents.values()
    all_states = bool(values) and all(isinstance(value, Mapping) for value in values)
    return all_states or any(isinstance(file.contents.get(key), Mapping) for key in held)
