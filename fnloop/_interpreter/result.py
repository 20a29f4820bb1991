"""What a run returns."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Never, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._arguments import Mode
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language import state_view as views
from fnloop._language.clock import Clock, RolledBack, Status
from fnloop._language.moments import Readings
from fnloop._language.plan import Fold, Resource
from fnloop._language.ranking import is_better
from fnloop._language.readings import fetch

T = TypeVar("T")


class Point(NamedTuple):
    """A final value of a metric, and when it was published."""

    value: float
    iteration: int
    epoch: int


@attrs.frozen(eq=False, repr=False)
class Result:
    """How a run ended and what it measured. Pass it as `start=` to continue it."""

    status: Status
    reason: str
    _snapshot: Snapshot
    _view: dict[object, object]
    _readings: Readings

    @property
    def clock(self) -> Clock:
        return self._snapshot.clock

    @property
    def iteration(self) -> int:
        return self.clock.iteration

    @property
    def epoch(self) -> int:
        return self.clock.epoch

    @property
    def epoch_iteration(self) -> int:
        return self.clock.epoch_iteration

    @property
    def epoch_length(self) -> int | None:
        return self.clock.epoch_length

    @property
    def seconds(self) -> float:
        return self.clock.seconds

    @property
    def samples(self) -> int | None:
        return self.clock.samples

    @property
    def skipped(self) -> tuple[int, ...]:
        """The numbers of all batches that `skip_batches` and rollbacks have left out, in order."""
        planned = (number for each in self.rollbacks for number in each.skipped)
        return tuple(sorted({*self._snapshot.skipped, *planned}))

    @property
    def rollbacks(self) -> tuple[RolledBack, ...]:
        """What each rollback was for, where it went back to and what it skipped."""
        return self._snapshot.rollbacks

    @property
    def metrics(self) -> Mapping[str, float]:
        """The last value of each metric."""
        return self._readings.metrics

    @property
    def results(self) -> Mapping[str, object]:
        """Published values that are not numbers."""
        return self._readings.results

    @property
    def history(self) -> Mapping[str, tuple[Point, ...]]:
        """Every final value of each metric, oldest first."""
        history = self._snapshot.history
        fetch(entry.value for entries in history.values() for entry in entries)
        return MappingProxyType(
            {
                name: tuple(Point(float(value), *when) for value, *when in entries)
                for name, entries in history.items()
            }
        )

    def best(self, name: str, *, mode: Mode) -> Point:
        """The earliest of a metric's best final values. It is NaN only if all are."""
        mode = arguments.direction(mode)
        history = self.history
        if name not in history:
            raise KeyError(f"The metric {name!r} has no final value. These do: {[*history]}.")
        best = history[name][0]
        for point in history[name]:
            if is_better(point.value, best.value, mode):
                best = point
        return best

    def state(self, fold: Fold[T, Never, Never], /) -> T:
        """The last state of a fold."""
        return views.state(self._view, fold)

    def resource(self, scope: Resource[T, Never], /) -> T:
        """The value that a scope had. The scope itself is closed."""
        return views.resource(self._view, scope)

    def __repr__(self) -> str:
        return (
            f"<Result: {self.status.value} at iteration {self.iteration}, epoch {self.epoch} "
            f"({self.reason}); metrics {self.metrics!r}>"
        )
