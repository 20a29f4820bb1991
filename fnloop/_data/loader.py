"""A `DataLoader` whose order and randomness depend on seed, epoch and position alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import count, pairwise
from typing import Any, Generic, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate
from typing_extensions import TypeVar

from fnloop import _arguments as arguments
from fnloop._data import sources
from fnloop._torch import ranks
from fnloop._torch.randomness import RandomState, seed_globals

T = TypeVar("T")
B = TypeVar("B", default=Any)
T_co = TypeVar("T_co", covariant=True)


class Indexed(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


def loader(
    dataset: Indexed[T],
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    collate_fn: Callable[[list[T]], B] = default_collate,
    num_workers: int = 0,
    persistent_workers: bool = False,
    pin_memory: bool = False,
    prefetch_factor: int | None = None,
    timeout: float = 0,
    worker_init_fn: Callable[[int], None] | None = None,
    multiprocessing_context: str | None = None,
) -> Loader[B]:
    """A torch `DataLoader` that resumes at any batch without loading those before it.

    Each sample is loaded with the global generators seeded from the seed, the epoch and its
    position, so the workers and their number change nothing. With several processes, each rank
    gets its share, without padding.

    Args:
        dataset: Anything with a length and an index.
        batch_size: For each rank.
        shuffle: Whether each epoch has another order.
        seed: The same on all ranks.

    The other arguments are those of `DataLoader`.
    """
    example = "fl.loader(dataset, 32, shuffle=True, seed=0)"
    length = sources.length_of(dataset)
    if isinstance(dataset, IterableDataset | str) or length is None or not _is_indexed(dataset):
        raise TypeError(
            f"fl.loader needs a dataset with a length and an index, got "
            f"{arguments.shown(dataset)}. For a stream use torch's DataLoader, which resumes by "
            f"replay. For example: {example}"
        )
    batch_size = arguments.whole(batch_size, "batch_size", example)
    arguments.function(collate_fn, "collate_fn", ("samples",), "collate_fn=list")
    if not length:
        raise sources.no_batches()
    seed = arguments.whole(seed, "seed", example, least=0)
    return Loader(
        _Seeded(dataset, collate_fn),
        _Batches(dataset, batch_size, bool(shuffle), seed, bool(drop_last)),
        num_workers=num_workers,
        persistent_workers=persistent_workers,
        pin_memory=pin_memory,
        prefetch_factor=prefetch_factor,
        timeout=timeout,
        worker_init_fn=worker_init_fn,
        multiprocessing_context=multiprocessing_context,
    )


def _is_indexed(dataset: object) -> bool:
    return hasattr(dataset, "__getitem__")


class _Order(NamedTuple):
    """What a worker is told to load."""

    epoch: int
    indices: list[int]
    seeds: range


class _Batches:
    """Cuts an epoch's order into one slice for each update, and each slice among the ranks."""

    def __init__(self, sized: Any, size: int, shuffle: bool, seed: int, drop_last: bool) -> None:
        self._sized, self._shuffle, self._drop_last = sized, shuffle, drop_last
        self.size: int = size
        self.seed: int = seed
        self.epoch = 0
        self.start = 0
        """How many samples of the order the next pass leaves out."""

    def settings(self) -> dict[str, object]:
        return {
            "number of samples": len(self._sized),
            "batch_size": self.size,
            "shuffle": self._shuffle,
            "seed": self.seed,
        }

    def layout(self) -> tuple[int, int, bool]:
        return len(self._sized), self.size, self._drop_last

    def ends(self, start: int) -> Callable[[int], int]:
        """Gives the position after so many updates."""
        world, total, size = ranks.world()[1], len(self._sized), self.size
        last = total - (total - start) % (size * world) if self._drop_last else total

        def end_of(updates: int) -> int:
            end = min(start + updates * size * world, last)
            # The last update borrows samples, so that every rank has at least one.
            return last - world if updates and 0 < last - end < world and size > 1 else end

        return end_of

    def slices(self, start: int) -> Iterator[range]:
        """The positions of this rank's batches, each ending where the update's slice does."""
        rank, world = ranks.world()
        for begin, end in pairwise(map(self.ends(start), count())):
            if begin + rank >= end:
                return
            yield range(begin + rank, end, world)

    def __len__(self) -> int:
        (rank, world), total = ranks.world(), len(self._sized)
        updates, rest = divmod(total, self.size * world)
        shared = rest > rank or (rest and updates and self.size > 1)
        return updates + bool(shared and not self._drop_last)

    def __iter__(self) -> Iterator[_Order]:
        # The epoch is read now, as another pass may begin before this one is read.
        return self._orders(self.epoch, self.start)

    def _orders(self, epoch: int, start: int) -> Iterator[_Order]:
        ordering, drawing = np.random.SeedSequence([self.seed, epoch]).generate_state(2).tolist()
        order = np.arange(len(self._sized))
        if self._shuffle:
            generator = torch.Generator().manual_seed(ordering)
            order = torch.randperm(len(order), generator=generator, device="cpu").numpy()
        for batch in self.slices(start):
            seeds = range(drawing + batch.start, drawing + batch.stop, batch.step)
            yield _Order(epoch, order[batch.start : batch.stop : batch.step].tolist(), seeds)


class _Seeded(Dataset[Any], sources.Relay):
    """The user's dataset, loading a whole batch at a time."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], object]) -> None:
        self.dataset = dataset
        self._collate = collate
        self._stacks = collate is default_collate

    @property
    def collate_fn(self) -> object:
        return self._collate

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name in ("dataset", "set_epoch"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> object:
        return self.dataset[index]

    def __getitems__(self, order: _Order) -> object:
        if type(self.dataset) is TensorDataset and self._stacks:
            return [tensor[order.indices] for tensor in self.dataset.tensors]
        if order.epoch != self._epoch:  # A persistent worker has its own copy of the dataset.
            self._epoch = order.epoch
            for piece in sources.pieces(self.dataset):
                sources.tell_epoch(piece, order.epoch)
        before = RandomState.capture(host=True)
        try:
            samples = []
            for index, seed in zip(order.indices, order.seeds, strict=True):
                seed_globals(seed % 2**32)
                samples.append(self.dataset[index])
            return self._collate(samples)
        finally:
            before.restore()


def _as_it_is(batch: object) -> object:
    return batch


class Loader(DataLoader[Any], sources.Seekable, Generic[B]):
    """Unlike its base, it is typed by its batches, so a wrong `collate_fn` is a type error."""

    def __init__(self, dataset: _Seeded, batches: _Batches, **options: Any) -> None:
        # With a generator of its own, starting a pass draws nothing from the global one.
        super().__init__(
            dataset,
            batch_sampler=cast("Any", batches),
            collate_fn=_as_it_is,
            generator=torch.Generator(),
            **options,
        )
        vars(self)["batch_size"] = batches.size
        self._batches = batches
        self._stacks = dataset._stacks
        self._state = {"epoch": 0, "position": 0}
        self._loaded: Mapping[str, int] | None = None

    def settings(self) -> dict[str, object]:
        return self._batches.settings()

    def layout(self) -> tuple[int, int, bool] | None:
        return self._batches.layout() if self._stacks else None

    def set_epoch(self, epoch: int) -> None:
        self._batches.epoch = epoch

    def state_dict(self) -> dict[str, int]:
        return dict(self._loaded or self._state)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass resume at this position, if it is of the same epoch."""
        self._loaded = dict(state)

    def __iter__(self) -> Iterator[B]:  # type: ignore[override]  # torch names its own iterator
        loaded, self._loaded = self._loaded, None
        epoch = self._batches.epoch
        start = loaded["position"] if loaded and loaded["epoch"] == epoch else 0
        self._batches.start = start
        self._state = state = {"epoch": epoch, "position": start}
        end_of = self._batches.ends(start)
        self.state_after: Callable[[int], object]
        self.state_after = lambda batches: {"epoch": epoch, "position": end_of(batches)}
        # Under another default device, torch could not draw the workers' seed from our generator.
        with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            batches = super().__iter__()
        return self._tracked(batches, self._batches.slices(start), state)

    def _tracked(
        self, batches: Iterator[B], slices: Iterator[range], state: dict[str, int]
    ) -> Iterator[B]:
        for batch, positions in zip(batches, slices, strict=False):
            each, more = divmod(positions.stop - state["position"], world := positions.step)
            self.latest_sizes: list[int] = [each + 1] * more + [each] * (world - more)
            state["position"] = positions.stop
            yield batch
        state["position"] = 0  # The pass is over, so another would be a whole one.
