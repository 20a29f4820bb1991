"""What a handler is given: a view of the run that never changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Never, Self, SupportsFloat, TypeVar

import attrs

from fnloop._language import state_view as views
from fnloop._language.clock import Clock, Limits, RolledBack
from fnloop._language.groups import Group
from fnloop._language.state_view import StateView

if TYPE_CHECKING:
    from fnloop._language.events import Trigger
    from fnloop._language.plan import Fold, Resource

B_co = TypeVar("B_co", covariant=True)
O_co = TypeVar("O_co", covariant=True)
P_co = TypeVar("P_co", covariant=True)
T = TypeVar("T")


class Readings(NamedTuple):
    """The published values in one state view."""

    metrics: Mapping[str, float]
    results: Mapping[str, object]


@attrs.frozen(eq=False)
class RunInfo:
    """What stays the same for a whole run."""

    limits: Limits
    rank: int
    world_size: int
    parent: Moment | None
    step: object
    config: Mapping[str, object]
    data: object
    size_of: Callable[[object], int]
    read: Callable[[StateView], Readings]
    read_running: Callable[[StateView], Mapping[str, float]]
    gather: Callable[[Any], list[Any]]
    of_replicas: Callable[[list[Any]], list[Any]]
    scopes: object
    """The run's open scopes, through which an inner run shares the keyed ones."""
    cursor: Callable[[], object]
    """A weak reference to the run's cursor, for an inner run that reads the same data."""
    rollbacks: tuple[RolledBack, ...] = ()
    uptime_offset: float = 0.0
    left_out: set[int] = attrs.Factory(set)
    """The iterations whose step asked to be left out of the metrics. It only grows."""


class EpochInfo(NamedTuple):
    """What stays the same for an epoch, kept apart so that a moment is cheap to build."""

    run: RunInfo
    number: int
    base: int
    """The number of iterations before it."""
    length: int | None


class Moment:
    """The run at one event: its clock, its metrics, and the state of its folds and scopes."""

    __slots__ = ("_detail", "_epoch", "_event", "_iteration", "_samples", "_seconds", "_view")

    def __init__(
        self,
        event: Trigger[Moment],
        epoch: EpochInfo,
        iteration: int,
        seconds: float,
        samples: int | None,
        view: StateView,
        detail: tuple[object, ...],
    ) -> None:
        self._event = event
        self._epoch = epoch
        self._iteration = iteration
        self._seconds = seconds
        self._samples = samples
        self._view = view
        self._detail: tuple[Any, ...] = detail

    def _with_view(self, view: StateView) -> Self:
        return type(self)(
            self._event,
            self._epoch,
            self._iteration,
            self._seconds,
            self._samples,
            view,
            self._detail,
        )

    def __repr__(self) -> str:
        return f"<{self._event!r} at iteration {self._iteration}, epoch {self.epoch}>"

    @property
    def event(self) -> Trigger[Moment]:
        return self._event

    @property
    def iteration(self) -> int:
        """The iteration, counted from 1 over the whole run. It includes the one under way."""
        return self._iteration

    @property
    def epoch(self) -> int:
        """The epoch, counted from 1. It includes the one under way."""
        return self._epoch.number

    @property
    def epoch_iteration(self) -> int:
        return self._iteration - self._epoch.base

    @property
    def epoch_length(self) -> int | None:
        """The number of iterations in this epoch, if it is known."""
        return self._epoch.length

    @property
    def seconds(self) -> float:
        """The time spent running, including that of the earlier runs which this one resumes."""
        return self._seconds

    @property
    def uptime(self) -> float:
        """The seconds since this call of `run` began. A rollback does not turn them back."""
        return self._seconds + self._epoch.run.uptime_offset

    @property
    def rollbacks(self) -> tuple[RolledBack, ...]:
        """Those that the run has made so far, oldest first."""
        return self._epoch.run.rollbacks

    @property
    def samples(self) -> int | None:
        """The sum of the batches' sizes so far, or `None` if nothing in the run needs sizes."""
        return self._samples

    @property
    def clock(self) -> Clock:
        _, epoch, base, length = self._epoch
        iteration = self._iteration
        return Clock(iteration, epoch, iteration - base, length, self._seconds, self._samples)

    @property
    def limits(self) -> Limits:
        return self._epoch.run.limits

    @property
    def rank(self) -> int:
        return self._epoch.run.rank

    @property
    def world_size(self) -> int:
        return self._epoch.run.world_size

    @property
    def parent(self) -> Moment | None:
        """The outer loop's moment, inside an evaluation."""
        return self._epoch.run.parent

    @property
    def step(self) -> object:
        """The loop's step."""
        return self._epoch.run.step

    @property
    def data(self) -> object:
        """What was passed to `run`."""
        return self._epoch.run.data

    @property
    def config(self) -> Mapping[str, object]:
        """The `config=` of the run's checkpoint plan, with nested names joined by slashes."""
        return self._epoch.run.config

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each metric, running or final."""
        return self._epoch.run.read(self._view).metrics

    @property
    def running(self) -> Mapping[str, float]:
        """Those of `metrics` that are not final yet."""
        return self._epoch.run.read_running(self._view)

    @property
    def results(self) -> Mapping[str, Any]:
        """Published values that are not numbers, such as a confusion matrix."""
        return self._epoch.run.read(self._view).results

    def gather(self, value: T, /, *, data_parallel: bool = False) -> list[T]:
        """Each rank's value, by rank. All ranks must call this at the same event.

        With `data_parallel`, there is one for each share of the data, so none counts twice.
        """
        values = self._epoch.run.gather(value)
        return self._epoch.run.of_replicas(values) if data_parallel else values

    def state(self, fold: Fold[T, Never, Never], /) -> T:
        """The state of a fold."""
        return views.state(self._view, fold)

    def resource(self, scope: Resource[T, Never], /) -> T:
        """The value of a `scope`, or of a `during` on an iteration that it chose."""
        view = self._view
        if type(view) is dict and scope in view:  # This shortcut serves most iterations.
            value: T = view[scope]  # type: ignore[assignment]  # a view's values are untyped
            return value
        return views.resource(view, scope)


class BeforeStep(Moment, Generic[B_co]):
    """The moment of `ITERATION_STARTED`."""

    __slots__ = ()

    @property
    def batch(self) -> B_co:
        batch: B_co = self._detail[0]
        return batch

    @property
    def size(self) -> int:
        """The batch's size, by the loop's `size` function."""
        size: int | None = self._detail[1]
        return self._epoch.run.size_of(self._detail[0]) if size is None else size


class AfterStep(BeforeStep[B_co], Generic[B_co, O_co]):
    """The moment of `ITERATION_COMPLETED`."""

    __slots__ = ()

    @property
    def output(self) -> O_co:
        """What the step returned."""
        output: O_co = self._detail[2]
        return output

    @property
    def parts(self) -> tuple[Self, ...]:
        """A moment for each batch of a group, with its own size and output; otherwise just this.

        There is none if `train_step` has skipped the update for not being finite.
        """
        if self._iteration in self._epoch.run.left_out:
            return ()
        group, _, output = self._detail
        if (
            type(group) is not Group
            or group._joined is not output
            or (group and not group._outputs)
        ):
            return (self,)
        parts = zip(group, group._counted(self._epoch.run.size_of), group._outputs, strict=True)
        where = (self._event, self._epoch, self._iteration, self._seconds, self._samples)
        return tuple(type(self)(*where, self._view, part) for part in parts)


class Failure(Moment):
    """The moment of `FAILED`."""

    __slots__ = ()

    @property
    def error(self) -> BaseException:
        error: BaseException = self._detail[0]
        return error


class Emitted(Moment, Generic[P_co]):
    """The moment of a user's `Event`."""

    __slots__ = ()

    @property
    def payload(self) -> P_co:
        payload: P_co = self._detail[0]
        return payload


class Published(Moment):
    """The moment of `published` and `improved`."""

    __slots__ = ()

    @property
    def name(self) -> str:
        """The metric's name."""
        name: str = self._detail[0]
        return name

    @property
    def value(self) -> float:
        value: SupportsFloat = self._detail[1]
        return float(value)
