"""Finding a checkpoint, and loading objects from one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import attrs
from torch import nn

from fnloop._checkpoint.contents import objects, per_rank
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.saving.live import while_it_writes
from fnloop._checkpoint.stores.remote import Place, store_to_read
from fnloop._interop import foreign, hugging_face, matching, places
from fnloop._state.objects.stateful import Stateful, is_stateful
from fnloop._torch import ranks
from fnloop._torch.models import Model


@while_it_writes
def latest_checkpoint(to: Place) -> Path:
    """The newest intact file with finite weights. From a remote store, it is a local copy.

    Returns:
        Its local path.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: None is intact.

    Example:
        >>> result = fl.Loop(abs).run([1, 2], fl.checkpoint("runs/a", {}, resume=True))
        >>> fl.latest_checkpoint("runs/a").name
        'iteration-00000002.pt'
    """
    store = store_to_read(to)
    found = [entry for entry in retention.entries(store) if entry.prefix == retention.LATEST]
    if not found:
        raise FileNotFoundError(
            f"{store} holds no checkpoint. Name the folder of fl.checkpoint.{_if_unshared()}"
        )
    return retention.first_intact(store, found)[1].path


def best_checkpoint(to: Place, metric: str | None = None) -> Path:
    """The best intact file of a `keep_best` plan. Name the metric if several share the store.

    Returns:
        Its local path.

    Raises:
        FileNotFoundError: There is no best file.
        ValueError: Several metrics have files there, or none is intact.

    Example:
        >>> best = fl.keep_best("runs/a", {}, "loss", mode="min")
        >>> result = fl.Loop(float).run([1, 2], fl.mean("loss", abs), best)
        >>> fl.best_checkpoint("runs/a").name
        'best-min-loss=1.5-iteration-00000002.pt'
    """
    return best_file(to, metric).path


@while_it_writes
def best_file(to: Place, metric: str | None) -> File:
    store = store_to_read(to)
    found = [entry for entry in retention.entries(store) if entry.prefix != retention.LATEST]
    if metric is not None:
        wanted = (retention.prefix_for(metric, "min"), retention.prefix_for(metric, "max"))
        found = [entry for entry in found if entry.prefix in wanted]
    kinds = sorted({entry.prefix for entry in found})
    if not kinds:
        of = f" of {metric!r}" if metric else ""
        raise FileNotFoundError(
            f"{store} holds no best file{of}. Name the folder of fl.keep_best.{_if_unshared()}"
        )
    if len(kinds) > 1:
        raise ValueError(
            f"{store} holds the best files of several metrics: {', '.join(kinds)}. "
            'Name one, as in fl.best_checkpoint(to, "val/loss").'
        )
    return retention.first_intact(store, found)[1]


def _if_unshared() -> str:
    return " Only rank 0 writes files, so this rank must see its folder." * bool(ranks.world()[0])


@while_it_writes
def load_checkpoint(
    path: str | os.PathLike[str],
    state: Mapping[str, object] | Stateful | Model,
    *,
    strict: bool = True,
) -> None:
    """Load objects from a checkpoint: fnloop's, another library's, or one written by hand.

    It reads files of `torch.save` and safetensors, and the folders of Hugging Face's libraries and
    of `torch.distributed.checkpoint`. A run's folder stands for its newest file.
    In another library's file, an object takes the entry under its key. If
    there is none, the file is searched for a state that fits, under any prefix. Each object stays
    on the device that it is on.

    Args:
        path: The file, its fsspec URL, or the folder. Nothing that it names is imported or run.
        state: The objects by their keys in the file, or one object.
        strict: With `False`, a model takes only those weights whose names and shapes fit, and a
            warning names the rest.

    Raises:
        KeyError: Nothing in the file fits an object, or several entries do.
        ValueError: The shapes differ; or the file is damaged, unsafe or of another kind.

    Example:
        >>> torch.save({"epoch": 3, "model_state_dict": nn.Linear(2, 1).state_dict()}, "a.pt")
        >>> fl.load_checkpoint("a.pt", nn.Linear(2, 1))
    """
    example = 'fl.load_checkpoint(fl.best_checkpoint("runs/a"), {"model": model})'
    single = is_stateful(state)
    named = cast("Mapping[str, object]", {"model": state} if single else state)
    held = objects.named(named, example)
    file = places.read(path, only_models=all(isinstance(o, nn.Module) for o in held.values()))
    if file.ours:
        if single and len(file.contents) == 1:
            held = dict(zip(file.contents, held.values(), strict=True))
        if missing := [key for key in held if key not in file.contents]:
            keys = [*file.contents][:10]
            raise KeyError(f"{path} has no {missing}. Use some of its keys: {keys}.")
        file = per_rank.with_own_parameters(file)
    else:
        if file.path.is_dir() and foreign.ADAPTER in file.contents:
            for model in [each for each in held.values() if isinstance(each, nn.Module)]:
                hugging_face.load_adapter(file, model)
            held = {key: each for key, each in held.items() if not isinstance(each, nn.Module)}
        found = {k: matching.state_for(file, k, o, named=not single) for k, o in held.items()}
        found = {k: hugging_face.as_from_pretrained(file, held[k], v) for k, v in found.items()}
        found = {k: matching.with_empty_entries(held[k], v) for k, v in found.items()}
        matching.refuse_unread(
            file, [[*v.values()] if isinstance(v, dict) else v for v in found.values()]
        )
        file = attrs.evolve(file, contents=found)
    objects.load(file, held, strict=strict)
