"""The loop itself: from batch to batch, for as long as nothing needs a boundary."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice

from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.dispatch import Dispatcher
from fnloop._interpreter.errors import note
from fnloop._interpreter.protocols import Coordinator, Cursor, Service
from fnloop._interpreter.snapshot import Phase
from fnloop._language.clock import limit_reached
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, BeforeStep


class Stepper:
    """Fetches batches, calls the step, and fires an iteration's events when a handler is due."""

    def __init__(
        self,
        config: RunConfig,
        clock: RunClock,
        bus: EventBus,
        dispatcher: Dispatcher,
        cursor: Cursor,
        ranks: Coordinator,
        services: Sequence[Service],
    ) -> None:
        self._config, self._clock, self._bus, self._dispatcher = config, clock, bus, dispatcher
        self._cursor, self._ranks, self._services = cursor, ranks, services
        self._step = ranks.wrap_step(config.step_with(clock.now))
        if config.steps_left_out:
            self._step = partial(_noting_left_out, self._step, config.steps_left_out, clock)
        self._during_keys: list[object] = []

    def iterate(self, *, retries: int = 3) -> Phase:
        """Take steps until the epoch ends, a limit is reached or something asks for a boundary."""
        clock, bus, fire = self._clock, self._bus, self._dispatcher.fire
        started, around, completed = bus.started, bus.around, bus.completed
        step = self._dispatcher.timing.step(self._step)
        iteration, batches, fetching = clock.iteration, self._batches(), True
        try:
            for batch in batches:
                fetching = False
                clock.iteration = iteration = iteration + 1
                if iteration >= started.due:
                    fire(
                        started,
                        iteration,
                        clock.moment(BeforeStep, started.event, (batch, clock.size)),
                    )
                try:
                    output = step(batch) if iteration < around.due else self._step_within(batch)
                except BaseException as error:
                    note(error, f"raised in the step, at {clock.where()}")
                    raise
                if iteration >= completed.due and (
                    iteration >= completed.counted_due
                    or not completed.is_quiet(
                        clock.epoch, iteration, clock.timer() - clock.origin, clock.samples
                    )
                ):
                    fire(
                        completed,
                        iteration,
                        clock.moment(AfterStep, completed.event, (batch, clock.size, output)),
                    )
                    if bus.interrupted:
                        self._drop_during_values()
                        return Phase.IN_EPOCH
                del output, batch  # The next batch and step need their memory.
                fetching = True
        except Exception as error:
            if not fetching:
                raise
            answers = (service.recover(error) for service in self._services if retries)
            if not (answer := next(filter(None, answers), None)):
                note(error, f"raised while fetching or sizing the batch after {clock.where()}")
                raise
        else:
            return self._after_the_last_batch()
        return self.iterate(retries=retries - 1) if answer == "retry" else Phase.IN_EPOCH

    def just_ended(self) -> bool:
        """Whether the epoch's known length has been reached."""
        if self._clock.epoch_batches != self._clock.epoch.length:
            return False
        # The length that ranks have agreed on holds, even where there is more data.
        return self._cursor.is_used_up() or self._ranks.in_lockstep

    def _after_the_last_batch(self) -> Phase:
        now = self._clock.now()
        if limit_reached(self._config.limits, now, in_epoch=True):
            return Phase.IN_EPOCH
        if self._ranks.independent:
            return Phase.EPOCH_OVER
        self._cursor.ran_out()
        return Phase.EPOCH_OVER if now.epoch_iteration else Phase.BETWEEN_EPOCHS

    def _batches(self) -> Iterator[object]:
        batches = self._dispatcher.timing.batches(self._cursor.batches())
        limits = self._config.limits
        if limits.iterations is not None:
            batches = islice(batches, limits.iterations - self._clock.iteration)
        if self._ranks.in_lockstep:
            self._bus.interrupt()
            return self._ranks.next_batch(batches)
        return batches if self._clock.samples is None else self._counted(batches, limits.samples)

    def _counted(self, batches: Iterable[object], limit: int | None) -> Iterator[object]:
        clock, size_of, last = self._clock, self._config.size_of, limit or float("inf")
        samples = clock.samples or 0
        for batch in batches:
            clock.size = size = size_of(batch)
            clock.samples = samples = samples + size
            if samples >= last:
                self._bus.interrupt()
            yield batch
            del batch

    def _step_within(self, batch: object) -> object:
        """Take the step inside the `during` plans that chose it."""
        moment = self._clock.moment(BeforeStep, Events.ITERATION_STARTED, (batch, self._clock.size))
        with ExitStack() as stack:
            self._during_keys = self._dispatcher.enter_durings(stack, moment)
            if self._during_keys:
                self._bus.interrupt()  # Their values must end with this iteration.
            # An observer may have joined since this iteration began.
            return self._dispatcher.timing.step(self._step)(batch)

    def _drop_during_values(self) -> None:
        if self._during_keys:
            self._clock.state.drop(self._during_keys)
            self._during_keys = []


def _noting_left_out(
    step: Callable[[object], object], count: Callable[[], int], clock: RunClock, batch: object
) -> object:
    before, output = count(), step(batch)
    if count() != before:
        clock.epoch.run.left_out.add(clock.iteration)
    return output
