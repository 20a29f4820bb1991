"""How the data is cut into batches and epochs, which must stay the same for a run to resume."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from fnloop._data import bases, sources


def of(data: object, epoch_length: int | None) -> dict[str, object]:
    if sources.varies(data):
        return {"length": None, "epoch_length": epoch_length}
    found: dict[str, object] = {"length": sources.length_of(data), "epoch_length": epoch_length}
    if isinstance(holder := sources.stateful(data), bases.Seekable):
        found |= holder.settings()
    elif (sampler := _batch_sampler_of(data)) is not None:
        found |= {"batch_size": sampler.batch_size, "drop_last": sampler.drop_last}
    return found | {"number of batches in a group": sources.batches_per_item(data)}


def adopt(data: object, saved: Mapping[str, Any]) -> None:
    """Give the data the saved settings. What it holds is not in a file, and stays."""
    if sources.varies(data):
        return
    if isinstance(holder := sources.stateful(data), bases.Seekable):
        holder.adopt(saved)
    elif (sampler := _batch_sampler_of(data)) is not None and "batch_size" in saved:
        own = {key: saved[key] for key in ("batch_size", "drop_last") if key in saved}
        vars(sampler).update(own)
        vars(sources.root(data)).update(own)
    for piece in sources.pieces(data):
        if isinstance(piece, bases.Wrapper) and "batches_per_item" in vars(piece):
            piece.batches_per_item = saved.get(
                "number of batches in a group", piece.batches_per_item
            )


def _batch_sampler_of(data: object) -> BatchSampler | None:
    inner = sources.root(data)
    sampler = inner.batch_sampler if isinstance(inner, DataLoader) else None
    return sampler if type(sampler) is BatchSampler else None
