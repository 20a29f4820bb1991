"""The handlers of one event, arranged so that those which are not due cost nothing."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

import attrs

from fnloop._language.clock import Clock, Tick
from fnloop._language.events import ITERATION_EVENTS, Trigger
from fnloop._language.filters import NEVER, Filter, Reads, always
from fnloop._language.moments import BeforeStep, Moment
from fnloop._language.plan import Stage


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


class _FilterGroup(NamedTuple):
    """The handlers that share a filter, in a heap by the next count at which it may hold."""

    due: int
    order: tuple[Stage, int, int]
    only: Filter
    clocked: bool
    stages: Stages


class Channel:
    """One event's handlers. Those with a filter wait in a heap until it may hold."""

    __slots__ = (
        "_groups",
        "_handlers",
        "_reads",
        "_stale",
        "count",
        "due",
        "epoch_base",
        "event",
        "filtered_due",
        "previous",
        "unfiltered",
    )

    def __init__(self, event: Trigger[Moment], counted: EventCount | None = None) -> None:
        self.event = event
        self.count, self.epoch_base, self.previous = counted or (0, 0, Clock())
        self.due = NEVER
        """Below this count there is nothing to do, so the run need not even build a moment."""
        self.unfiltered: Stages = ()
        """The handlers without a filter."""
        self.filtered_due = NEVER
        """Below this count, `unfiltered` is all that fires."""
        self._handlers: dict[BoundHandler, None] = {}
        self._groups: list[_FilterGroup] = []
        self._reads = Reads.COUNT
        self._stale = False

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
        self.due = 0
        self.filtered_due = 0

    def close(self) -> None:
        self._handlers, self._groups, self.unfiltered = {}, [], ()

    def begin_epoch(self, occurrences: int) -> None:
        self.epoch_base = occurrences
        if self._groups and self._reads & Reads.EPOCH:
            self._stale = True
            self.wake()

    def commanding_filters(self) -> set[Filter]:
        return {handler.only for handler in self._handlers if handler.commands}

    def select(self, count: int, moment: Moment) -> Stages:
        """The handlers that fire at this occurrence, by stage."""
        if self._stale:
            self._rebuild(count)
        groups = self._groups
        chosen = [self.unfiltered] if self.unfiltered else []
        if groups and groups[0].due <= count:
            tick = self._tick(count, moment)
            while groups[0].due <= count:
                _, order, only, clocked, stages = groups[0]
                # A filter of the clock compares with the previous occurrence, so it sees them all.
                due = count + 1 if clocked else only._next(count + 1, self.epoch_base, answer=True)
                heapq.heapreplace(groups, _FilterGroup(due, order, only, clocked, stages))
                if only(tick):
                    chosen.append(stages)
        self.filtered_due = groups[0].due if groups else NEVER
        self.due = 0 if self.unfiltered else self.filtered_due
        if len(chosen) > 1:
            return _staged(handler for stages in chosen for stage in stages for handler in stage)
        return chosen[0] if chosen else ()

    def _rebuild(self, count: int) -> None:
        self._stale = False
        by_filter: dict[Filter, list[BoundHandler]] = {}
        for handler in self._handlers:
            by_filter.setdefault(handler.only, []).append(handler)
        self.unfiltered = _staged(by_filter.pop(always, ()))
        self._reads = Reads.COUNT
        self._groups = []
        for only, handlers in by_filter.items():
            reads = only._reads
            self._reads |= reads
            clocked = bool(reads & Reads.CLOCK)
            due = count if clocked else only._next(count, self.epoch_base, answer=True)
            self._groups.append(
                _FilterGroup(due, handlers[0].order, only, clocked, _staged(handlers))
            )
        heapq.heapify(self._groups)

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
    ordered = sorted(handlers, key=attrgetter("order"))
    return tuple(tuple(stage) for _, stage in groupby(ordered, lambda handler: handler.order[0]))
