"""Firing one event: calling its handlers by stage, and doing what they ask."""

import typing
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final, cast

from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.channel import BoundHandler, Channel, Stages
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.errors import Guarded, note, note_second
from fnloop._interpreter.folding import CHANGED
from fnloop._interpreter.plans import ActivePlans
from fnloop._interpreter.timing import Timing
from fnloop._language.commands import (
    Command,
    Detach,
    Emit,
    EndEpoch,
    Publish,
    Request,
    Stop,
    Suspend,
)
from fnloop._language.events import ITERATION_EVENTS, Events, Trigger
from fnloop._language.moments import BeforeStep, Failure, Moment
from fnloop._language.plan import During

LONGEST_CHAIN: Final = 1_000
MOST_FOLLOW_UPS: Final = 100_000
_COMMANDS: Final = typing.get_args(Command)


class Dispatcher:
    """Commands that wait for a boundary are in `ending`, `epoch_ending` and `requests`."""

    def __init__(self, clock: RunClock, bus: EventBus, plans: ActivePlans) -> None:
        self._clock = clock
        self._run_state = clock.state
        self._bus = bus
        self._queue = bus.queue
        self._plans = plans
        self._changes = plans.changes
        self._observers = plans.observers
        self.timing = Timing(clock, plans.observers)
        self.ending: Stop | Suspend | None = None
        self.epoch_ending = False
        self.requests: list[Request] = []
        """The commands that wait for a service, which takes its own from the list."""

    def announce(self, event: Trigger[Moment]) -> None:
        """Fire a built-in event other than an iteration's."""
        self._occur(self._bus.channel(event), Moment, ())

    def fire(self, channel: Channel, count: int, moment: Moment) -> None:
        if self._changes or self._observers:
            stages = self.timing.stages(self._select(channel, count, moment))
            moment = self._renewed(moment)
        elif count >= channel.filtered_due:
            stages = self._select(channel, count, moment)
        else:
            stages = channel.unfiltered
        for stage in stages:
            self._clock.firing = moment
            for handler in stage:
                try:
                    reply = handler.call(moment)
                    if reply is CHANGED:
                        moment = moment._with_view(self._run_state.view)
                    elif reply is not None:
                        moment = self._obey(handler, reply, moment)
                except BaseException as error:
                    note(error, f"raised in {self._culprit(handler, moment)}")
                    raise
            if self._queue and not self._bus.depth:
                self.drain()
                moment = self._renewed(moment)
        self._clock.firing = None

    def enter_durings(self, stack: ExitStack, moment: BeforeStep[object]) -> list[object]:
        """Enter the `during` plans chosen for this step, and return the keys of their values."""
        keys: list[object] = []
        for stage in self._select(self._bus.around, moment.iteration, moment):
            for handler in stage:
                during = cast("During[object, object] | None", handler.call(moment))
                if during is None:
                    continue
                enter = partial(self._enter, stack, during, moment)
                try:
                    self.timing.timed("handler", handler.label, moment.event, enter)
                except BaseException as error:
                    note(error, f"raised while opening {handler.label}, at {self._clock.where()}")
                    raise
                keys.append(during)
        return keys

    def _enter(self, stack: ExitStack, during: During[object, object], moment: Moment) -> None:
        guard = Guarded(during.factory(self._renewed(moment)), during.label)
        self._run_state.put(during, stack.enter_context(guard))

    def fail(self, error: BaseException) -> None:
        """Fire `FAILED`. Its handlers only observe: all run, and none can replace the error."""
        while self._changes:
            try:
                self._plans.apply_changes(Events.FAILED)
            except Exception as second:
                note_second(error, second, "an attachment's scope")
        channel = self._bus.channel(Events.FAILED)
        moment = self._clock.moment(Failure, Events.FAILED, (error,))
        try:
            stages = self.timing.stages(self._select(channel, 1, moment))
        except Exception as second:
            note_second(error, second, "a filter on Events.FAILED")
            return
        for stage in stages:
            for handler in stage:
                try:
                    handler.call(self._renewed(moment))
                except Exception as second:
                    note_second(error, second, self._culprit(handler, moment))

    def _select(self, channel: Channel, count: int, moment: Moment) -> Stages:
        if self._changes:
            self._plans.apply_changes(moment.event)
        try:
            return channel.select(count, moment)
        except BaseException as error:
            note(error, f"raised in a filter on {moment.event!r}, at {self._clock.where()}")
            raise

    def _occur(self, channel: Channel, kind: type[Moment], detail: tuple[object, ...]) -> None:
        channel.count += 1
        if channel.count < channel.due and not self._changes:
            channel.previous = self._clock.now()
            return
        moment = self._clock.moment(kind, channel.event, detail)
        self.fire(channel, channel.count, moment)
        channel.previous = moment.clock

    def drain(self) -> None:
        """Fire the events that are queued, and those that they set off."""
        follow_ups = 0
        try:
            while self._queue:
                channel, kind, detail, depth = self._queue.popleft()
                follow_ups += depth > 1
                if depth > LONGEST_CHAIN or follow_ups > MOST_FOLLOW_UPS:
                    raise RuntimeError(
                        f"A runaway chain of events at {self._clock.where()}: handlers keep "
                        f"setting off one another, most recently {channel.event!r}. Break the "
                        "cycle: a handler should not emit or publish what it fires on."
                    )
                self._bus.depth = depth
                self._occur(channel, kind, detail)
        finally:
            self._bus.depth = 0

    def _obey(self, handler: BoundHandler, reply: object, moment: Moment) -> Moment:
        for command in reply if isinstance(reply, tuple | list) else (reply,):
            promised_none = not handler.commands and moment.event in ITERATION_EVENTS
            if promised_none and isinstance(command, _COMMANDS):
                raise TypeError(
                    f"A handler with commands=False returned {command!r} on an iteration, which "
                    "other ranks would not hear of. Drop commands=False."
                )
            self._carry_out(handler.detach, command)
        return self._renewed(moment)

    def _carry_out(self, detach: Callable[[], None], command: object) -> None:
        match command:
            case Publish(values):
                for name, value in values.items():
                    self._bus.publish(name, value)
            case Emit(event, payload):
                self._bus.emit(event, payload)
            case Detach():
                detach()
            case Stop() | Suspend():
                if self.ending is None or (type(self.ending), type(command)) == (Suspend, Stop):
                    self.ending = command
                self._bus.interrupt()
            case EndEpoch():
                self.epoch_ending = True
                self._bus.interrupt()
            case Request():
                self.requests.append(command)
                self._bus.interrupt()
            case type() if issubclass(command, _COMMANDS):
                name = command.__name__
                raise TypeError(f"A handler returned the class {name}. Return {name}(...) instead.")

    def _renewed(self, moment: Moment) -> Moment:
        view = self._run_state.view
        return moment if moment._view is view else moment._with_view(view)

    def _culprit(self, handler: BoundHandler, moment: Moment) -> str:
        return f"the handler {handler.label}, on {moment.event!r}, at {self._clock.where()}"
