"""An endless iterator over a second source of data, which resumes with the run."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar, cast

import attrs

from fnloop._data import replay, sources
from fnloop._data.adapters import adapted, leave_the_pass
from fnloop._data.generators import generators_of
from fnloop._data.sharing import on_other_data
from fnloop._state.baseline import kept
from fnloop._torch.randomness import RandomState, kept_random_state

B = TypeVar("B")


def cycle(data: Iterable[B]) -> Iterator[B]:
    """An endless iterator over the data, for a step that draws from a second loader.

    Each pass is a new epoch, with `set_epoch` and a new order. A checkpoint has its position, so it
    resumes as the run's own data does.

    Raises:
        ValueError: The data can be read only once, or is empty.

    Example:
        >>> unlabelled = fl.cycle([1, 2])
        >>> [next(unlabelled) for _ in range(3)]
        [1, 2, 1]
    """
    sources.require_iterable(data, "fl.cycle(loader)")
    if sources.is_one_shot(data):
        raise ValueError(
            "fl.cycle reads its data again for each pass, but this can be read only once. Pass the "
            "loader itself, as in fl.cycle(loader)."
        )
    return _Cycle(adapted(data))


class _Cycle(Generic[B]):
    def __init__(self, source: Iterable[B]) -> None:
        self.source = source
        self._place: dict[str, Any] = {"pass": 0, "taken": 0, "random": None}
        self._batches: Iterator[Any] | None = iter(())
        """It is `None` until the position that was loaded has been found."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> B:
        if self._batches is None:
            self._batches = self._seek()
        try:
            batch: B = next(self._batches)
        except StopIteration:
            random = RandomState.capture(generators_of(self.source))
            self._place = {"pass": self._place["pass"] + 1, "taken": 0}
            self._place["random"] = attrs.asdict(random, recurse=False)
            self._announce()
            self._batches = iter(self.source)
            try:
                batch = next(self._batches)
            except StopIteration:
                raise sources.no_batches() from None
        self._place["taken"] += 1
        return batch

    def _announce(self) -> None:
        for piece in sources.pieces(self.source):
            sources.tell_epoch(piece, self._place["pass"] - 1)

    def _seek(self) -> Iterator[Any]:
        """Finding the position changes nothing else, as all else has been restored already."""
        data, place = self.source, self._place
        if not place["pass"]:
            return iter(())
        with kept_random_state(generators_of(data)):
            RandomState(**place["random"]).restore(generators_of(data))
            if (holder := sources.stateful(data)) is not None and "own" in place:
                self._announce()
                holder.load_state_dict(place.pop("own"))
                if place["taken"] != sources.length_of(data):
                    return iter(data)
                leave_the_pass(cast("Iterable[B]", holder), finished=True)
                return iter(())
            with kept(data):
                self._announce()
                random = RandomState.capture(generators_of(data))
                known = (random, place["taken"], None, True, on_other_data())
                return replay.replayed(data, self._announce, *known)

    def state_dict(self) -> dict[str, object]:
        holder, place = sources.stateful(self.source), dict(self._place)
        if holder is not None and place["pass"] and self._batches is not None:
            place["own"] = copy.deepcopy(holder.state_dict())
        return place

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._place, self._batches = dict(state), None
