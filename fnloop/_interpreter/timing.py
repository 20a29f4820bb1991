"""Timing a run's work for its observers. A run without any reads no timer here."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Literal, TypeVar

import attrs

from fnloop._interpreter.channel import BoundHandler, Stages
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.plans import silent
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan
from fnloop._language.primitives import Span

T = TypeVar("T")


class Observing:
    def __init__(
        self, odometer: RunClock, observers: Mapping[AnyPlan, Callable[[Span], object]]
    ) -> None:
        self._odometer = odometer
        self._observers = observers

    def stages(self, stages: Stages) -> Stages:
        if not self._observers:
            return stages
        return tuple(
            tuple(attrs.evolve(slot, call=partial(self._call, slot)) for slot in stage)
            for stage in stages
        )

    def step(self, step: Callable[[object], object]) -> Callable[[object], object]:
        if not self._observers:
            return step
        return lambda batch: self.timed("step", "step", None, partial(step, batch))

    def batches(self, batches: Iterator[object]) -> Iterator[object]:
        if not self._observers:
            return batches
        # Ends when `next` raises StopIteration.
        return map(partial(self.timed, "data", "data", None), repeat(batches.__next__))

    def _call(self, slot: BoundHandler, moment: Moment) -> object:
        if slot.call is silent:
            return None
        return self.timed(slot.kind, slot.label, moment.event, partial(slot.call, moment))

    def timed(
        self,
        kind: Literal["data", "step", "handler", "upkeep"],
        name: str,
        event: Trigger[Moment] | None,
        work: Callable[[], T],
    ) -> T:
        if not self._observers:
            return work()
        clock, began = self._odometer.clock(), self._odometer.own_seconds()
        try:
            return work()
        finally:
            span = Span(kind, name, event, clock, self._odometer.own_seconds() - began)
            for observer in list(self._observers.values()):
                observer(span)
