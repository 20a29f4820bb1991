"""What can be learnt about the user's data without reading any."""

from collections.abc import Iterable, Iterator, Sized

import torch

from fnloop import _arguments as arguments

_INNER = ("source", "sampler", "batch_sampler", "dataset", "datasets")


class Wrapper:
    """Data of ours that reads other data."""

    source: object
    batches_per_item = 1
    varies_by_epoch = False
    drained = False
    """Whether its latest pass has seen the end of the source, while items may be left to yield."""


def root(data: object) -> object:
    """The data inside any wrappers whose source is fixed."""
    while isinstance(data, Wrapper) and not data.varies_by_epoch:
        data = data.source
    return data


def require_iterable(data: object, example: str) -> None:
    indexable = hasattr(data, "__getitem__") and isinstance(data, Sized)
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or indexable):
        hint = "Call it, or pass what it reads. " if callable(data) else ""
        raise TypeError(
            f"The data must be an iterable of batches, got {arguments.shown(data)}. "
            f"{hint}For example: {example}"
        )


def no_batches() -> ValueError:
    return ValueError(
        "The data has no batches. Check that the data set is not empty, that a generator has not "
        "been used up, and that drop_last=True does not drop the only batch. "
        "For example: DataLoader(dataset, batch_size=32, drop_last=False)"
    )


def length_of(data: object) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # A DataLoader over a stream is Sized in name only.
        return None


def is_one_shot(data: object) -> bool:
    """Whether a second pass would be empty. Iterators with a length usually rewind themselves."""
    return isinstance(root(data), Iterator) and length_of(data) is None


def pieces(data: object) -> Iterator[object]:
    """The data, then the loaders, samplers and data sets inside it, each once."""
    seen: dict[int, object] = {}
    waiting = [data]
    while waiting:
        piece = waiting.pop()
        if piece is None or id(piece) in seen:
            continue
        seen[id(piece)] = piece
        yield piece
        for name in _INNER:
            inner = getattr(piece, name, None)
            waiting.extend(inner if name == "datasets" and isinstance(inner, list) else [inner])


def set_epoch(data: object, epoch: int) -> None:
    for piece in pieces(data):
        if callable(setter := getattr(piece, "set_epoch", None)):
            setter(epoch)


def generators_of(data: object) -> list[torch.Generator]:
    """The private random generators that order the data."""
    found = (getattr(piece, "generator", None) for piece in pieces(data))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def varies(data: object) -> bool:
    """Whether the data is made anew for each epoch, so that its length says nothing of the next."""
    return any(getattr(piece, "varies_by_epoch", False) for piece in pieces(data))
