"""A run's channels, one for each event, and the queue of events that handlers set off."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from fnloop._interpreter.channel import Channel, Tally
from fnloop._interpreter.clock import RunClock
from fnloop._language.events import ITERATION_EVENTS, Events, Improvement, Publication, Trigger
from fnloop._language.filters import NEVER
from fnloop._language.moments import Emitted, Moment, Published
from fnloop._language.ranking import is_better
from fnloop._language.schedules import EverySeconds


class Queued(NamedTuple):
    channel: Channel
    kind: type[Moment]
    detail: tuple[object, ...]
    depth: int
    """How many queued events led to this one."""


class EventBus:
    def __init__(self, odometer: RunClock, tallies: Mapping[Trigger[Moment], Tally]) -> None:
        self._odometer = odometer
        self._channels: dict[Trigger[Moment], Channel] = {}
        self._best: dict[str, dict[Improvement, float]] = {}
        for event, tally in tallies.items():
            channel = self.channel(event)
            channel.count, channel.epoch_base, channel.previous = tally
        self.queue: deque[Queued] = deque()
        self.depth = 0
        """That of the event being handled: 0 for a built-in one."""
        self.interrupted = False
        """Whether the run is to leave its stepping at the next boundary, and look again."""
        self.started = self.channel(Events.ITERATION_STARTED)
        self.completed = self.channel(Events.ITERATION_COMPLETED)
        self.around = Channel(Events.ITERATION_STARTED, tallies.get(Events.ITERATION_STARTED))
        """The `during` plans. They have their own turn, between the two iteration events."""
        self.around.epoch_base = odometer.frame.epoch_base

    def channel(self, event: Trigger[Moment]) -> Channel:
        channel = self._channels.get(event)
        if channel is None:
            channel = self._channels[event] = Channel(event)
            if isinstance(event, Improvement):
                self._catch_up(event, channel)
        return channel

    def _catch_up(self, event: Improvement, channel: Channel) -> None:
        """Bests are followed only once somebody asks, as comparing needs the value on the host."""
        best = math.nan
        for value, _, epoch in self._odometer.board.history.get(event.metric, ()):
            if is_better(float(value), best, event.mode):
                best = float(value)
                channel.count += 1
                channel.epoch_base += epoch < self._odometer.frame.epoch
        self._best.setdefault(event.metric, {})[event] = best

    def tallies(self) -> dict[Trigger[Moment], Tally]:
        watchers = (self.started, self.around)
        latest = max((each.previous for each in watchers), key=lambda clock: clock.iteration)
        return {
            event: Tally(
                channel.count,
                channel.epoch_base,
                latest if channel is self.started else channel.previous,
            )
            for event, channel in self._channels.items()
        }

    def begin_epoch(self) -> None:
        # Its count is the epoch, even after one that found no data and so never completed.
        self.channel(Events.EPOCH_COMPLETED).count = self._odometer.frame.epoch - 1
        for channel in (*self._channels.values(), self.around):
            by_iteration = channel.event in ITERATION_EVENTS
            channel.begin_epoch(self._odometer.iteration if by_iteration else channel.count)

    def next_command(self) -> tuple[int, bool]:
        """The first iteration at which a handler may give one, and whether time may bring one."""
        following, base = self._odometer.iteration + 1, self._odometer.frame.epoch_base
        filters = {
            f for each in (self.started, self.around, self.completed) for f in each.loud_filters()
        }
        counts = [
            f._next(following, base, True) for f in filters if not isinstance(f, EverySeconds)
        ]
        return min(counts, default=NEVER), len(counts) < len(filters)

    def wake(self) -> None:
        """Have the run look up from its steps. Another thread may call this."""
        for channel in (self.started, self.around, self.completed):
            channel.wake()

    def close(self) -> None:
        for channel in (*self._channels.values(), self.around):
            channel.close()

    def interrupt(self) -> None:
        self.interrupted = True
        self.completed.wake()

    def emit(self, event: Trigger[Moment], payload: object) -> None:
        self._enqueue(event, Emitted, (payload,))

    def publish(self, name: str, value: object) -> None:
        odometer = self._odometer
        for final in odometer.board.publish(name, value, odometer.iteration, odometer.frame.epoch):
            metric, number = final
            self._enqueue(Publication(metric), Published, final)
            self._enqueue(Publication(None), Published, final)
            bests = self._best.get(metric, {})
            for event, best in bests.items():
                if is_better(float(number), best, event.mode):
                    bests[event] = float(number)
                    self._enqueue(event, Published, final)

    def _enqueue(
        self, event: Trigger[Moment], kind: type[Moment], detail: tuple[object, ...]
    ) -> None:
        self.queue.append(Queued(self.channel(event), kind, detail, self.depth + 1))
