"""The position in the data: passes over it, epochs cut from it, and returning to it later."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, Final, NamedTuple, Protocol, cast

import torch
from torch.utils.data import DataLoader

from fnloop._data import adapters, bases, datasets, skipping, sources
from fnloop._data.changes import DataChanges, OtherData
from fnloop._data.generators import generators_of
from fnloop._data.replay import batch_digest, first_batch_again, replayed
from fnloop._data.row_log import RowLog
from fnloop._data.skipping import SkipSpec
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.protocols import Coordinator
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Phase
from fnloop._language.commands import Request
from fnloop._state.objects.stateful import Stateful
from fnloop._torch.digests import digest
from fnloop._torch.randomness import NO_DRAWS, RandomState, drawn_seed, kept_random_state

_END: Final = object()


class DataState(NamedTuple):
    """The `state_dict` of data that has one."""

    state: object
    number: int
    """The pass that it was taken in or after."""
    finished: bool


class DataPosition(NamedTuple):
    """The latest pass over the data. The position within it follows from the clock."""

    number: int = 0
    """It counts from 1, and is the epoch unless `epoch_length` cuts the data."""
    first_iteration: int = 0
    """The number of batches before it, skipped ones included."""
    random: RandomState | None = None
    """The random state when it began, which decides its order. It is `None` until then."""
    at_set_epoch: RandomState | None = None
    """The random state when `set_epoch` was called."""
    first_batch: int | None = None
    """Its first batch's digest, to tell whether a replay gives the same batches."""
    finished: bool = False
    """Whether the data has said that this pass has no more."""
    ended: bool = False
    """Whether the data has no further pass."""
    data_state: DataState | None = None
    one_shot: object = None
    """The data itself, if it is an iterator, which keeps its own position."""
    inexact: bool = False
    """Whether the data is known to have changed since, and may be shorter."""
    datasets_at_start: Mapping[str, object] = {}
    """The own states of the datasets inside the data, when the pass began."""
    datasets: Mapping[str, object] = {}
    """The same states, now."""
    summary: Mapping[str, Any] | None = None
    """What `DataChanges` compares a resumed run's data with."""
    from_a_file: bool = False
    changes_at_start: object = None
    """All else that the run had changed in the data, when the pass began."""
    changes_at_set_epoch: object = None
    seed: int | None = None
    """The run's, for loaders without their own. Runs of formats 1 and 2 have none."""

    def portable(self) -> "DataPosition":
        """The same, for another process, which has another iterator."""
        return self._replace(one_shot=self.one_shot is not None or None)


class DataSide(Protocol):
    """Follows the attributes and variables that the data can reach."""

    def data_side(self) -> object: ...
    def restore_data_side(self, saved: object) -> None: ...


class DataCursor:
    """The interpreter's `Cursor`. A pass is one iteration over the data, and usually an epoch."""

    def __init__(
        self, data: Iterable[object], epoch_length: int | None, ranks: Coordinator, *, saved: bool
    ) -> None:
        """`saved` says that the run takes checkpoints, which must know more about the data."""
        self.data = data = adapters.adapted(data)
        self.side: DataSide | None = None
        """It is set if the run takes checkpoints."""
        self.is_open = False
        self.inner: DataCursor | None = None
        """The cursor of the run that a handler of this one is running."""
        self.outer: DataCursor | None = None
        self.on_other_data = OtherData()
        self.is_in_doubt = False
        """Whether a rollback may yet undo the latest iteration."""
        self.requests: Sequence[Request] = ()
        self.rows = RowLog()
        self.runs = 0
        """The number of inner runs so far."""
        self._epoch_length, self.ranks = epoch_length, ranks
        self._changes = DataChanges(data) if saved else None
        self._one_shot = sources.is_one_shot(data)
        self._position = DataPosition()
        self._pass: Iterator[object] | None = None
        self._latest_read: tuple[int, bool] | None = None
        """The number of the latest pass that this run has read from, and whether it finished."""
        self._state_now: Callable[[], object] | None = None
        """Gives seekable data's state from the clock, as an evaluation may move the data's own."""
        self._completed = False

    def open(self, run: Run) -> None:
        self._clock, self.specs, self.step = run.clock, run.plans.specs, run.config.step
        self.requests = run.requests
        self.seed, self.is_open = self._seed(run.config.start.position), True
        numbers = frozenset(n for each in run.config.start.rollbacks for n in each.skipped)
        self._rolled_back = [SkipSpec(numbers)] if numbers else []
        if isinstance(start := run.config.start.position, DataPosition):
            self._position = start
            if not self._epoch_length:
                run.clock.epoch_skips = sum(n > start.first_iteration for n in run.clock.skipped)
            skipping.refuse_those_passed(self._skips(), run.clock.batches, {*run.clock.skipped})
            self.seek(in_epoch=run.phase is Phase.IN_EPOCH)
            self._position = self._position._replace(from_a_file=False)
        elif self._changes and (holder := sources.stateful(self.data)) is not None:
            self._note_the_first_state(holder)

    def _seed(self, start: object) -> int | None:
        """It follows the global generator, but draws nothing, so that the step's draws stay."""
        if isinstance(start, DataPosition):
            return start.seed
        if self.outer and self.outer.is_open and self.outer.seed is None:
            return None
        if self.outer and self.outer.is_open and not torch.is_grad_enabled():
            return digest(self.outer.seed)  # Each evaluation has the same, so that scores compare.
        return self.ranks.gather(digest(torch.get_rng_state()))[0]

    def _note_the_first_state(self, holder: Stateful) -> None:
        """A rollback to the start needs it. A loader begins each pass anew by itself."""
        if not isinstance(holder, DataLoader):
            first = DataState(copy.deepcopy(holder.state_dict()), 0, finished=True)
            self._position = self._position._replace(data_state=first)

    def clocks(self) -> list[RunClock]:
        """This run's clock, and those of the runs inside it. Any thread may call this."""
        inner = self.inner
        return [self._clock, *(inner.clocks() if inner and inner.is_open else [])]

    def begin_epoch(self) -> None:
        if not self._is_continuous() or self._position.random is None:
            self._begin_pass()

    def length(self) -> int | None:
        return self._epoch_length or sources.length_of(self.data)

    def batches(self) -> Iterator[object]:
        length = self._epoch_length
        batches = chain.from_iterable(self._passes()) if length else self._current()
        if skips := self._skips():
            where = (self._clock, self.ranks)
            batches = skipping.without_skipped(batches, skips, *where, in_the_length=not length)
        return islice(batches, max(length - self._clock.epoch_iteration, 0)) if length else batches

    def _skips(self) -> list[SkipSpec]:
        return self._rolled_back + [each for each in self.specs if type(each) is SkipSpec]

    def ran_out(self) -> None:
        if not self._clock.batches:
            raise sources.no_batches()
        if self._fell_short() or (self._one_shot and not self._epoch_length):
            self._position = self._position._replace(ended=True)

    def is_exhausted(self, *, at_limit: bool) -> bool:
        return self._position.ended and (not at_limit or self._fell_short())

    def _fell_short(self) -> bool:
        """Whether the epoch has had no batch, or fewer than `epoch_length`."""
        return self._clock.epoch_batches < (self._epoch_length or 1)

    def is_used_up(self) -> bool:
        # Asking once more lets the loader finish its pass, which draws random numbers.
        return bool(self._epoch_length) or next(self._current(), _END) is _END

    def set_epoch_again(self, only: set[int] | None = None) -> None:
        """Repeat `set_epoch` with the same random draws, on all pieces or those with these ids."""
        if (at_set_epoch := self._position.at_set_epoch) is not None:
            at_set_epoch.restore(generators_of(self.data))
        for piece in sources.pieces(self.data) if self._position.number else ():
            if only is None or id(piece) in only:
                sources.tell_epoch(piece, self._position.number - 1)

    def finish(self) -> None:
        # The position is fixed now, as a last evaluation may yet read the same data.
        if self._latest_read == (self._position.number, False):
            self._position, self._latest_read = self._place(), None
        self._completed = True

    def close(self) -> None:
        orderings = (p for p in sources.pieces(self.data) if isinstance(p, bases.Ordering))
        if self.is_open and self.seed is not None and any(p.seed is None for p in orderings):
            drawn_seed()  # The next run then has another seed, even if the step draws nothing.
        self.is_open = False
        self._pass = None  # This lets a loader's workers go, even if a traceback keeps the run.

    def position(self) -> DataPosition:
        position = self._place()._replace(seed=self.seed)
        if self._changes is None:
            return position
        states = datasets.states_of(self.data)
        return position._replace(datasets=states, summary=self._changes.state())

    def _place(self) -> DataPosition:
        if self._completed and self._position.ended:  # A run that continues begins a new pass.
            return DataPosition(self._position.number, self._clock.batches)
        position = self._position
        if self._latest_read is None:  # Asking a loader for its state would begin a pass.
            return position
        number, finished = self._latest_read
        if number == position.number:
            finished = finished or sources.is_drained(self.data)
            position = position._replace(finished=finished)
        elif sources.varies(self.data):
            return position
        holder = sources.stateful(self.data)
        if holder is None:
            return position
        following = self._state_now if not finished else None
        state = following() if following else copy.deepcopy(holder.state_dict())
        return position._replace(data_state=DataState(state, number, finished))

    def forget_iterator(self) -> None:
        """After a failed fetch the data's own state cannot be trusted, but a replay can."""
        position = self.position()
        data_state = position.data_state if self._state_now else None
        self._pass = self._latest_read = None
        self._position = self._position._replace(
            data_state=data_state, finished=False, datasets=position.datasets
        )
        sources.drop_workers(self.data)

    def seek(self, *, in_epoch: bool) -> None:
        """Bring the data to the position: through its own state if it has one, else by replay."""
        position, data = self._position, self.data
        if not position.number:
            datasets.load_states(data, position.datasets)
            if position.data_state and (holder := sources.stateful(data)) is not None:
                holder.load_state_dict(copy.deepcopy(position.data_state.state))
            return
        goes_on = position.random is not None and (in_epoch or self._is_continuous())
        with kept_random_state(generators_of(data)):
            # Without a record of the changes, what `set_epoch` and a replay do must stay.
            is_recorded = position.changes_at_start or position.changes_at_set_epoch
            now = self.side.data_side() if self.side and is_recorded else None
            at_start = (
                position.changes_at_start if goes_on and not self._keeps_its_place() else None
            )
            rewind = partial(self._rewind, at_start or now, goes_on=goes_on)
            rewind()
            differs = self._check_the_data(rewind, goes_on=goes_on)
            if goes_on and self._keeps_its_place():
                self._read(iter(data))
            elif position.data_state and (holder := sources.stateful(data)) is not None:
                # `fl.loader` draws its order again, from the sampler as it was when the pass began.
                if not isinstance(holder, bases.Seekable):
                    self._restore(now)
                    now = None
                self._load_state(holder, position.data_state, goes_on=goes_on)
            elif goes_on and position.random is not None:
                seen = self._clock.batches - position.first_iteration
                first = None if differs else position.first_batch
                known = (position.random, seen, first, not position.inexact)
                again = partial(replayed, data, rewind, *known, self.on_other_data)
                self._read(iter(()) if position.finished else again())
            self._restore(now)
            datasets.load_states(data, position.datasets, streams=not goes_on or position.finished)

    def _restore(self, changes: object) -> None:
        if self.side and changes:
            self.side.restore_data_side(changes)

    def _rewind(self, changes: object, *, goes_on: bool) -> None:
        """Bring the data to the start of the pass."""
        position = self._position
        states = position.datasets_at_start if position.random else position.datasets
        self._restore(position.changes_at_set_epoch or changes)
        datasets.load_states(self.data, states, streams=False)  # set_epoch may depend on them.
        self.set_epoch_again()
        self._restore(changes)
        datasets.load_states(self.data, states, streams=goes_on and not position.finished)

    def _check_the_data(self, rewind: Callable[[], None], *, goes_on: bool) -> bool:
        position = self._position
        if not (self._changes and position.summary and position.from_a_file) or position.inexact:
            return False

        def first_batch_differs() -> bool | None:
            if position.random is None or position.first_batch is None:
                return None
            if goes_on and not position.finished and sources.stateful(self.data) is None:
                return False  # The replay compares it.
            if (again := first_batch_again(self.data, position.random)) is None:
                return None
            rewind()
            if again == position.first_batch:
                return False
            is_noisy = first_batch_again(self.data, position.random) != again
            rewind()
            return None if is_noisy else True

        is_restored = position.changes_at_start is not None or position.random is None
        if why := self._changes.resume(
            position.summary, first_batch_differs, is_restored=is_restored
        ):
            self.on_other_data(why, may_be_unseeded=True)
        return bool(why)

    def _load_state(self, holder: Stateful, data_state: DataState, *, goes_on: bool) -> None:
        if not isinstance(holder, bases.Seekable) or (goes_on and not data_state.finished):
            if goes_on and self._position.random is not None:
                # torch's samplers have no state, and draw the pass's order again.
                self._position.random.restore(generators_of(self.data))
            holder.load_state_dict(copy.deepcopy(data_state.state))
            holder.state_dict()  # torchdata's loader loads only now, drawing random numbers.
        if data_state.finished or not goes_on:
            adapters.leave_the_pass(cast("Iterable[object]", holder), finished=data_state.finished)
        if goes_on:
            batches = iter(() if data_state.finished else self.data)
            self._read(batches, finished=data_state.finished)
        elif data_state.number != self._position.number:
            self.set_epoch_again()

    def _is_continuous(self) -> bool:
        return bool(self._epoch_length) or (self._one_shot and self._position.one_shot is not None)

    def _keeps_its_place(self) -> bool:
        stream = sources.root(self.data)
        begun = inspect.isgenerator(stream) and inspect.getgeneratorstate(stream) != "GEN_CREATED"
        return self._one_shot and (begun or self._position.one_shot is stream)

    def _begin_pass(self) -> None:
        varies = sources.varies(self.data)
        at_set_epoch = None
        if sources.hears_epochs(self.data):
            at_set_epoch = RandomState.capture(None if varies else generators_of(self.data))
        self._position = DataPosition(
            self._position.number + 1,
            self._clock.batches,
            at_set_epoch=at_set_epoch,
            changes_at_set_epoch=at_set_epoch and self.side and self.side.data_side(),
            data_state=None if varies else self._position.data_state,
        )
        self._pass = self._state_now = None
        for piece in sources.pieces(self.data):
            sources.tell_epoch(piece, self._position.number - 1)
        if self._changes:
            self._changes.begin_pass()

    def _passes(self) -> Iterator[Iterator[object]]:
        yield self._current()
        while not self._one_shot and self._clock.batches > self._position.first_iteration:
            self._begin_pass()
            yield self._current()

    def _current(self) -> Iterator[object]:
        if self._pass is not None:
            return self._pass
        if not (fixed := type(self.data) in sources.FIXED):
            sources.forget_passes(self.data)
        random = NO_DRAWS if fixed else RandomState.capture(generators_of(self.data))
        self._position = self._position._replace(random=random)
        if self._changes is None:
            return self._read(iter(self.data))
        states = datasets.states_of(self.data)
        changes = self.side and self.side.data_side()
        self._position = self._position._replace(datasets_at_start=states, changes_at_start=changes)
        self._changes.before_first_batch()
        batches = iter(self.data)
        return self._read(
            chain(map(partial(self._noted, self._changes), islice(batches, 1)), batches)
        )

    def _noted(self, changes: DataChanges, batch: object) -> object:
        changes.after_first_batch()
        self._position = self._position._replace(first_batch=batch_digest(batch, self.data))
        return batch

    def _read(self, batches: Iterator[object], *, finished: bool = False) -> Iterator[object]:
        if self._one_shot:
            self._position = self._position._replace(one_shot=sources.root(self.data))
        self._latest_read = (self._position.number, finished or self._position.finished)
        holder, clock, self._state_now = sources.stateful(self.data), self._clock, None
        if isinstance(holder, bases.Seekable) and not self._latest_read[1]:
            state_after, begun = holder.state_after, clock.batches
            each = sources.batches_per_item(self.data)
            self._state_now = lambda: state_after((clock.batches - begun) * each)
            if holder.rows_of:
                self.rows.begin(begun, each, holder.rows_of)
        self._pass = chain(batches, self._noting_the_end())
        return self._pass

    def _noting_the_end(self) -> Iterator[object]:
        self._latest_read = (self._position.number, True)
        yield from ()
