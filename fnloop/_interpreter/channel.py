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
    """Its stage, its plan's key in the roster, and its place in that plan."""
    label: str
    kind: Literal["handler", "upkeep"]
    quiet: bool
    """Whether it never gives a command on an iteration's event."""
    detach: Callable[[], None]
    """Takes this slot's handler off all its events."""


Stages: TypeAlias = tuple[tuple[BoundHandler, ...], ...]


class Tally(NamedTuple):
    """What a channel needs to carry on in another run."""

    occurrences: int
    epoch_base: int
    previous: Clock


class _Gate(NamedTuple):
    """The slots that share a filter, in a heap by the next count at which it may hold."""

    due: int
    order: tuple[Stage, int, int]
    only: Filter
    clocked: bool
    stages: Stages


class Channel:
    __slots__ = (
        "_gates",
        "_reads",
        "_slots",
        "_stale",
        "count",
        "due",
        "epoch_base",
        "event",
        "gate_due",
        "previous",
        "steady",
    )

    def __init__(self, event: Trigger[Moment], tally: Tally | None = None) -> None:
        self.event = event
        self.count, self.epoch_base, self.previous = tally or (0, 0, Clock())
        self.due = NEVER
        """Below this count there is nothing to do, so the run need not even build a moment."""
        self.steady: Stages = ()
        """The slots without a filter."""
        self.gate_due = NEVER
        """Below this count, `steady` is all that fires."""
        self._slots: dict[BoundHandler, None] = {}
        self._gates: list[_Gate] = []
        self._reads = Reads.COUNT
        self._stale = False

    def add(self, slot: BoundHandler) -> None:
        self._slots[slot] = None
        self._stale = True
        self.wake()

    def remove(self, slot: BoundHandler) -> None:
        self._slots.pop(slot, None)
        self._stale = True
        self.wake()

    def wake(self) -> None:
        """Have the next occurrence visited. Another thread may call this."""
        self.due = 0
        self.gate_due = 0

    def close(self) -> None:
        self._slots, self._gates, self.steady = {}, [], ()

    def begin_epoch(self, occurrences: int) -> None:
        self.epoch_base = occurrences
        if self._gates and self._reads & Reads.EPOCH:
            self._stale = True
            self.wake()

    def loud_filters(self) -> set[Filter]:
        return {slot.only for slot in self._slots if not slot.quiet}

    def select(self, count: int, moment: Moment) -> Stages:
        """The slots that fire at this occurrence, by stage."""
        if self._stale:
            self._rebuild(count)
        gates = self._gates
        chosen = [self.steady] if self.steady else []
        if gates and gates[0].due <= count:
            tick = self._tick(count, moment)
            while gates[0].due <= count:
                _, order, only, clocked, stages = gates[0]
                # A filter of the clock compares with the previous occurrence, so it sees them all.
                due = count + 1 if clocked else only._next(count + 1, self.epoch_base, True)
                heapq.heapreplace(gates, _Gate(due, order, only, clocked, stages))
                if only(tick):
                    chosen.append(stages)
        self.gate_due = gates[0].due if gates else NEVER
        self.due = 0 if self.steady else self.gate_due
        if len(chosen) > 1:
            return _staged(slot for stages in chosen for stage in stages for slot in stage)
        return chosen[0] if chosen else ()

    def _rebuild(self, count: int) -> None:
        self._stale = False
        by_filter: dict[Filter, list[BoundHandler]] = {}
        for slot in self._slots:
            by_filter.setdefault(slot.only, []).append(slot)
        self.steady = _staged(by_filter.pop(always, ()))
        self._reads = Reads.COUNT
        self._gates = []
        for only, slots in by_filter.items():
            reads = only._reads
            self._reads |= reads
            clocked = bool(reads & Reads.CLOCK)
            due = count if clocked else only._next(count, self.epoch_base, True)
            self._gates.append(_Gate(due, slots[0].order, only, clocked, _staged(slots)))
        heapq.heapify(self._gates)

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


def _staged(slots: Iterable[BoundHandler]) -> Stages:
    ordered = sorted(slots, key=attrgetter("order"))
    return tuple(tuple(stage) for _, stage in groupby(ordered, lambda slot: slot.order[0]))
