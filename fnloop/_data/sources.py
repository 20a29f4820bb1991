"""What can be learnt about the user's data without reading any."""

import math
from collections.abc import Iterable, Iterator, Sized
from typing import cast

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Sampler

from fnloop import _arguments as arguments
from fnloop._data import adapters
from fnloop._data.bases import Ordering, Relay, Resumable, Seekable, Wrapper
from fnloop._state import traversal
from fnloop._state.objects.stateful import Stateful, is_stateful
from fnloop._torch import compat

FIXED = (list, tuple, range)
"""Data that runs no code of the user's as it is read."""
_INNER = ("source", "sampler", "batch_sampler", "dataset", "datasets")
_TORCH_PIECES = (DataLoader, Dataset, Sampler)
_LARGEST_CONTAINER = 32
_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
"""The part of a Hugging Face stream whose rows are left out of the stream's state."""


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
        "The data has no batches. Check that the dataset is not empty, that a generator has not "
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
    if type(data) in FIXED:
        return False
    return isinstance(root(data), Iterator) and length_of(data) is None


def pieces(data: object) -> Iterator[object]:
    """The data, then the loaders, samplers and datasets inside it, each once."""
    if type(data) in FIXED:
        yield data
        return
    seen: dict[int, object] = {}
    waiting = [data]
    while waiting:
        piece = waiting.pop()
        if piece is None or id(piece) in seen:
            continue
        seen[id(piece)] = piece
        yield piece
        for name in _INNER:
            is_relayed = name == "dataset" and isinstance(piece, Relay)
            inner = getattr(piece, "_source" if is_relayed else name, None)
            waiting.extend(inner if name == "datasets" and isinstance(inner, list) else [inner])
        waiting += [each for each in attributes(piece) if isinstance(each, _TORCH_PIECES)]


def attributes(holder: object) -> list[object]:
    """An object's attributes, with the items of those that are small containers."""
    found = []
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, Relay) or not isinstance(value, list | tuple | dict):
            found.append(value)
        elif len(value) <= _LARGEST_CONTAINER:
            found += value.values() if isinstance(value, dict) else value
    return found


def tell_epoch(piece: object, epoch: int) -> None:
    if isinstance(piece, Relay):
        piece._epoch = epoch
    elif callable(setter := getattr(piece, "set_epoch", None)):
        setter(epoch)


def takes_epochs(piece: object) -> bool:
    return isinstance(piece, Relay) or hasattr(piece, "set_epoch")


def hears_epochs(data: object) -> bool:
    """Whether `set_epoch` runs code that may draw random numbers."""
    ours = (Seekable, Ordering)
    return any(hasattr(p, "set_epoch") and not isinstance(p, ours) for p in pieces(data))


def seekables(data: object) -> list[Seekable]:
    return [piece for piece in pieces(data) if isinstance(piece, Seekable)]


def forget_passes(data: object) -> None:
    """Make the next pass the announced epoch's, even if a handler has read the data since."""
    for piece in seekables(data):
        if piece.next_pass[0] is not None:
            piece.next_pass = (piece.next_pass[0], 0)


def is_prepared(data: object) -> bool:
    """Whether it is a loader of Accelerate's, which loads one batch ahead."""
    return isinstance(data, DataLoader) and "base_dataloader" in vars(data)


def batches_per_item(data: object) -> int:
    return math.prod(p.batches_per_item for p in pieces(data) if isinstance(p, Wrapper))


def stateful(data: object) -> Stateful | None:
    """The data inside our wrappers, if it resumes through a state of its own."""
    if type(inner := data) in FIXED:
        return None
    while isinstance(inner, Wrapper) and not isinstance(inner, Resumable):
        inner = inner.source
    inner = adapters.adapted(cast("Iterable[object]", inner))
    # Accelerate's loaders all have the two methods, which fail unless the one inside has them.
    actual = vars(inner)["base_dataloader"] if is_prepared(inner) else inner
    is_untrusted = _forgets_its_order(inner) or is_replayed(inner) or is_replayed(data)
    usable = is_stateful(actual) and not is_untrusted
    return cast("Stateful", inner) if usable else None


def is_portable(data: object) -> bool:
    """Whether its state holds for any number of ranks."""
    holder = stateful(data)
    return isinstance(holder, Seekable) or (isinstance(holder, Resumable) and holder.is_portable)


def global_batch_size(data: object) -> int | None:
    return inner.global_batch_size if isinstance(inner := root(data), Seekable) else None


def is_replayed(data: object) -> bool:
    """Whether no state in it may be used: the user has said so, or the state loses samples."""
    return any(
        piece.asks_for_replay if isinstance(piece, Wrapper) else _has_a_shuffle_buffer(piece)
        for outer in pieces(data)
        for piece in (outer, *adapters.streams_in(outer))
    )


def is_hugging_faces(value: object) -> bool:
    return type(value).__module__.startswith("datasets.")


def _has_a_shuffle_buffer(piece: object) -> bool:
    if not (is_hugging_faces(piece) and is_stateful(piece)):
        return False
    return bool(traversal.search([("", piece)], lambda k: k.__name__ == _SHUFFLE_BUFFER))


def _forgets_its_order(data: object) -> bool:
    """torchdata's loader skips ahead in a sampler without a state, but in a new order."""
    if not isinstance(data, DataLoader) or isinstance(data, Seekable):
        return False
    if isinstance(data.dataset, IterableDataset) or is_stateful(data.dataset):
        return False
    samplers = samplers_of(data)
    # Such a sampler is skipped ahead only at the next fetch.
    lazy = type(data.batch_sampler) is BatchSampler
    return (lazy or not all(map(is_torchs, samplers))) and not any(map(is_stateful, samplers))


def samplers_of(loader: DataLoader[object]) -> list[object]:
    found: list[object] = [loader.sampler, loader.batch_sampler]
    for each in found:  # The list grows, as Accelerate's batch sampler holds another.
        if isinstance(each, BatchSampler):
            found += [vars(each).get(name) for name in ("sampler", "batch_sampler")]
    return [each for each in found if each is not None]


def is_torchs(value: object) -> bool:
    return type(value).__module__.startswith(("torch.", "torchdata."))


def is_drained(data: object) -> bool:
    return any(isinstance(piece, Wrapper) and piece.drained for piece in pieces(data))


def is_stream(data: object) -> bool:
    """Whether it is an iterable dataset or an iterator, whose `len()` may be wrong."""
    return any(isinstance(piece, IterableDataset | Iterator) for piece in pieces(data))


def has_workers(data: object) -> bool:
    return any(getattr(piece, "num_workers", 0) for piece in pieces(data))


def has_live_workers(data: object) -> bool:
    return any(isinstance(p, DataLoader) and compat.has_live_workers(p) for p in pieces(data))


def drop_workers(data: object) -> None:
    """Have persistent workers, if there are any, started anew for the next pass."""
    for piece in pieces(data):
        if isinstance(piece, DataLoader) and piece.num_workers:
            compat.drop_workers(piece)


def varies(data: object) -> bool:
    """Whether the data is made anew for each epoch, so that its length says nothing of the next."""
    return any(getattr(piece, "varies_by_epoch", False) for piece in pieces(data))
