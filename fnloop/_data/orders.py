"""Which samples `fl.loader` gives to which rank, in which epoch and batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, count, islice, pairwise
from typing import Any, Final, NamedTuple, cast

import numpy as np
import torch

from fnloop._data import bases, sources
from fnloop._data.generators import generators_of
from fnloop._data.seeds import is_of_an_earlier_release, seed_of
from fnloop._data.sources import takes_epochs
from fnloop._torch import randomness, ranks
from fnloop._torch.digests import digest

_PASSES_OF_AN_ENDLESS_SAMPLER: Final = 100


class Order(NamedTuple):
    """What a worker is told to load: a batch's indices, and a seed for each sample."""

    epoch: int
    indices: list[Any]
    seeds: Sequence[int]


class Draw(NamedTuple):
    """One sample of an `Order`, for a library that cuts and pads batches as lists."""

    epoch: int
    sample: object
    seed: int


class Batches(bases.Ordering):
    """Cuts an epoch's order into one slice for each update, and each slice among the ranks.

    The order's items are samples. With a batch sampler they are whole batches, and `size` is 1.
    """

    source: Iterable[Any] | None = None
    """The user's sampler or batch sampler."""
    replicas: ranks.Replicas | None = None
    global_size: int | None = None
    """The number of samples in an update, if that does not depend on the ranks."""
    _was_told = False
    _epochs: Sequence[object] = ()
    own_pass: Pass | None = None
    """It is set while `Loader` starts an iterator. Any other caller does the sharding itself."""

    def __init__(
        self, sized: Any, size: int, shuffle: bool, seed: int | None, drop_last: bool
    ) -> None:
        self._sized, self._shuffle, self._drop_last = sized, shuffle, drop_last
        self.size: int = size
        self.seed = seed
        self.epoch: int = 0

    def keep_global_size(self, size: int) -> None:
        if self.has_whole_batches or self._shards_itself():
            raise ValueError(
                "With global_batch_size the loader makes the batches and shares them out, which "
                f"the {type(self.source).__name__} does too. Use shuffle=True, or a sampler that "
                "gives all ranks' indices."
            )
        self.global_size = size
        if size % self.size:  # A run may yet say that the data has fewer shares than ranks.
            self._require_a_divisor(self.share()[1])

    def _require_a_divisor(self, world: int) -> None:
        total, unit = self.global_size or 0, self.size * world
        if total % unit:
            sizes = [n for n in range(1, total // world + 1) if not total % (n * world)]
            near = [
                *[n for n in sizes if n < self.size][-1:],
                *[n for n in sizes if n > self.size][:1],
            ]
            totals = [n for n in (total - total % unit, total - total % unit + unit) if n]
            remedies = [f"batch_size={n}" for n in near] + [
                f"global_batch_size={n}" for n in totals
            ]
            raise ValueError(
                f"global_batch_size={total} is no multiple of batch_size={self.size} on {world} "
                f"rank(s). The nearest that fit are {', '.join(remedies)}. Pass one of those."
            )

    @property
    def batch_size(self) -> int | None:
        return getattr(self.source, "batch_size", None) if self.has_whole_batches else self.size

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._was_told = epoch, True

    def announced(self) -> int | None:
        """The epoch that was set here or on the user's sampler since the last call, if any."""
        own = [getattr(each, "epoch", None) for each in self._samplers() if takes_epochs(each)]
        changed = [now for now, before in zip(own, self._epochs, strict=False) if now != before]
        told, self._was_told, self._epochs = self._was_told, False, own
        return self.epoch if told else next((each for each in changed if type(each) is int), None)

    def _samplers(self) -> tuple[object, object]:
        return getattr(self.source, "sampler", None), self.source

    @property
    def sampler(self) -> object:
        """The one inside the user's batch sampler."""
        if not self.has_whole_batches:
            raise AttributeError("sampler")
        return cast("Any", self.source).sampler

    def settings(self) -> dict[str, object]:
        return {
            "number of samples": len(self._sized),
            "batch_size": self.size,
            "global_batch_size": self.global_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "seed": self.seed or 0,
            "use of seed=": self.seed is not None,
            "sampler": None if self.source is None else type(self.source).__name__,
        }

    def adopt(self, saved: Mapping[str, Any]) -> None:
        own: dict[str, Any] = self.settings() | dict(saved)
        if self.source is None:
            self._shuffle = own["shuffle"]
        if not self.has_whole_batches:
            is_free = self.global_size and own["global_batch_size"]
            self.size = self.size if is_free else own["batch_size"]
            self.global_size, self._drop_last = own["global_batch_size"], own["drop_last"]
        self.seed = own["seed"] if own["seed"] or own["use of seed="] else None

    def total(self) -> int | None:
        return sources.length_of(self._sized if self.source is None else self.source)

    def layout(self) -> tuple[int, int, bool] | None:
        total = self.total()
        known = total and not (self.has_whole_batches or self.global_size or self._shards_itself())
        return (total, self.size, self._drop_last) if total and known else None

    def share(self) -> tuple[int, int]:
        """Which of how many shares of the order this rank takes."""
        return (0, 1) if self._shards_itself() else ranks.data_share(self.replicas)

    def _shards_itself(self) -> bool:
        return any(getattr(each, "num_replicas", 1) > 1 for each in self._samplers())

    def length(self, rank: int, world: int) -> int:
        total = self.total()
        if total is None:
            raise TypeError("The loader has no length, as its sampler has none. Give it a __len__.")
        if self.global_size:
            return (total + (self.global_size - 1) * (not self._drop_last)) // self.global_size
        updates, rest = divmod(total, self.size * world)
        shared = rest > rank or (rest and updates and self.size > 1)
        return updates + bool(shared and not self._drop_last)

    def __len__(self) -> int:
        return self.length(0, 1)

    def __iter__(self) -> Iterator[object]:
        if self.own_pass is not None:
            return self.own_pass.orders()
        if self.global_size:
            raise TypeError(
                "A loader with global_batch_size yields groups, and shares them among the ranks "
                "itself. Pass it to the loop as it is, without accelerator.prepare()."
            )
        orders = self.begin(self.epoch, 0, (0, 1)).orders()
        return (
            [Draw(epoch, *each) for each in zip(indices, seeds, strict=True)]
            for epoch, indices, seeds in orders
        )

    def begin(
        self, epoch: int, start: int, share: tuple[int, int], drawn: int | None = None
    ) -> Pass:
        """Draw an epoch's order. `start` is the number of its items to leave out.

        `drawn` is the seed that the pass had before, if the loader has none of its own.
        """
        self._require_a_divisor(share[1])
        seed = self.seed if self.seed is not None else seed_of(self) if drawn is None else drawn
        ordering, drawing = np.random.SeedSequence([seed, epoch]).generate_state(2).tolist()
        items: Any = range(len(self._sized))
        if self.source is not None:
            items = self._sampled(self.source, epoch, ordering)
            drawing += ranks.world()[0] * 2**24 * self._shards_itself()
        elif self._shuffle:
            generator = torch.Generator().manual_seed(ordering)
            items = torch.randperm(len(items), generator=generator, device="cpu").numpy()
        # Batch norm fails on one sample. A run of an earlier release keeps its batches.
        fewest = 2 if share[1] > 1 and self.size > 3 and not is_of_an_earlier_release() else 1
        return Pass(self, items, epoch, seed, drawing, start, *share, fewest)

    def _sampled(self, source: Iterable[Any], epoch: int, seed: int) -> list[Any]:
        length = sources.length_of(source)
        most = _PASSES_OF_AN_ENDLESS_SAMPLER * len(self._sized) if length is None else None
        with randomness.kept_random_state(generators_of(source)):
            randomness.seed_globals(seed)
            for number, generator in enumerate(generators_of(source).values(), 1):
                randomness.seed_private(generator, (seed + number) % 2**32)
            for each in self._samplers():
                sources.tell_epoch(each, epoch)
            # A batch sampler may fill one list again and again.
            items = [*islice(map(list, source) if self.has_whole_batches else source, most)]
        if len(items) == most:
            raise ValueError(
                f"The {type(source).__name__} does not seem to end, but fl.loader draws an "
                "epoch's indices at once. Let it end, and pass iterations= to run()."
            )
        return items


class Update(NamedTuple):
    """One rank's part of a global batch."""

    batches: list[range]
    end: int
    is_a_stand_in: bool
    """Whether no sample is left for this rank, so that it gets another's to count for nothing."""


class Pass(NamedTuple):
    """One rank's batches of one epoch."""

    batches: Batches
    items: Any
    epoch: int
    seed: int
    first_seed: int
    start: int
    rank: int
    world: int
    fewest: int
    """The samples that each rank has in the last batch, if the one before can spare them."""

    def checksum(self) -> int:
        """A digest of a sampler's order, which may depend on more than the seed and the epoch."""
        return digest(self.items[:: len(self.items) // 64 + 1])

    def ends(self) -> Callable[[int], int]:
        """Gives the position after so many updates."""
        start, world, total, size = self.start, self.world, len(self.items), self.batches.size
        stride = self.batches.global_size or size * world
        last = total - (total - start) % stride if self.batches.drop_last else total
        least = 0 if self.batches.global_size else world * self.fewest

        def end_of(updates: int) -> int:
            end = min(start + updates * stride, last)
            # The last update borrows samples, so that every rank has enough.
            return last - least if updates and 0 < last - end < least and size > 1 else end

        return end_of

    def rows(self, update: int, own: bool) -> list[object]:
        """The dataset's indices in an update: this rank's, or those of all."""
        end_of = self.ends()
        items = self.items[end_of(update) : end_of(update + 1)]
        items = items[self.rank :: self.world] if own else items
        found = chain.from_iterable(items) if self.batches.has_whole_batches else items
        return [each.tolist() if hasattr(each, "tolist") else each for each in found]

    def updates(self) -> Iterator[Update]:
        """A short global batch is cut evenly, as batch norm fails on a last batch of one."""
        for begin, end in pairwise(map(self.ends(), count())):
            if begin >= end:
                return
            own = range(begin + self.rank, end, self.world)
            number = min(-((begin - end) // (self.batches.size * self.world)), len(own))
            cuts = [-(-n * len(own) // number) for n in range(number + 1)] if own else []
            batches = [own[first:last] for first, last in pairwise(cuts)]
            yield Update(batches or [range(begin, end)[: self.batches.size]], end, not own)

    def slices(self) -> Iterator[range]:
        """The positions of this rank's batches, each ending where the update's slice does."""
        if self.batches.global_size:
            yield from (each for update in self.updates() for each in update.batches)
            return
        for begin, end in pairwise(map(self.ends(), count())):
            if begin + self.rank >= end:
                return
            yield range(begin + self.rank, end, self.world)

    def orders(self) -> Iterator[Order]:
        items, first = self.items, self.first_seed
        if self.batches.has_whole_batches:
            seeds = [*accumulate(map(len, items), initial=first)]
            for (n,) in self.slices():
                yield Order(self.epoch, items[n], range(seeds[n], seeds[n + 1]))
            return
        for at in self.slices():
            chosen = items[at.start : at.stop : at.step]
            indices = chosen.tolist() if isinstance(chosen, np.ndarray) else [*chosen]
            yield Order(self.epoch, indices, range(first + at.start, first + at.stop, at.step))
