"""What one call of `Loop.run` asks for."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.clock import Clock, Limits
from fnloop._language.groups import Group
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, CountSamples, reads_samples
from fnloop._language.readings import Flatten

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
    default_size: Callable[[object], int]
    flatten: Flatten
    """This and `default_size` come from outside, as they know about tensors."""
    continue_stopped: bool = False
    settings: Mapping[str, object] = attrs.Factory(dict)
    steps_left_out: Callable[[], int] | None = None
    """Counts the updates that the step has skipped, if it ever leaves one out of the metrics."""
    uptime: float = 0.0
    """The seconds that this call of `run` took before its latest rollback."""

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
            return self.default_size(batch)
        size = self.size(batch)
        if type(size) is int and size >= 0:
            return size
        example = "size=lambda batch: int(batch['attention_mask'].sum())"
        return arguments.whole(size, "What size(batch) returns", example, least=0)

    def counts_samples(self, parts: Iterable[AnyPlan]) -> bool:
        """Whether the `samples` clock runs. It cannot begin in a resumed run."""
        needed = self.limits.samples is not None or any(map(reads_samples, parts))
        if self.start.clock.iteration and self.start.clock.samples is None:
            if needed:
                raise uncounted()
            return False
        wanted = self.size is not None or any(isinstance(part, CountSamples) for part in parts)
        return needed or wanted or self.start.clock.samples is not None


def uncounted() -> ValueError:
    return ValueError(
        "The samples clock is needed, but this run did not count samples from its start. "
        "Give the loop fl.count_samples(), or size=, before the first run."
    )
