"""What a run returns."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Never, TypeVar, cast

import attrs

from fnloop import _arguments as arguments
from fnloop import _plots as plots
from fnloop._arguments import Mode
from fnloop._interpreter.snapshot import Snapshot
from fnloop._interpreter.state import HistoryEntry
from fnloop._language import state_view as views
from fnloop._language.clock import Clock, RolledBack, Status
from fnloop._language.moments import Readings
from fnloop._language.names import is_under
from fnloop._language.plan import Fold, Resource
from fnloop._language.ranking import is_better
from fnloop._language.readings import NonNumber, Numbers, fetch
from fnloop._tables import metrics_as_html
from fnloop._terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")

_UNPICKLED: Final = ("unpickled",)
"""A key of the view of a result whose folds are known only by name."""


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
    def results(self) -> Mapping[str, Any]:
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
        """The earliest of a metric's best final values. It is NaN only if all are.

        In a fork that could not get its parent's best file, only the fork's own values count.
        """
        mode = arguments.direction(mode)
        history = self.history
        if name not in history:
            raise KeyError(f"The metric {name!r} has no final value. These do: {[*history]}.")
        own = [p for p in history[name] if p.iteration > self._snapshot.best_after.get(name, -1)]
        best, *others = own or history[name]
        for point in others:
            if is_better(point.value, best.value, mode):
                best = point
        return best

    def state(self, fold: Fold[T, Never, Never], /) -> T:
        """The last state of a fold."""
        if _UNPICKLED in self._view and getattr(fold, "name", None) in self._snapshot.folds:
            return cast("T", self._snapshot.folds[fold.name][0])
        return views.state(self._view, fold)

    def resource(self, scope: Resource[T, Never], /) -> T:
        """The value that a scope had. The scope itself is closed."""
        return views.resource(self._view, scope)

    def records(self) -> list[dict[str, float]]:
        """The history as a dict for each iteration with final values, for `pandas.DataFrame`.

        Each has `iteration`, `epoch` and the metrics. Of two values in one iteration, the later
        counts.
        """
        rows: dict[int, dict[str, float]] = {}
        for name, points in self.history.items():
            for value, iteration, epoch in points:
                rows.setdefault(iteration, {"iteration": iteration, "epoch": epoch})[name] = value
        return [rows[iteration] for iteration in sorted(rows)]

    def plot(self, *names: str) -> Figure:
        """A matplotlib figure of the history: of all metrics, or of those under these names."""
        history = self.history
        for name in names or [""]:
            if not any(not name or is_under(metric, name) for metric in history):
                raise KeyError(f"No metric {name!r} has a final value. These do: {[*history]}.")
        chosen = [m for m in history if not names or any(is_under(m, name) for name in names)]
        return plots.curves({name: history[name] for name in chosen})

    def _repr_html_(self) -> str:
        headline = (
            f"{self.status.value.capitalize()} at iteration {self.iteration}, epoch {self.epoch}, "
            f"after {self.seconds:.1f} s: {self.reason}."
        )
        return metrics_as_html(headline, self.metrics, self.history)

    def __copy__(self) -> Result:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """The plan's functions and the scopes' values stay behind."""
        history = {name: tuple(HistoryEntry(*p) for p in ps) for name, ps in self.history.items()}
        finals = {
            k: v if type(v) is NonNumber else float(cast("float", v))
            for k, v in self._snapshot.finals.items()
        }
        position = getattr(self._snapshot.position, "portable", lambda: None)()
        snapshot = attrs.evolve(self._snapshot, history=history, finals=finals, position=position)
        parts = (self.status, self.reason, snapshot, dict(self.metrics), dict(self.results))
        # Between processes torch would share tensors, which fails once the sender has exited.
        return _unpickled, (pickle.dumps(parts),)

    def __repr__(self) -> str:
        return (
            f"<Result: {self.status.value} at iteration {self.iteration}, epoch {self.epoch} "
            f"({printable(str(self.reason))}); metrics {self.metrics!r}>"
        )


def _unpickled(data: bytes) -> Result:
    """Pickles name this function, so it stays here. The format is known a few layers up."""
    migrations = importlib.import_module("fnloop._checkpoint.format.migrations")
    status, reason, snapshot, metrics, results = migrations.unpickled(data)
    readings = Readings(Numbers(metrics), MappingProxyType(results))
    return Result(status, reason, snapshot, {_UNPICKLED: None}, readings)
