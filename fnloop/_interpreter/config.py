"""What one call of `Loop.run` asks for."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.clock import Clock, Limits
from fnloop._language.filters import Reads
from fnloop._language.groups import Group
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, CountSamples, triggers_of
from fnloop._torch.nested import default_size

B = TypeVar("B")
O = TypeVar("O")


@attrs.frozen
class Clocked(Generic[B, O]):
    """A step that takes the clock too. Called outside a run, it gets a clock at zero."""

    fn: Callable[[B, Clock], O]

    def __call__(self, batch: B, /) -> O:
        return self.fn(batch, Clock())


@attrs.frozen(eq=False)
class RunConfig:
    step: Callable[[object], object]
    size: Callable[[object], int] | None
    timer: Callable[[], float]
    own_plan: AnyPlan
    extra_plan: AnyPlan
    data: Iterable[object]
    limits: Limits
    epoch_length: int | None
    start: Snapshot
    parent: Moment | None

    @property
    def is_clocked(self) -> bool:
        return isinstance(self.step, Clocked)

    def step_with(self, clock: Callable[[], Clock]) -> Callable[[object], object]:
        step = self.step
        return (lambda batch: step.fn(batch, clock())) if isinstance(step, Clocked) else step

    def size_of(self, batch: object) -> int:
        if type(batch) is Group:
            return sum(batch._counted(self.size_of))
        if self.size is None:
            return default_size(batch)
        size = self.size(batch)
        if type(size) is int and size >= 0:
            return size
        example = "size=lambda batch: int(batch['attention_mask'].sum())"
        return arguments.whole(size, "What size(batch) returns", example, least=0)

    def counts_samples(self, parts: Iterable[AnyPlan]) -> bool:
        """Whether the `samples` clock runs. It cannot begin in a run that is carried on."""
        needed = self.limits.samples is not None or any(map(reads_samples, parts))
        if self.start.clock.iteration and self.start.clock.samples is None:
            if needed:
                raise uncounted()
            return False
        wanted = self.size is not None or any(isinstance(part, CountSamples) for part in parts)
        return needed or wanted or self.start.clock.samples is not None


def reads_samples(part: AnyPlan) -> bool:
    return any(
        only._reads & Reads.SAMPLES for when in triggers_of(part) for only in when.events.values()
    )


def uncounted() -> ValueError:
    return ValueError(
        "The samples clock is needed, but this run did not count samples from its start. "
        "Give the loop fl.count_samples(), or size=, before the first run."
    )


def limit_reached(limits: Limits, clock: Clock, *, in_epoch: bool) -> str | None:
    """The reason to end, if a limit allows no further step."""
    done = {
        "iterations": clock.iteration,
        "samples": clock.samples,
        "epochs": clock.epoch - in_epoch,
    }
    for name, count in done.items():
        limit = getattr(limits, name)
        if limit is not None and (count or 0) >= limit:
            return f"reached the limit of {name}={limit}"
    return None
