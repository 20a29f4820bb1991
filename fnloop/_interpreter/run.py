"""One run of a plan around a step: its phases, and the boundaries between them."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from fnloop import _arguments as arguments
from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.dispatch import Dispatcher
from fnloop._interpreter.errors import note
from fnloop._interpreter.plans import ActivePlans
from fnloop._interpreter.protocols import Coordinator, Cursor, Decision, Service
from fnloop._interpreter.result import Result
from fnloop._interpreter.scopes import Scopes
from fnloop._interpreter.snapshot import Ending, Phase, Snapshot
from fnloop._interpreter.state import Prefix, RunState
from fnloop._interpreter.stepping import Stepper
from fnloop._language.clock import Status, limit_reached
from fnloop._language.commands import Stop
from fnloop._language.events import Events
from fnloop._language.moments import RunInfo
from fnloop._language.readings import Reader


class Run:
    """The attributes without an underscore are for the cursor, the coordinator and the services."""

    def __init__(
        self, config: RunConfig, cursor: Cursor, ranks: Coordinator, services: Sequence[Service]
    ) -> None:
        start = config.start
        self.config = config
        self.phase = start.phase
        self.unfinished: Result | None = None
        self._cursor, self._ranks, self._services = cursor, ranks, [*services]
        self._scopes = Scopes(config.parent, start.scopes)
        self._reader = Reader(config.flatten)
        self.state = RunState(start.finals, start.history, config.flatten)
        self.clock = RunClock(self._info(), self.state, config.timer, start.clock)
        self.clock.skipped += start.skipped
        self.bus = EventBus(self.clock, start.event_counts)
        self.plans = ActivePlans(self.clock, self.bus, self._scopes, ranks.alone, start)
        self._dispatcher = Dispatcher(self.clock, self.bus, self.plans)
        self._dispatcher.ending = None if start.stopping is None else Stop(start.stopping)
        self.requests, self.timing = self._dispatcher.requests, self._dispatcher.timing
        self._stepper = Stepper(
            config, self.clock, self.bus, self._dispatcher, cursor, ranks, self._services
        )

    def execute(self, serve: Callable[[ActivePlans, RunConfig], Callable[[], None]]) -> Result:
        """`serve` admits the plans, and returns what to call when the run is over."""
        with ExitStack() as stack:
            # The services refer to the run, and a cycle would keep the model in memory.
            stack.callback(self._services.clear)
            stack.callback(self.plans.close)
            stack.callback(serve(self.plans, self.config))
            stack.push(self._note_unfinished)
            stack.enter_context(self._scopes)
            for service in reversed(self._services):
                stack.push(partial(_close, service))
            stack.callback(self._cursor.close)
            self._open()
            try:
                return self._finish(self._advance())
            except BaseException as error:
                self._ranks.abort(error)
                self._dispatcher.fail(error)
                raise

    def _open(self) -> None:
        if self.config.counts_samples(self.plans.parts()):
            self.clock.samples = self.clock.samples or 0
        self.plans.open()
        self._ranks.open(self)
        self._cursor.open(self)
        if self.phase is Phase.IN_EPOCH:
            self._ranks.epoch_length(self._cursor.length(), resumed=True)
        for service in self._services:
            service.open(self)

    def _advance(self) -> Ending:
        """Go from boundary to boundary until the run ends."""
        while not (end := self._boundary()):
            if self.phase is Phase.UNSTARTED:
                self.phase = Phase.BETWEEN_EPOCHS
                self._dispatcher.announce(Events.STARTED)
            elif self.phase is Phase.BETWEEN_EPOCHS:
                self.phase = Phase.IN_EPOCH
                self._cursor.begin_epoch()
                self.clock.begin_epoch(self._ranks.epoch_length(self._cursor.length()))
                self.bus.begin_epoch()
                self._dispatcher.announce(Events.EPOCH_STARTED)
            elif self.phase is Phase.IN_EPOCH:
                self.phase = self._stepper.iterate()
            else:
                self.phase = Phase.BETWEEN_EPOCHS
                self._dispatcher.announce(Events.EPOCH_COMPLETED)
        return end

    def _boundary(self) -> Ending | None:
        """Decide with any other ranks whether to go on, and let the services act."""
        if self._ranks.skips_boundary(self.phase):
            return None
        while not (end := self._decide()) and self.bus.queue:
            self._dispatcher.drain()  # A service has emitted an event.
        return end

    def _decide(self) -> Ending | None:
        bus = self.bus
        # Services act on specs, requests and named events. Most evaluations have none of those.
        asks = bus.interrupted or self.plans.specs or self.requests or bus.has_named_events
        bus.interrupted = False
        end = self._own_ending()
        if not asks and self._ranks.size == 1 and (end is None or end.status is Status.FINISHED):
            return end
        own = Decision(end, self.phase, tuple(service.request() for service in self._services))
        end, self.phase, requests = self._ranks.agree(own, plans_changed=bool(self.plans.changes))
        if not (end or any(requests)):
            return None
        asked = [*zip(self._services, requests, strict=True)]
        for service, request in asked:
            end = service.ending(request, end) if request else end
        if end and end.status is Status.STOPPED:
            self._dispatcher.ending = Stop(end.reason)
        if end and end.status is Status.EXHAUSTED:
            arguments.warn(
                f"The run ended early: {end.reason}. For more, pass data that can be read again, "
                "such as a list or a DataLoader; or lower the limit."
            )
        for service, request in asked:
            if request or end:
                service.at_boundary(request, end)
        return end

    def _own_ending(self) -> Ending | None:
        """Whether this rank would end the run here, and why."""
        dispatcher = self._dispatcher
        if dispatcher.epoch_ending and self.phase is Phase.IN_EPOCH:
            self.phase = Phase.EPOCH_OVER
        dispatcher.epoch_ending = False
        if ending := dispatcher.ending:
            status = Status.STOPPED if isinstance(ending, Stop) else Status.SUSPENDED
            return Ending(status, ending.reason)
        if self.phase in (Phase.UNSTARTED, Phase.EPOCH_OVER):
            return None
        now, in_epoch = self.clock.now(), self.phase is Phase.IN_EPOCH
        limit = limit_reached(self.config.limits, now, in_epoch=in_epoch)
        if limit and in_epoch and self._stepper.just_ended():
            self.phase = Phase.EPOCH_OVER
            return None
        if self._cursor.is_exhausted(at_limit=bool(limit)):
            return Ending(Status.EXHAUSTED, f"the data ran out after {now.iteration} iterations")
        return Ending(Status.FINISHED, limit) if limit else None

    def _finish(self, end: Ending) -> Result:
        if end.status is not Status.SUSPENDED:
            self._cursor.finish()
            self._dispatcher.announce(Events.COMPLETED)
        view = self.state.live.copy()
        result = Result(*end, self.snapshot(), view, self._reader.readings(view))
        for service in self._services:
            service.finish(result)
        self._scopes.call_on_end(*end)
        return result

    def _note_unfinished(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Keep what was measured before an error, but no position, as a step may be half done."""
        if error is None:
            return
        state, is_outermost, saves = self.state, self.config.parent is None, self.plans.specs
        if isinstance(error, KeyboardInterrupt) and state.history and is_outermost and not saves:
            note(error, "the history so far is in loop.unfinished.")
        history = {name: Prefix(entries) for name, entries in state.history.items()}
        snapshot = Snapshot(clock=self.clock.now(), finals=state.finals(), history=history)
        view: dict[object, object] = dict(state.finals().items())
        reason = f"it was ended by {type(error).__name__}"
        readings = self._reader.readings(view)
        self.unfinished = Result(Status.SUSPENDED, reason, snapshot, view, readings)

    def snapshot(self) -> Snapshot:
        """All that the run knows. It is complete only at a boundary."""
        ending = self._dispatcher.ending
        return Snapshot(
            identity=self.config.start.identity,
            clock=self.clock.now(),
            phase=self.phase,
            stopping=ending.reason if isinstance(ending, Stop) else None,
            position=self._cursor.position(),
            services={k: v for service in self._services for k, v in service.state().items()},
            event_counts=self.bus.counts(),
            folds=self.plans.folds(),
            scopes=self._scopes.states(),
            detached=self.plans.detached(),
            finals=self.state.finals(),
            history={name: Prefix(entries) for name, entries in self.state.history.items()},
            skipped=tuple(self.clock.skipped),
            rollbacks=self.config.start.rollbacks,
            best_after=self.config.start.best_after,
        )

    def _info(self) -> RunInfo:
        return RunInfo(
            limits=self.config.limits,
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            parent=self.config.parent,
            step=self.config.step,
            config=self.config.settings,
            data=self.config.data,
            size_of=self.config.size_of,
            read=self._reader.readings,
            read_running=self._reader.running,
            gather=self._ranks.gather,
            of_replicas=self._ranks.of_replicas,
            scopes=self._scopes,
            cursor=weakref.ref(self._cursor),
            rollbacks=self.config.start.rollbacks,
            uptime_offset=self.config.uptime - self.config.start.clock.seconds,
        )


def _close(service: Service, kind: object, error: BaseException | None, trace: object) -> None:
    service.close(error)
