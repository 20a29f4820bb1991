"""The loop itself: from batch to batch, for as long as nothing needs the run's attention."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice

from fnloop._checkpoint.signals import Watch
from fnloop._data import sources
from fnloop._data.cursor import DataCursor
from fnloop._distributed.coordinator import RankCoordinator
from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.config import RunConfig, limit_reached
from fnloop._interpreter.dispatch import Dispatcher
from fnloop._interpreter.errors import note
from fnloop._interpreter.snapshot import Phase
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, BeforeStep


class Stepper:
    def __init__(
        self,
        job: RunConfig,
        odometer: RunClock,
        switchboard: EventBus,
        dispatcher: Dispatcher,
        feed: DataCursor,
        team: RankCoordinator,
    ) -> None:
        self._job = job
        self._odometer = odometer
        self._switchboard = switchboard
        self._dispatcher = dispatcher
        self._feed = feed
        self._team = team
        step = job.step_with(odometer.clock)
        self._step = (
            step
            if odometer.frame.setting.world_size == 1
            else lambda batch: team.count(step(batch))
        )
        self._during_keys: list[object] = []
        self._left_for_a_signal = False

    def iterate(self, *, may_leave: bool) -> Phase:
        """Take steps, until the epoch ends, a limit is reached or a handler interrupts.

        Args:
            may_leave: Whether a signal ends this run, rather than one that it is part of.
        """
        odometer, switchboard, fire = self._odometer, self._switchboard, self._dispatcher.fire
        started, around, completed = switchboard.started, switchboard.around, switchboard.completed
        step = self._dispatcher.observing.step(self._step)
        iteration = odometer.iteration
        for batch in self._batches(may_leave):
            odometer.iteration = iteration = iteration + 1
            if iteration >= started.due:
                fire(
                    started,
                    iteration,
                    odometer.moment(BeforeStep, started.event, (batch, odometer.size)),
                )
            try:
                output = step(batch) if iteration < around.due else self._step_within(batch)
            except BaseException as error:
                note(error, f"raised in the step, at {odometer.place()}")
                raise
            if iteration >= completed.due:
                fire(
                    completed,
                    iteration,
                    odometer.moment(AfterStep, completed.event, (batch, odometer.size, output)),
                )
                if switchboard.interrupted:
                    self._forget_durings()
                    return Phase.IN_EPOCH
            del output  # It may hold a graph, and the next step needs that memory.
        return self._after_the_last_batch()

    def just_ended(self) -> bool:
        """Whether the epoch's known length has been reached."""
        if self._odometer.epoch_iteration != self._odometer.frame.epoch_length:
            return False
        # The length that ranks have agreed on holds, even where there is more data.
        return self._feed.is_used_up() or self._team.in_step

    def _after_the_last_batch(self) -> Phase:
        clock = self._odometer.clock()
        if self._left_for_a_signal or limit_reached(self._job.limits, clock, in_epoch=True):
            return Phase.IN_EPOCH
        if self._team.evaluating:  # This rank may have had no batch at all.
            return Phase.EPOCH_OVER
        self._feed.ran_dry()
        return Phase.EPOCH_OVER if clock.epoch_iteration else Phase.BETWEEN_EPOCHS

    def _batches(self, may_leave: bool) -> Iterator[object]:
        batches = self._feed.batches()
        if Watch.current is not None:
            batches = self._outliving_workers(batches, may_leave and not self._team.in_step)
        batches = self._dispatcher.observing.batches(batches)
        limits = self._job.limits
        if limits.iterations is not None:
            batches = islice(batches, limits.iterations - self._odometer.iteration)
        if self._team.in_step:
            self._switchboard.interrupt()  # Each boundary may be a meeting.
            batches = self._team.next_batch(batches)
        elif self._odometer.samples is not None:
            batches = self._counted(batches, limits.samples)
        elif type(self._job.data) in sources.FIXED:  # Nothing can raise.
            return batches
        return self._noting_errors(batches)

    def _noting_errors(self, batches: Iterable[object]) -> Iterator[object]:
        try:
            for batch in batches:  # noqa: UP028 - yield from would close them with this
                yield batch
        except Exception as error:
            note(error, f"raised while fetching or sizing the batch after {self._odometer.place()}")
            raise

    def _counted(self, batches: Iterable[object], limit: int | None) -> Iterator[object]:
        odometer, size_of, last = self._odometer, self._job.size_of, limit or float("inf")
        samples = odometer.samples or 0
        for batch in batches:
            odometer.size = size = size_of(batch)
            odometer.samples = samples = samples + size
            if samples >= last:
                self._switchboard.interrupt()
            yield batch

    def _outliving_workers(self, batches: Iterator[object], leave: bool) -> Iterator[object]:
        """A signal to the whole process group kills a loader's workers, perhaps in mid-fetch."""
        try:
            for batch in batches:
                yield batch
        except Exception:
            watch = Watch.current
            if not (watch and watch.received and sources.has_workers(self._job.data)):
                raise
            self._feed.lose_place()
            self._left_for_a_signal = leave
            if not leave:  # An evaluation or the other ranks need these batches first.
                self._feed.find_place(in_epoch=True)
                watch.ignore_dead_workers()
                for batch in self._feed.batches():
                    yield batch

    def _step_within(self, batch: object) -> object:
        """The step, inside the `during` plans that chose it."""
        moment = self._odometer.moment(
            BeforeStep, Events.ITERATION_STARTED, (batch, self._odometer.size)
        )
        with ExitStack() as stack:
            self._during_keys = self._dispatcher.enter_durings(stack, moment)
            if self._during_keys:
                self._switchboard.interrupt()  # So that their values end with this iteration.
            # An observer may have joined since this iteration began.
            return self._dispatcher.observing.step(self._step)(batch)

    def _forget_durings(self) -> None:
        if self._during_keys:
            self._odometer.board.drop(self._during_keys)
            self._during_keys = []
