"""From a checkpoint file to the result that a run resumes from, with its objects loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._checkpoint import devices, gradients, objects, settings, since
from fnloop._checkpoint.format import codec, snapshots
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.specs import Changes
from fnloop._data import sources
from fnloop._data.cursor import DataPosition
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.clock import Status
from fnloop._language.plan import AnyPlan, Fold
from fnloop._language.readings import Reader
from fnloop._torch import ranks
from fnloop._torch.find_state import schedulers_within
from fnloop._torch.stateful import Stateful


def resume(
    file: File,
    config: RunConfig,
    parts: Sequence[AnyPlan],
    held: Mapping[str, Stateful],
    changes: Changes,
) -> Result:
    if not file.ours:
        raise ValueError(
            f"{file.path} holds no run to resume, only objects. Load those with "
            "fl.load_checkpoint(path, state), and run without start=."
        )
    rank, world_size = ranks.world()
    saved_ranks = file.ours["ranks"]
    own = saved_ranks[rank if rank < len(saved_ranks) else 0]
    folds = [part for part in parts if isinstance(part, Fold)]
    known = {kind for fold in folds for kind in codec.classes_in(fold.initial)}
    moves = devices.Moves(own.get("devices", {}), held)
    snapshot = snapshots.decoded(own["run"], own["note"], known, moves)
    regrouped = len(saved_ranks) != world_size

    _require_same_classes(file, held)
    in_data = _changes_in_data(file.ours["data"], config, regrouped)
    in_settings = {
        key: settings.changes(each, file.ours["settings"][key], _saved_settings(file, key))
        for key, each in held.items()
        if isinstance(each, Optimizer) and key in file.ours["settings"]
    }
    differences = [
        *(f"{key!r} is not in the file" for key in held if key not in file.contents),
        *(f"in {key!r}, {change}" for key, found in in_settings.items() for change in found),
        *in_data,
    ]
    if differences and changes == "refuse":
        raise ValueError(
            f"This run differs from the one saved in {file.path}: {'; '.join(differences)}. "
            'To go on all the same, pass fl.checkpoint(..., changes="apply") for the new settings, '
            'or changes="ignore" for the saved ones. To begin anew, name another folder.'
        )

    since.make_changes_again(parts, snapshot.scopes, held.values())
    if not regrouped:
        file = objects.with_states(file, own["objects"])
    objects.load(file, {key: each for key, each in held.items() if key in file.contents}, moves)
    if changes == "apply":
        for key, found in in_settings.items():
            if isinstance(optimizer := held[key], Optimizer):
                settings.apply(found, optimizer, schedulers_within(held.values()))
    if regrouped:
        _warn_of_other_ranks(len(saved_ranks), world_size, config.data)
        snapshot = snapshot if rank < len(saved_ranks) else attrs.evolve(snapshot, services={})
    else:
        _load_own_buffers(own["buffers"], held)
        for key, saved in own["gradients"].items():
            if isinstance(owner := held.get(key), Optimizer):
                gradients.restore(owner, saved)
    if regrouped or in_data:
        snapshot = _on_other_data(snapshot, config)

    status = Status(file.ours["status"] or "suspended")
    states = {fold: snapshot.folds[fold.name] for fold in folds if fold.name in snapshot.folds}
    view: dict[object, object] = dict([*snapshot.finals.items(), *states.items()])
    return Result(
        status, file.ours["reason"], snapshot, view, Reader(config.flatten).readings(view)
    )


def description(config: RunConfig) -> dict[str, object]:
    """What must stay the same about the data."""
    holder = sources.stateful(config.data)
    varies = sources.varies(config.data)
    return {
        "length": None if varies else sources.length_of(config.data),
        "epoch_length": config.epoch_length,
        **(holder.settings() if isinstance(holder, sources.Seekable) and not varies else {}),
    }


def _require_same_classes(file: File, held: Mapping[str, Stateful]) -> None:
    for key, before in file.ours["classes"].items():
        if key in held and (now := type(held[key]).__name__) != before:
            raise ValueError(
                f"In {file.path}, {key!r} is a {before}, whose state a {now} cannot take. Use that "
                "class again. Or start a run in a new folder from the saved weights: "
                'fl.load_checkpoint(path, {"model": model}).'
            )


def _changes_in_data(saved: Mapping[str, object], config: RunConfig, regrouped: bool) -> list[str]:
    # Rank 0's data counts, as that was saved, and as all ranks must come to one decision.
    now = collectives.gather(description(config))[0]
    expected_to_differ = ("length", "batch_size") if regrouped else ()
    return [
        f"the data's {key} was {saved[key]} and is now {now[key]}"
        for key in now
        if key in saved and saved[key] != now[key] and key not in expected_to_differ
    ]


def _saved_settings(file: File, key: str) -> settings.Settings:
    return settings.of(file.contents[key]["param_groups"])


def _load_own_buffers(saved: Mapping[str, Any], held: Mapping[str, Stateful]) -> None:
    with torch.no_grad():
        for key, buffers in saved.items():
            if isinstance(model := held.get(key), nn.Module):
                live = objects.buffers_of(model)
                for name, value in buffers.items():
                    live[name].copy_(value)


def _on_other_data(snapshot: Snapshot, config: RunConfig) -> Snapshot:
    """The rest of the epoch under way is of unknown length, and the data's state may not fit."""
    portable = isinstance(sources.stateful(config.data), sources.Seekable)
    position = snapshot.position
    assert isinstance(position, DataPosition)
    kept = position.data_state if portable or sources.varies(config.data) else None
    return attrs.evolve(
        snapshot,
        clock=snapshot.clock._replace(epoch_length=config.epoch_length),
        position=attrs.evolve(position, data_state=kept, inexact=True),
    )


def _warn_of_other_ranks(before: int, now: int, data: object) -> None:
    if isinstance(sources.stateful(data), sources.Seekable):
        samples = "No sample is repeated or dropped, unless fewer than one for each rank are left."
    else:
        samples = "In that epoch, samples may be repeated or dropped; fl.loader avoids that."
    if ranks.world()[0] == 0:
        arguments.warn(
            f"The checkpoint is from {before} rank(s), and this run has {now}. No longer exact are "
            "the random draws, the batches that make up each update, each rank's own state, and "
            f"the training metrics of the epoch under way. {samples} To resume exactly, run on "
            f"{before} rank(s)."
        )
