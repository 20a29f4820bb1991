"""Loading a batch for `fl.loader`, with the global generators seeded for each sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Final, NamedTuple

import attrs
import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from fnloop._data import bases, sources
from fnloop._data.orders import Draw, Order
from fnloop._state import code, traversal
from fnloop._state.objects.stateful import is_stateful
from fnloop._torch.randomness import (
    ALL,
    NONE,
    GlobalsWatch,
    Hosts,
    is_generator_type,
    seed_globals,
    seeder,
)

_OWN: Final = frozenset({"_source", "_collate", "_epoch", "_reader"})
_ONLY_HOLD: Final = (list, tuple, range, np.ndarray, torch.Tensor)
"""Reading one of these runs no code that could draw."""
_READS_THE_SEED: Final = frozenset(
    {"initial_seed", "fork_rng", "get_rng_state", "get_state", "getstate"}
)
"""With these, a sample can depend on its seed and leave every generator where it was."""


class Collated(NamedTuple):
    """A finished batch. It is collated under its last sample's seed."""

    batch: object


@attrs.frozen
class Collating:
    """The loader's `collate_fn`. For another loader that borrows it, it is the user's."""

    fn: Callable[[Any], object] = default_collate

    def __call__(self, samples: object) -> object:
        return samples.batch if type(samples) is Collated else self.fn(samples)


class SeededDataset(Dataset[Any], bases.Relay):
    """Stands for the user's dataset, for reading and writing, and loads a batch at a time."""

    _reader: _Reader | None = None

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], object]) -> None:
        self._source = dataset
        self._collate = collate

    def __getattribute__(self, name: str) -> Any:
        # This makes `isinstance(loader.dataset, TheUsersClass)` hold too.
        return type(self._source) if name == "__class__" else super().__getattribute__(name)

    @property
    def dataset(self) -> Any:
        """The one inside a `Subset` or the like, and otherwise the user's dataset itself."""
        return getattr(self._source, "dataset", self._source)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OWN:
            vars(self)[name] = value
        else:
            setattr(self._source, name, value)
        if name != "_reader":
            vars(self).pop("_reader", None)

    def __delattr__(self, name: str) -> None:
        delattr(self._source, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return SeededDataset, (self._source, self._collate), {"_epoch": self._epoch}

    def __repr__(self) -> str:
        return repr(self._source)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        yield from self._source

    def __getitem__(self, index: Any) -> Any:
        return self._source[index]

    def __setitem__(self, index: Any, value: object) -> None:
        self._source[index] = value

    def __getitems__(self, order: Any) -> object:
        if type(order) is not Order:
            if type(order[0]) is not Draw:  # Another loader has been given this dataset.
                return _samples(self._source, order)
            epochs, indices, seeds = zip(*order, strict=True)
            order = Order(epochs[0], [*indices], seeds)
        if order.epoch != self._epoch:  # A persistent worker has its own copy of the dataset.
            self._epoch = order.epoch
            for piece in sources.pieces(self._source):
                sources.tell_epoch(piece, order.epoch)
        if (reader := self._reader) is None:
            reader = self._reader = _Reader(self._source, self._collate)
        return Collated(reader.read(order))


class _Reader:
    """Seeding costs more than a cheap sample does, so only the generators in use are seeded.

    If another turns out to have moved, the batch is loaded again with that one seeded too.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], object]) -> None:
        self._dataset, self._collate = dataset, collate
        self._watch = GlobalsWatch()
        self._used: Hosts | None = None
        """It is `None` until a batch has shown which they are."""

    def read(self, order: Order) -> object:
        if self._collate is default_collate and (batch := _rows(self._dataset, order.indices)):
            return batch
        if self._collate is default_collate and type(self._dataset) in _ONLY_HOLD:
            return default_collate([self._dataset[index] for index in order.indices])
        if self._used is None:
            self._used = self._first_guess()
        while True:
            used = self._used
            self._watch.begin()
            try:
                loaded = self._loaded(order)
            finally:
                moved = self._watch.moved(but=ALL if used is None else used)
                self._watch.undo(moved)
            if used is None or moved == used:
                return loaded
            self._used = _with_torch(moved)

    def _first_guess(self) -> Hosts | None:
        if self._must_be_seeded():
            return ALL
        return NONE if _reads_batches(self._dataset) else None

    def _loaded(self, order: Order) -> object:
        dataset, used = self._dataset, self._used
        if used == NONE:
            return self._collate(_samples(dataset, order.indices))
        if not has_single_samples(dataset):
            seed_globals(order.seeds[0] % 2**32, (), used or ALL)
            return self._collate(_samples(dataset, order.indices))
        if used is None:
            return self._watched(order)
        samples, set_seed = [], seeder(used)
        for index, seed in zip(order.indices, order.seeds, strict=True):
            set_seed(seed % 2**32)
            samples.append(dataset[index])
        return self._collate(samples)

    def _watched(self, order: Order) -> object:
        """The first batch is loaded only once: all are seeded, to see which are used."""
        watch, used = GlobalsWatch(), NONE
        samples: list[object] = []
        for index, seed in zip(order.indices, order.seeds, strict=True):
            used = watch.moved(but=used) if samples else used
            seed_globals(seed % 2**32)
            watch.begin()
            samples.append(self._dataset[index])
        batch = self._collate(samples)
        self._used = _with_torch(watch.moved(but=used))
        return batch

    def _must_be_seeded(self) -> bool:
        """Whether a draw might go unnoticed, or loading a batch twice might change the dataset."""
        roots = [("", self._dataset), ("", self._collate)]
        found = traversal.search(roots, lambda k: k is FunctionType or is_generator_type(k))
        return any(map(is_stateful, sources.pieces(self._dataset))) or any(
            type(each.value) is not FunctionType
            or not _READS_THE_SEED.isdisjoint(code.names_in(each.value.__code__).mentioned)
            for each in found
        )


def _with_torch(used: Hosts) -> Hosts:
    """Seeding it is cheap, and a library may derive its draws from `torch.initial_seed()`."""
    return used._replace(torch=any(used))


def has_single_samples(dataset: object) -> bool:
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


def _reads_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that no subclass's `__getitem__` has overridden."""
    if type(dataset) is Subset:
        return _reads_batches(dataset.dataset)
    for base in type(dataset).__mro__:
        if vars(base).get("__getitems__") or "__getitem__" in vars(base):
            return bool(vars(base).get("__getitems__"))
    return False


def _samples(dataset: Any, indices: list[Any]) -> Any:
    if _reads_batches(dataset):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _rows(dataset: Any, indices: list[Any]) -> list[torch.Tensor] | None:
    """A `TensorDataset`'s batch, also inside subsets, with one call for each tensor."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or any(t.is_sparse for t in dataset.tensors):
        return None
    for chosen in subsets:
        indices = [chosen[index] for index in indices]
    rows = torch.tensor(indices, dtype=torch.int64, device="cpu")
    return [tensor[rows] for tensor in dataset.tensors]
