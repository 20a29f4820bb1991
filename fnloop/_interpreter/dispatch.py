"""Firing one event: calling its handlers by stage, and doing what they ask."""

import typing
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final, cast

from fnloop import _arguments as arguments
from fnloop._checkpoint.specs import CheckpointSpec, Save
from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.channel import BoundHandler, Channel, Stages
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.errors import Guarded, note, note_second
from fnloop._interpreter.folding import CHANGED
from fnloop._interpreter.plans import ActivePlans
from fnloop._interpreter.timing import Observing
from fnloop._language.commands import Command, Detach, Emit, EndEpoch, Publish, Stop, Suspend
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import BeforeStep, Failure, Moment
from fnloop._language.plan import During

LONGEST_CHAIN: Final = 1_000
MOST_FOLLOW_UPS: Final = 100_000
_COMMANDS: Final = typing.get_args(Command)


class Dispatcher:
    def __init__(self, odometer: RunClock, switchboard: EventBus, roster: ActivePlans) -> None:
        self._odometer = odometer
        self._board = odometer.board
        self._switchboard = switchboard
        self._queue = switchboard.queue
        self._roster = roster
        self._inbox = roster.inbox
        self._observers = roster.observers
        self.observing = Observing(odometer, roster.observers)
        self.ending: Stop | Suspend | None = None
        self.epoch_ending = False
        self.saves: dict[CheckpointSpec, float] = {}

    def announce(self, event: Trigger[Moment]) -> None:
        """Fire a built-in event other than an iteration's."""
        self._occur(self._switchboard.channel(event), Moment, ())

    def fire(self, channel: Channel, count: int, moment: Moment) -> None:
        if self._inbox or count >= channel.gate_due or self._observers:
            stages = self.observing.stages(self._select(channel, count, moment))
            moment = self._renewed(moment)
        else:
            stages = channel.steady
        for stage in stages:
            for slot in stage:
                try:
                    reply = slot.call(moment)
                    if reply is CHANGED:
                        moment = moment._showing(self._board.ledger)
                    elif reply is not None:
                        moment = self._obey(slot, reply, moment)
                except BaseException as error:
                    note(error, f"raised in {self._culprit(slot, moment)}")
                    raise
            if self._queue and not self._switchboard.depth:
                self._drain()
                moment = self._renewed(moment)

    def enter_durings(self, stack: ExitStack, moment: BeforeStep[object]) -> list[object]:
        """Enter the `during` plans chosen for this step, and return the keys of their values."""
        keys: list[object] = []
        for stage in self._select(self._switchboard.around, moment.iteration, moment):
            for slot in stage:
                during = cast("During[object, object] | None", slot.call(moment))
                if during is None:
                    continue
                enter = partial(self._enter, stack, during, moment)
                try:
                    self.observing.timed("handler", slot.label, moment.event, enter)
                except BaseException as error:
                    note(error, f"raised while opening {slot.label}, at {self._odometer.place()}")
                    raise
                keys.append(during)
        return keys

    def _enter(self, stack: ExitStack, during: During[object, object], moment: Moment) -> None:
        guard = Guarded(during.factory(self._renewed(moment)), during.label)
        self._board.put(during, stack.enter_context(guard))

    def fail(self, error: BaseException) -> None:
        """Fire `FAILED`. Its handlers only observe: all run, and none can replace the error."""
        while self._inbox:
            try:
                self._roster.take_inbox(Events.FAILED)
            except Exception as second:
                note_second(error, second, "an attachment's scope")
        channel = self._switchboard.channel(Events.FAILED)
        moment = self._odometer.moment(Failure, Events.FAILED, (error,))
        try:
            stages = self.observing.stages(self._select(channel, 1, moment))
        except Exception as second:
            note_second(error, second, "a filter on Events.FAILED")
            return
        for stage in stages:
            for slot in stage:
                try:
                    slot.call(self._renewed(moment))
                except Exception as second:
                    note_second(error, second, self._culprit(slot, moment))

    def _select(self, channel: Channel, count: int, moment: Moment) -> Stages:
        if self._inbox:
            self._roster.take_inbox(moment.event)
        try:
            return channel.select(count, moment)
        except BaseException as error:
            note(error, f"raised in a filter on {moment.event!r}, at {self._odometer.place()}")
            raise

    def _occur(self, channel: Channel, kind: type[Moment], detail: tuple[object, ...]) -> None:
        channel.count += 1
        if channel.count < channel.due and not self._inbox:
            channel.previous = self._odometer.clock()
            return
        moment = self._odometer.moment(kind, channel.event, detail)
        self.fire(channel, channel.count, moment)
        channel.previous = moment.clock

    def _drain(self) -> None:
        follow_ups = 0
        try:
            while self._queue:
                channel, kind, detail, depth = self._queue.popleft()
                follow_ups += depth > 1
                if depth > LONGEST_CHAIN or follow_ups > MOST_FOLLOW_UPS:
                    raise RuntimeError(
                        f"A runaway chain of events at {self._odometer.place()}: handlers keep "
                        f"setting off one another, most recently {channel.event!r}. Break the "
                        "cycle: a handler should not emit or publish what it fires on."
                    )
                self._switchboard.depth = depth
                self._occur(channel, kind, detail)
        finally:
            self._switchboard.depth = 0

    def _obey(self, slot: BoundHandler, reply: object, moment: Moment) -> Moment:
        for command in reply if isinstance(reply, tuple) else (reply,):
            self._carry_out(slot.detach, command)
        return self._renewed(moment)

    def _carry_out(self, detach: Callable[[], None], command: object) -> None:
        match command:
            case Publish(values):
                for name, value in values.items():
                    self._switchboard.publish(name, value)
            case Emit(event, payload):
                self._switchboard.emit(event, payload)
            case Detach():
                detach()
            case Stop() | Suspend():
                if self.ending is None or (type(self.ending), type(command)) == (Suspend, Stop):
                    self.ending = command
                self._switchboard.interrupt()
            case EndEpoch():
                self.epoch_ending = True
                self._switchboard.interrupt()
            case Save(keeper, score):
                self.saves[keeper] = score
                self._switchboard.interrupt()
            case type() if command in _COMMANDS:
                name = command.__name__
                raise TypeError(f"A handler returned the class {name}. Return {name}(...) instead.")
            case [first, *_] if isinstance(first, _COMMANDS):
                arguments.warn("A list of commands is ignored. Return them as one flat tuple.")

    def _renewed(self, moment: Moment) -> Moment:
        ledger = self._board.ledger
        return moment if moment._ledger is ledger else moment._showing(ledger)

    def _culprit(self, slot: BoundHandler, moment: Moment) -> str:
        return f"the handler {slot.label}, on {moment.event!r}, at {self._odometer.place()}"
