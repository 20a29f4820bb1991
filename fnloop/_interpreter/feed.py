"""The position in the data: passes over it, epochs cut from it, and finding the place again."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Final

import attrs

from fnloop._interpreter.odometer import Odometer
from fnloop._support import sources
from fnloop._support.randomness import RandomState, kept_random_state

_END: Final = object()


@attrs.frozen(eq=False)
class Position:
    """The latest pass over the data. The place within it follows from the clock."""

    number: int = 0
    """From 1. It is the epoch, unless `epoch_length` cuts the data."""
    first_iteration: int = 0
    """The number of iterations before it."""
    random: RandomState | None = None
    """The state that ordered it; `None` until it is begun."""
    one_shot: object = None
    """The data itself, if it keeps its own place."""
    ended: bool = False
    """Whether it was the last that the data has."""


class Feed:
    def __init__(
        self, data: Iterable[object], epoch_length: int | None, odometer: Odometer, start: Position
    ) -> None:
        self._data = data
        self._cut = epoch_length
        self._odometer = odometer
        self._one_shot = sources.is_one_shot(data)
        self._pass: Iterator[object] | None = None
        self.position = start
        if start.number:
            sources.set_epoch(data, start.number - 1)

    def begin_epoch(self) -> int | None:
        """Make ready for the next epoch, and return its length if that is known."""
        continuous = self._cut or (self._one_shot and self.position.one_shot is not None)
        if not continuous or self.position.random is None:
            self._turn()
        return self._cut or sources.length_of(self._data)

    def batches(self) -> Iterator[object]:
        """The rest of this epoch."""
        if self._cut is None:
            return self._current()
        rest = self._cut - self._odometer.epoch_iteration
        return islice(chain.from_iterable(self._passes()), max(rest, 0))

    def ran_dry(self) -> None:
        """`batches` ended by itself. Work out whether another epoch can follow."""
        if not self._odometer.iteration:
            raise sources.no_batches()
        if self.fell_short() or (self._one_shot and not self._cut):
            self.position = attrs.evolve(self.position, ended=True)

    def fell_short(self) -> bool:
        """Whether the epoch has had no batch, or fewer than `epoch_length`."""
        return self._odometer.epoch_iteration < (self._cut or 1)

    def just_ended(self) -> bool:
        """Whether the epoch's known length has been reached, and the data agrees."""
        if self._odometer.epoch_iteration != self._odometer.frame.epoch_length:
            return False
        # Asking once more lets the loader finish its pass, which draws random numbers.
        return bool(self._cut) or next(self._current(), _END) is _END

    def allow_more(self) -> None:
        """Have a later run begin a new pass, if this one used its data up."""
        if self.position.ended:
            self.position = Position(self.position.number, self._odometer.iteration)

    def close(self) -> None:
        self._pass = None  # Lets a loader's workers go, even if a traceback keeps the run.

    def _turn(self) -> None:
        self.position = Position(self.position.number + 1, self._odometer.iteration)
        self._pass = None
        sources.set_epoch(self._data, self.position.number - 1)

    def _passes(self) -> Iterator[Iterator[object]]:
        yield self._current()
        while not self._one_shot and self._odometer.iteration > self.position.first_iteration:
            self._turn()
            yield self._current()

    def _current(self) -> Iterator[object]:
        if self._pass is None:
            generators = sources.generators_of(self._data)
            if self.position.random is None:
                self.position = attrs.evolve(self.position, random=RandomState.capture(generators))
                self._pass = iter(self._data)
            elif self.position.one_shot is self._data:
                self._pass = iter(self._data)
            else:
                self._pass = self._replay(self.position.random)
            if self._one_shot:
                self.position = attrs.evolve(self.position, one_shot=self._data)
        return self._pass

    def _replay(self, at_start: RandomState) -> Iterator[object]:
        """Begin the pass as it was begun before, and skip what has been seen."""
        seen = self._odometer.iteration - self.position.first_iteration
        generators = sources.generators_of(self._data)
        with kept_random_state(generators):
            at_start.restore(generators)
            batches = iter(self._data)
            found = sum(1 for _ in islice(batches, seen))
        if found < seen:
            raise ValueError(
                f"The run to carry on had taken {seen} batches from its data, but this data has "
                f"only {found}. Pass the same data, or drop start= to begin anew."
            )
        return batches
