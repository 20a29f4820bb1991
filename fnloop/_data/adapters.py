"""One way to save and restore the position in other libraries' data.

Each has its own rules for where the state is, and for what a state from the end of a pass means.
None of them is imported here.
"""

import copy
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from fnloop._data.bases import Resumable
from fnloop._state.traversal import reached

B = TypeVar("B")


def adapted(data: Iterable[B]) -> Iterable[B]:
    """The data in the adapter that it needs, if any."""
    if type(data) in (list, tuple, range):
        return data
    adapter = _adapter_for(data)
    return data if adapter is None else adapter(data)


def _adapter_for(data: Any) -> "type[_Adapter] | None":
    if isinstance(data, DataLoader):
        dataset = data.dataset
        if not isinstance(dataset, IterableDataset) or "base_dataloader" in vars(data):
            return None
        if is_from("litdata", data):
            is_mixed = type(dataset).__name__ == "CombinedStreamingDataset" and data.num_workers > 1
            return _ReplayedLitData if is_mixed else _LitData
        if is_from("streaming.base", dataset) and not is_from("torchdata", data):
            return _Mosaic
        is_trusted = isinstance(dataset, Resumable) or is_from("datasets", dataset)
        is_plain = type(data).__iter__ is DataLoader.__iter__ and not data.num_workers
        return _StreamInALoader if is_trusted and is_plain else None
    if is_from("torchdata.nodes", data):
        return _Node if isinstance(data, Iterator) else _NodeLoader
    return _Grain if is_from("grain", data) and isinstance(data, Iterable) else None


def is_from(package: str, value: object) -> bool:
    """Whether the value's class or one of its bases is the package's."""
    return any(str(base.__module__).startswith(f"{package}.") for base in type(value).__mro__)


def streams_in(data: object) -> list[Any]:
    """Those inside torchdata's nodes, which hold them under names of their own."""
    return reached(IterableDataset, data) if is_from("torchdata.nodes", data) else []


def leave_the_pass(data: Iterable[object], *, finished: bool) -> None:
    """After its state has been loaded, have the data's next pass be a new one."""
    if isinstance(data, Resumable):
        data.leave_the_pass(finished=finished)
    elif not finished:
        iter(data)  # Otherwise the next pass would continue this one.


class _Adapter(Resumable):
    source: Any

    def __init__(self, source: object) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(cast("Iterable[Any]", self.source))


class _Grain(_Adapter):
    """Its state is its iterator's. The user may pass that iterator, or what makes it."""

    _iterator: Any = None
    _is_loaded = False

    def __iter__(self) -> Iterator[Any]:
        if not self._is_loaded:
            self._iterator = iter(self.source)
        self._is_loaded = False
        return cast("Iterator[Any]", self._iterator)

    def state_dict(self) -> object:
        iterator = self.source if isinstance(self.source, Iterator) else self._iterator
        return None if iterator is None else cast("Any", iterator).get_state()

    def load_state_dict(self, state: object) -> None:
        self._is_loaded = state is not None
        if self._is_loaded:
            self._iterator = iter(self.source)
            self._iterator.set_state(state)

    def leave_the_pass(self, *, finished: bool) -> None:
        self._is_loaded = False


class _Node(_Adapter):
    """One of torchdata's nodes, which is an iterator."""

    def state_dict(self) -> object:
        return self.source.state_dict()

    def load_state_dict(self, state: object) -> None:
        self.source.reset(state)

    def leave_the_pass(self, *, finished: bool) -> None:
        pass


class _NodeLoader(_Adapter):
    """By itself it would answer a state from a pass's last batch with the whole next pass."""

    _iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        loaded, self._iterator = self._iterator, None
        for stream in streams_in(self.source) if loaded is None else ():
            if is_from("datasets", stream):  # Without set_epoch, it would resume in every pass.
                stream.load_state_dict(None)
        return iter(self.source) if loaded is None else loaded

    def state_dict(self) -> object:
        return self.source.state_dict()

    def load_state_dict(self, state: object) -> None:
        loader = self.source
        restarts, loader.restart_on_stop_iteration = loader.restart_on_stop_iteration, False
        try:
            loader.state_dict()  # The next `iter` then loads nothing, so one more follows.
            iter(loader)
            loader.load_state_dict(state)
            self._iterator = iter(loader)
        finally:
            loader.restart_on_stop_iteration = restarts

    def leave_the_pass(self, *, finished: bool) -> None:
        next(iter(self), None)  # A sampler's node counts only the passes that were read from.


class _StreamInALoader(_Adapter):
    """A loader without workers reads no further than the batch that it gives."""

    def state_dict(self) -> object:
        return self.source.dataset.state_dict()

    def load_state_dict(self, state: object) -> None:
        self.source.dataset.load_state_dict(state)

    def leave_the_pass(self, *, finished: bool) -> None:
        leave_the_pass(self.source.dataset, finished=finished)


class _LazyLoader(_Adapter):
    """A `DataLoader` that may draw its workers' seed only when its first batch is fetched."""

    _is_loaded = False
    _taken = 0
    _saved: Any = None

    def state_dict(self) -> object:
        """Until the loader has begun, it cannot tell the state that it was given."""
        return self._saved if self._saved is not None and not self._taken else self._state()

    def _state(self) -> object:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        is_loaded, self._is_loaded, self._taken = self._is_loaded, False, 0
        generator = self.source.generator
        if is_loaded:  # The saved run has drawn that seed already, so this one draws from a copy.
            generator = (generator or torch.default_generator).clone_state()
        return self._counted(generator)

    def _counted(self, generator: torch.Generator | None) -> Iterator[Any]:
        own, self.source.generator = self.source.generator, generator
        try:
            batches = iter(self.source)
            first = [*islice(batches, 1)]
        finally:
            self.source.generator = own
        self._taken = len(first)
        while first:
            yield first.pop()
        for self._taken, batch in enumerate(batches, 2):
            yield batch
            del batch  # The next one needs its memory.


class _LitData(_LazyLoader):
    """Until a resumed pass has been read to its end, it would begin each pass at that place."""

    def __iter__(self) -> Iterator[Any]:
        self.source.restore = self._is_loaded
        samples = self._saved["num_samples_yielded"] if self._is_loaded else None
        # It counts a short last batch as a whole one, and then refuses its own state.
        if isinstance(samples, int) and samples >= len(self.source) * self.source.batch_size:
            self._is_loaded = False
            return iter(())
        return super().__iter__()

    def _state(self) -> object:
        return self.source.state_dict()

    def load_state_dict(self, state: Any) -> None:
        # Only its workers would learn the epoch, and its next state would have the wrong one.
        self.source.dataset.reset_state_dict()
        self.source.dataset.set_epoch(state["current_epoch"])
        self.source.load_state_dict(copy.deepcopy(state))
        self._saved, self._taken, self._is_loaded = state, 0, bool(state["current_epoch"])

    def leave_the_pass(self, *, finished: bool) -> None:
        self._is_loaded = False


class _ReplayedLitData(_Adapter):
    """With several workers, a mixture's state gives other samples than would have come."""

    asks_for_replay = True

    def set_epoch(self, epoch: int) -> None:
        self.source.current_epoch = epoch


class _Mosaic(_LazyLoader):
    """MosaicML's dataset counts its own epochs, and ignores the state of an earlier one."""

    is_portable = True

    def _state(self) -> object:
        dataset, world = self.source.dataset, sys.modules["streaming.base.world"].World.detect()
        size = self.source.batch_size or dataset.batch_size
        samples = self._taken * size * world.num_ranks // (dataset.replication or 1)
        return dataset.state_dict(samples, False)

    def load_state_dict(self, state: Any) -> None:
        self.source.dataset.load_state_dict(state)
        self.source.dataset.next_epoch = max(state["epoch"], 0)
        self._saved, self._taken, self._is_loaded = state, 0, state["epoch"] >= 0

    def leave_the_pass(self, *, finished: bool) -> None:
        self.source.dataset.next_epoch, self._is_loaded = self._saved["epoch"] + 1, False
