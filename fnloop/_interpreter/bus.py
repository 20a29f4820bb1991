"""A run's channels, one for each event, and the queue of events that handlers set off."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from fnloop._interpreter.channel import BoundHandler, Channel, EventCount
from fnloop._interpreter.clock import RunClock
from fnloop._language.events import (
    ITERATION_EVENTS,
    Event,
    Events,
    Improvement,
    Publication,
    Trigger,
)
from fnloop._language.filters import NEVER, Filter
from fnloop._language.moments import Emitted, Moment, Published
from fnloop._language.plan import Stage
from fnloop._language.ranking import is_better
from fnloop._language.schedules import EverySeconds


class Queued(NamedTuple):
    channel: Channel
    kind: type[Moment]
    detail: tuple[object, ...]
    depth: int
    """How many queued events led to this one."""


class EventBus:
    def __init__(self, clock: RunClock, event_counts: Mapping[Trigger[Moment], EventCount]) -> None:
        self._clock = clock
        self._channels: dict[Trigger[Moment], Channel] = {}
        self._best: dict[str, dict[Improvement, float]] = {}
        self.events = self._channels.keys()
        self.has_named_events = False
        for event, counted in event_counts.items():
            channel = self.channel(event)
            channel.count, channel.epoch_base, channel.previous = counted
        self.queue: deque[Queued] = deque()
        self.depth = 0
        """The depth of the event that is being handled. It is 0 for a built-in one."""
        self.interrupted = False
        """Whether the run must stop stepping after this iteration, for a boundary."""
        self.started = self.channel(Events.ITERATION_STARTED)
        self.completed = self.channel(Events.ITERATION_COMPLETED)
        """This and `started` are an iteration's two events, which the stepper reads directly."""
        self.around = Channel(Events.ITERATION_STARTED, event_counts.get(Events.ITERATION_STARTED))
        """The `during` plans. They have their own turn, between the two iteration events."""
        self.around.epoch_base = clock.epoch.base

    def channel(self, event: Trigger[Moment]) -> Channel:
        channel = self._channels.get(event)
        if channel is None:
            channel = self._channels[event] = Channel(event)
            if type(event) is Improvement:
                self._catch_up(event, channel)
            self.has_named_events |= type(event) is Event
        return channel

    def _catch_up(self, event: Improvement, channel: Channel) -> None:
        """Replay the history. Bests are tracked only on demand, as comparing waits for a GPU."""
        best = math.nan
        for value, _, epoch in self._clock.state.history.get(event.metric, ()):
            if is_better(float(value), best, event.mode):
                best = float(value)
                channel.count += 1
                channel.epoch_base += epoch < self._clock.epoch.number
        self._best.setdefault(event.metric, {})[event] = best

    def counts(self) -> dict[Trigger[Moment], EventCount]:
        both = (self.started.previous, self.around.previous)
        latest = max(both, key=lambda previous: previous.iteration)
        return {
            event: EventCount(
                channel.count,
                channel.epoch_base,
                latest if channel is self.started else channel.previous,
            )
            for event, channel in self._channels.items()
        }

    def begin_epoch(self) -> None:
        # This event's count is the epoch, even if an earlier epoch was empty and never completed.
        self.channel(Events.EPOCH_COMPLETED).count = self._clock.epoch.number - 1
        for channel in (*self._channels.values(), self.around):
            by_iteration = channel.event in ITERATION_EVENTS
            channel.begin_epoch(self._clock.iteration if by_iteration else channel.count)

    def next_command(self) -> tuple[int, bool]:
        """The next iteration that may bring a command, and whether a time filter may bring one."""
        following, base = self._clock.iteration + 1, self._clock.epoch.base
        filters = {
            f
            for each in (self.started, self.around, self.completed)
            for f in each.commanding_filters()
        }
        counts = [
            f._next(following, base, answer=True)
            for f in filters
            if not isinstance(f, EverySeconds)
        ]
        return min(counts, default=NEVER), len(counts) < len(filters)

    def wake(self) -> None:
        """Make the run look at its channels in the next iteration. Any thread may call this."""
        for channel in (self.started, self.around, self.completed):
            channel.wake()

    def close(self) -> None:
        for channel in (*self._channels.values(), self.around):
            channel.close()

    def interrupt(self) -> None:
        """Ask for a boundary after this iteration. Any thread may call this."""
        self.interrupted = True
        self.completed.wake()

    def interrupt_when(self, only: Filter, *, on_all_ranks: bool) -> None:
        """Ask for a boundary after each iteration that the filter chooses."""
        order, call = (Stage.REPORT, -1, 0), lambda moment: self.interrupt()
        self.completed.add(
            BoundHandler(call, only, order, "boundary", "upkeep", on_all_ranks, lambda: None)
        )

    def emit(self, event: Trigger[Moment], payload: object) -> None:
        self._enqueue(event, Emitted, (payload,))

    def publish(self, name: str, value: object) -> None:
        clock = self._clock
        for final in clock.state.publish(name, value, clock.iteration, clock.epoch.number):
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
