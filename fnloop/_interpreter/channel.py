"""The handlers of one event, arranged so that those which are not due cost nothing."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter
from typing import Final, Literal, NamedTuple, TypeAlias

import attrs

from fnloop._language.clock import Clock, Tick
from fnloop._language.events import ITERATION_EVENTS, Trigger
from fnloop._language.filters import NEVER, Filter, Reads, always
from fnloop._language.moments import BeforeStep, EpochInfo, Moment
from fnloop._language.plan import Stage
from fnloop._language.schedules import Every, EverySeconds

_ORDER: Final = attrgetter("order")
_NO_TIME: Final = (0.0, 0.0)
_MOST_MERGED: Final = 512
"""How many sets of groups that fire together keep their merged order."""


@attrs.define(eq=False)
class BoundHandler:
    """One function on one event."""

    call: Callable[[Moment], object]
    only: Filter
    order: tuple[Stage, int, int]
    """Its stage, its plan's key among the active plans, and a serial number."""
    label: str
    kind: Literal["handler", "upkeep"]
    """For observers. Upkeep is a fold's reset or its final value."""
    commands: bool
    """Whether it may give a command on an iteration's event."""
    detach: Callable[[], None]
    """Takes its function off all its events."""


Stages: TypeAlias = tuple[tuple[BoundHandler, ...], ...]


class EventCount(NamedTuple):
    """How often an event has occurred: all that its channel needs in a resumed run."""

    occurrences: int
    epoch_base: int
    """The number of occurrences before this epoch."""
    previous: Clock


_NEVER_OCCURRED: Final = EventCount(0, 0, Clock())


class _FilterGroup(NamedTuple):
    """The handlers that share a filter."""

    only: Filter
    period: int
    """The n of a plain `every(n)`, which needs no tick, or else 0."""
    clocked: bool
    stages: Stages


class Channel:
    """One event's handlers. Those with a filter wait in a heap until it may hold."""

    __slots__ = (
        "_groups",
        "_handlers",
        "_heap",
        "_merged",
        "_previous",
        "_quiet",
        "_reads",
        "_stale",
        "_timed",
        "_unticked",
        "count",
        "counted_due",
        "due",
        "epoch_base",
        "event",
        "filtered_due",
        "unfiltered",
    )

    def __init__(self, event: Trigger[Moment], counted: EventCount | None = None) -> None:
        self.event = event
        self.count, self.epoch_base, self._previous = counted or _NEVER_OCCURRED
        self._unticked: tuple[EpochInfo, int, float, int | None] | None = None
        self.due = NEVER
        """Below this count there is nothing to do, so the run need not even build a moment."""
        self.counted_due = NEVER
        """Below this count only a time filter can fire, which `is_quiet` rules out cheaply."""
        self.unfiltered: Stages = ()
        """The handlers without a filter."""
        self.filtered_due = NEVER
        """Below this count, `unfiltered` is all that fires."""
        self._handlers: dict[BoundHandler, None] = {}
        self._groups: list[_FilterGroup] = []
        self._heap: list[tuple[int, int]] = []
        """For each group that is not timed: the next count at which it may fire, and its index."""
        self._timed: list[tuple[int, float]] = []
        """For each plain `every(seconds=)` on an iteration: its group's index, and its period."""
        self._quiet = _NO_TIME
        """The span of seconds in which none of those reaches a new multiple."""
        self._merged: dict[tuple[int, ...], Stages] = {}
        self._reads = Reads.COUNT
        self._stale = False

    @property
    def previous(self) -> Clock:
        """The clock at the latest occurrence that was watched."""
        if self._unticked:
            (_, epoch, base, length), count, seconds, samples = self._unticked
            self.previous = Clock(count, epoch, count - base, length, seconds, samples)
        return self._previous

    @previous.setter
    def previous(self, clock: Clock) -> None:
        self._previous, self._unticked = clock, None

    def add(self, handler: BoundHandler) -> None:
        self._handlers[handler] = None
        self._stale = True
        self.wake()

    def remove(self, handler: BoundHandler) -> None:
        self._handlers.pop(handler, None)
        self._stale = True
        self.wake()

    def wake(self) -> None:
        """Make the run look at this channel at its next occurrence. Any thread may call this."""
        self.due = self.counted_due = self.filtered_due = 0

    def close(self) -> None:
        self._handlers, self._groups, self.unfiltered = {}, [], ()
        self._heap, self._timed, self._merged = [], [], {}
        if self._unticked:  # This lets go of the run's epoch, and so of its data.
            self.previous = self.previous

    def begin_epoch(self, occurrences: int) -> None:
        self.epoch_base = occurrences
        if self._groups and self._reads & Reads.EPOCH:
            self._stale = True
            self.wake()

    def commanding_filters(self) -> set[Filter]:
        return {handler.only for handler in self._handlers if handler.commands}

    def is_quiet(self, epoch: EpochInfo, count: int, seconds: float, samples: int | None) -> bool:
        """Whether no time filter holds at this occurrence. If so, it is noted as the previous."""
        since, until = self._quiet
        if since <= seconds < until:
            self._unticked = (epoch, count, seconds, samples)
            return True
        return False

    def select(self, count: int, moment: Moment) -> Stages:
        """The handlers that fire at this occurrence, by stage."""
        if self._stale:
            self._rebuild(count)
        heap, groups, tick = self._heap, self._groups, None
        chosen: tuple[int, ...] = ()
        while heap and heap[0][0] <= count:
            index = heap[0][1]
            only, period, clocked, _ = groups[index]
            if period:
                heapq.heapreplace(heap, (count + period - count % period, index))
                chosen += () if count % period else (index,)
                continue
            # A filter of the clock compares with the previous occurrence, so it sees them all.
            due = count + 1 if clocked else only._next(count + 1, self.epoch_base, answer=True)
            heapq.heapreplace(heap, (due, index))
            if only(tick := tick or self._tick(count, moment)):
                chosen += (index,)
        due = heap[0][0] if heap else NEVER
        self.counted_due = 0 if self.unfiltered else due
        if self._timed:
            due = 0
            if tick or not self.is_quiet(moment._epoch, count, moment._seconds, moment._samples):
                chosen += self._timed_that_hold(tick or self._tick(count, moment))
        self.filtered_due = due
        self.due = 0 if self.unfiltered else due
        if not chosen:
            return self.unfiltered
        return self._merged.get(chosen) or self._merge(chosen)

    def _timed_that_hold(self, tick: Tick) -> tuple[int, ...]:
        # Both ends lie a little inside, so that rounding can only cost a test.
        spans = [(tick.now.seconds // period * period, period) for _, period in self._timed]
        since = max(begin + period * 1e-9 for begin, period in spans)
        self._quiet = (since, min(begin + period for begin, period in spans) * (1 - 1e-12))
        return tuple(index for index, _ in self._timed if self._groups[index].only(tick))

    def _merge(self, chosen: tuple[int, ...]) -> Stages:
        if len(self._merged) >= _MOST_MERGED:
            self._merged.clear()
        every = [self.unfiltered, *(self._groups[index].stages for index in chosen)]
        merged = _staged(handler for stages in every for stage in stages for handler in stage)
        return self._merged.setdefault(chosen, merged)

    def _rebuild(self, count: int) -> None:
        self._stale = False
        by_filter: dict[Filter, list[BoundHandler]] = {}
        for handler in self._handlers:
            only = handler.only
            only = always if type(only) is Every and only.n == 1 else only
            by_filter.setdefault(only, []).append(handler)
        self.unfiltered = _staged(by_filter.pop(always, ()))
        self._reads, self._quiet = Reads.COUNT, _NO_TIME
        self._groups, self._heap, self._timed, self._merged = [], [], [], {}
        for index, (only, handlers) in enumerate(by_filter.items()):
            self._reads |= only._reads
            clocked = bool(only._reads & Reads.CLOCK)
            period = only.n if type(only) is Every else 0
            self._groups.append(_FilterGroup(only, period, clocked, _staged(handlers)))
            if type(only) is EverySeconds and self.event in ITERATION_EVENTS:
                self._timed.append((index, only.period))
            else:
                due = count if clocked else only._next(count, self.epoch_base, answer=True)
                self._heap.append((due, index))
        heapq.heapify(self._heap)

    def _tick(self, count: int, moment: Moment) -> Tick:
        if not self._reads:
            return Tick(count)
        now, previous = moment.clock, self.previous
        if previous.samples is None and now.samples is not None:
            previous = previous._replace(samples=0)
        if self.event in ITERATION_EVENTS:
            self.previous = now
            if previous.iteration != count - 1 and isinstance(moment, BeforeStep):
                # Nothing watched the clock until now, so the previous time is not known.
                previous = now._replace(
                    iteration=count - 1,
                    epoch_iteration=now.epoch_iteration - 1,
                    samples=None if now.samples is None else now.samples - moment.size,
                )
        return Tick(count, now, previous, count - self.epoch_base)


def _staged(handlers: Iterable[BoundHandler]) -> Stages:
    ordered = sorted(handlers, key=_ORDER)
    if not ordered or ordered[0].order[0] is ordered[-1].order[0]:
        return (tuple(ordered),) if ordered else ()
    return tuple(tuple(stage) for _, stage in groupby(ordered, lambda handler: handler.order[0]))
