"""The position in the data: passes over it, epochs cut from it, and finding the place again."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Final, NamedTuple

import attrs

from fnloop._data import sources
from fnloop._data.replay import batch_digest, replayed
from fnloop._interpreter.clock import RunClock
from fnloop._torch.randomness import NO_DRAWS, RandomState, kept_random_state
from fnloop._torch.stateful import Stateful

_END: Final = object()


class Bookmark(NamedTuple):
    """The `state_dict` of data that has one."""

    state: object
    number: int
    """The pass that it was taken in or after."""
    finished: bool


@attrs.frozen(eq=False)
class Position:
    """The latest pass over the data. The place within it follows from the clock."""

    number: int = 0
    """From 1. It is the epoch, unless `epoch_length` cuts the data."""
    first_iteration: int = 0
    """The number of iterations before it."""
    random: RandomState | None = None
    """The state that ordered it; `None` until it is begun."""
    made_with: RandomState | None = None
    """The state in which the data was told its epoch."""
    first_batch: int | None = None
    """A digest, to tell whether a replay gives the same batches."""
    finished: bool = False
    """Whether the data has said that this pass has no more."""
    ended: bool = False
    """Whether it was the last that the data has."""
    bookmark: Bookmark | None = None
    one_shot: object = None
    """The data itself, if it keeps its own place."""
    inexact: bool = False
    """Whether the data is known to have changed since, and may be shorter."""


class DataCursor:
    def __init__(
        self, data: Iterable[object], epoch_length: int | None, odometer: RunClock, start: Position
    ) -> None:
        self._data = data
        self._cut = epoch_length
        self._odometer = odometer
        self._one_shot = sources.is_one_shot(data)
        self._pass: Iterator[object] | None = None
        self._latest_read: tuple[int, bool] | None = None
        """The number of the latest pass that this run has read from, and whether it finished."""
        self._state_now: Callable[[], object] | None = None
        """For seekable data, whose state follows from the clock, whatever else reads it."""
        self.position = start
        self.notes_first_batches = False

    def begin_epoch(self) -> int | None:
        """Make ready for the next epoch, and return its length if that is known."""
        if not self._is_continuous() or self.position.random is None:
            self._turn()
        return self.length()

    def length(self) -> int | None:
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

    def is_used_up(self) -> bool:
        """For an epoch that has reached its known length: whether the data agrees."""
        # Asking once more lets the loader finish its pass, which draws random numbers.
        return bool(self._cut) or next(self._current(), _END) is _END

    def allow_more(self) -> None:
        """Have a later run begin a new pass, if this one used its data up."""
        if self.position.ended:
            self.position = Position(self.position.number, self._odometer.iteration)
            self._pass = self._latest_read = None

    def retell_epoch(self, only: set[int] | None = None) -> None:
        """Call `set_epoch` again, with the same draws: on all pieces, or on those of these ids."""
        if (made_with := self.position.made_with) is not None:
            generators = sources.generators_of(self._data)  # set_epoch itself may make some.
            made_with.restore(generators if len(generators) == len(made_with.private) else ())
        for piece in sources.pieces(self._data) if self.position.number else ():
            if only is None or id(piece) in only:
                sources.tell_epoch(piece, self.position.number - 1)

    def hold_place(self) -> None:
        """For a run that ends inside a pass: an evaluation may yet read the same data."""
        if self._latest_read == (self.position.number, False):
            self.position, self._latest_read = self.place(), None

    def close(self) -> None:
        self._pass = None  # Lets a loader's workers go, even if a traceback keeps the run.

    def place(self) -> Position:
        """The position, with all that another run needs to find it again."""
        position = self.position
        if self._latest_read is None:  # Asking a loader for its state would begin a pass.
            return position
        number, finished = self._latest_read
        if number == position.number:
            finished = finished or sources.is_drained(self._data)
            position = attrs.evolve(position, finished=finished)
        elif sources.varies(self._data):
            return position
        holder = sources.stateful(self._data)
        if holder is None:
            return position
        following = self._state_now if not finished else None
        state = following() if following else copy.deepcopy(holder.state_dict())
        return attrs.evolve(position, bookmark=Bookmark(state, number, finished))

    def lose_place(self) -> None:
        """After a failed fetch the data's own state cannot be trusted, but a replay can."""
        bookmark = self.place().bookmark if self._state_now else None
        self._pass = self._latest_read = None
        self.position = attrs.evolve(self.position, bookmark=bookmark, finished=False)
        sources.drop_workers(self._data)

    def find_place(self, *, in_epoch: bool) -> None:
        """Bring the data to where the run that this one carries on had it."""
        position, data = self.position, self._data
        if not position.number:
            return
        goes_on = position.random is not None and (in_epoch or self._is_continuous())
        with kept_random_state(sources.generators_of(data)):
            self.retell_epoch()
            if goes_on and self._keeps_its_place():
                self._read(iter(data))
            elif position.bookmark and (holder := sources.stateful(data)) is not None:
                self._follow(holder, position.bookmark, goes_on=goes_on)
            elif goes_on and position.random is not None:
                seen = self._odometer.iteration - position.first_iteration
                known = (position.random, seen, position.first_batch, not position.inexact)
                self._read(
                    iter(()) if position.finished else replayed(data, self.retell_epoch, *known)
                )

    def _follow(self, holder: Stateful, bookmark: Bookmark, *, goes_on: bool) -> None:
        if not isinstance(holder, sources.Seekable) or (goes_on and not bookmark.finished):
            if goes_on and self.position.random is not None:
                # torch's samplers have no state, and draw the pass's order again.
                self.position.random.restore(sources.generators_of(self._data))
            holder.load_state_dict(copy.deepcopy(bookmark.state))
            holder.state_dict()  # torchdata's loader loads only now, drawing random numbers.
        # Also for a pass that was left unfinished, which the next must not take up.
        batches = iter(()) if bookmark.finished else iter(self._data)
        if goes_on:
            self._read(batches, finished=bookmark.finished)
        elif bookmark.number != self.position.number:
            self.retell_epoch()

    def _is_continuous(self) -> bool:
        return bool(self._cut) or (self._one_shot and self.position.one_shot is not None)

    def _keeps_its_place(self) -> bool:
        stream = sources.root(self._data)
        begun = inspect.isgenerator(stream) and inspect.getgeneratorstate(stream) != "GEN_CREATED"
        return self._one_shot and (begun or self.position.one_shot is stream)

    def _turn(self) -> None:
        varies = sources.varies(self._data)
        made_with = None
        if sources.hears_epochs(self._data):
            made_with = RandomState.capture(() if varies else sources.generators_of(self._data))
        self.position = Position(
            self.position.number + 1,
            self._odometer.iteration,
            made_with=made_with,
            bookmark=None if varies else self.position.bookmark,
        )
        self._pass = self._state_now = None
        for piece in sources.pieces(self._data):
            sources.tell_epoch(piece, self.position.number - 1)

    def _passes(self) -> Iterator[Iterator[object]]:
        yield self._current()
        while not self._one_shot and self._odometer.iteration > self.position.first_iteration:
            self._turn()
            yield self._current()

    def _current(self) -> Iterator[object]:
        if self._pass is not None:
            return self._pass
        fixed = type(self._data) in sources.FIXED
        random = NO_DRAWS if fixed else RandomState.capture(sources.generators_of(self._data))
        self.position = attrs.evolve(self.position, random=random)
        batches = iter(self._data)
        if self.notes_first_batches and sources.stateful(self._data) is None:
            batches = chain(map(self._noted, islice(batches, 1)), batches)
        return self._read(batches)

    def _noted(self, batch: object) -> object:
        self.position = attrs.evolve(self.position, first_batch=batch_digest(batch, self._data))
        return batch

    def _read(self, batches: Iterator[object], *, finished: bool = False) -> Iterator[object]:
        if self._one_shot:
            self.position = attrs.evolve(self.position, one_shot=sources.root(self._data))
        self._latest_read = (self.position.number, finished or self.position.finished)
        holder, odometer, self._state_now = sources.stateful(self._data), self._odometer, None
        if isinstance(holder, sources.Seekable) and not self._latest_read[1]:
            state_after, begun = holder.state_after, odometer.iteration
            each = sources.batches_per_item(self._data)
            self._state_now = lambda: state_after((odometer.iteration - begun) * each)
        self._pass = chain(batches, self._noting_the_end())
        return self._pass

    def _noting_the_end(self) -> Iterator[object]:
        self._latest_read = (self.position.number, True)
        yield from ()
