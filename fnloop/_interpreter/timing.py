"""Timing a run's work for its observers. A run without any reads no timer here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import repeat
from typing import TypeVar

import attrs

from fnloop._interpreter.channel import BoundHandler, Stages
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.plans import silent
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan
from fnloop._language.primitives import Kind, Span

T = TypeVar("T")


class Timing:
    def __init__(
        self, clock: RunClock, observers: Mapping[AnyPlan, Callable[[Span], object]]
    ) -> None:
        self._clock = clock
        self._observers = observers

    def stages(self, stages: Stages) -> Stages:
        if not self._observers:
            return stages
        return tuple(
            tuple(attrs.evolve(handler, call=partial(self._call, handler)) for handler in stage)
            for stage in stages
        )

    def step(self, step: Callable[[object], object]) -> Callable[[object], object]:
        if not self._observers:
            return step
        return lambda batch: self.timed("step", "step", None, partial(step, batch))

    def batches(self, batches: Iterator[object]) -> Iterator[object]:
        if not self._observers:
            return batches
        # The map ends when `next` raises StopIteration.
        return map(partial(self.timed, "data", "data", None), repeat(batches.__next__))

    def _call(self, handler: BoundHandler, moment: Moment) -> object:
        if handler.call is silent:
            return None
        return self.timed(handler.kind, handler.label, moment.event, partial(handler.call, moment))

    def timed(
        self, kind: Kind, name: str, event: Trigger[Moment] | None, work: Callable[[], T]
    ) -> T:
        with self.span(kind, name, event) if self._observers else nullcontext():
            return work()

    @contextmanager
    def span(
        self, kind: Kind, name: str = "", event: Trigger[Moment] | None = None
    ) -> Iterator[None]:
        now, began = self._clock.now(), self._clock.own_seconds()
        try:
            yield
        finally:
            span = Span(kind, name or kind, event, now, self._clock.own_seconds() - began)
            for observer in list(self._observers.values()):
                observer(span)
