"""Wrappers of the data: grouping its batches, changing it by epoch, and asking for a replay."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from fnloop import _arguments as arguments
from fnloop._data import bases, sources
from fnloop._data.adapters import adapted
from fnloop._language.groups import Group
from fnloop._state.traversal import reached

B = TypeVar("B")


def grouped(data: Iterable[B], n: int) -> Iterable[Group[B]]:
    """The batches in groups of `n`, for `train_step` to accumulate. The last may be shorter.

    Returns:
        Data for `Loop.run`, whose items are `Group`s.

    Raises:
        TypeError: The data is grouped already.

    Example:
        >>> [list(group) for group in fl.grouped(range(5), 2)]
        [[0, 1], [2, 3], [4]]
    """
    example = "fl.grouped(loader, 4)"
    sources.require_iterable(data, example)
    if sources.global_batch_size(data):
        raise TypeError("With global_batch_size, the loader yields groups itself. Drop fl.grouped.")
    if isinstance(data, _Grouped):
        raise TypeError("The data is grouped already. Group it once, by the product of the two.")
    return _Grouped(adapted(data), arguments.whole(n, "The size of a group", example))


def epochwise(data_for: Callable[[int], Iterable[B]]) -> Iterable[B]:
    """Data that is `data_for(epoch)` in each epoch. Epochs count from 1, as in a moment.

    Example:
        >>> fl.Loop(abs).run(fl.epochwise(lambda epoch: range(epoch)), epochs=3).iteration
        6
    """
    example = "fl.epochwise(lambda epoch: small if epoch <= 3 else large)"
    arguments.function(data_for, "The argument of epochwise()", ("epoch",), example)
    return _Epochwise(data_for)


def replayed(data: Iterable[B]) -> Iterable[B]:
    """The same data, which resumes by reading its pass again, whatever `state_dict` it has.

    Use it where that state loses samples, as one that leaves out a shuffle buffer does.

    Example:
        >>> [*fl.replayed(range(3))]
        [0, 1, 2]
    """
    sources.require_iterable(data, "fl.replayed(stream)")
    return _Replayed(data)


class _Replayed(bases.Wrapper, Generic[B]):
    source: Iterable[B]
    asks_for_replay = True

    def __init__(self, source: Iterable[B]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[B]:
        return iter(self.source)


class _Grouped(bases.Wrapper, Generic[B]):
    source: Iterable[B]

    def __init__(self, source: Iterable[B], n: int) -> None:
        self.source = source
        self.batches_per_item = n

    def __iter__(self) -> Iterator[Group[B]]:
        self.drained = False
        return self._groups(iter(self.source))

    def _groups(self, batches: Iterator[B]) -> Iterator[Group[B]]:
        while not self.drained:
            group = Group(islice(batches, self.batches_per_item))
            self.drained = len(group) < self.batches_per_item
            if group:
                yield group
            del group  # The next one needs its memory.


class _Epochwise(bases.Wrapper, Generic[B]):
    source: Iterable[B] | None = None
    varies_by_epoch = True

    def __init__(self, data_for: Callable[[int], Iterable[B]]) -> None:
        self._data_for = data_for

    def set_epoch(self, epoch: int) -> None:
        # The function may hide a loader in its result, as zip does.
        for loader in reached(bases.Seekable, self._data_for):
            sources.tell_epoch(loader, epoch)
        self.source = None  # The function must not find the last epoch's data here.
        self.source = self._of(epoch + 1)

    def _of(self, epoch: int) -> Iterable[B]:
        data = self._data_for(epoch)
        sources.require_iterable(data, "fl.epochwise(lambda epoch: DataLoader(dataset))")
        return adapted(data)

    def __iter__(self) -> Iterator[B]:
        return iter(self._of(1) if self.source is None else self.source)
