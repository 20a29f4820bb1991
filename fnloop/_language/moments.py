"""What a handler is given: a view of the run that never changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Never, Self, SupportsFloat, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._language import state_view as ledgers
from fnloop._language.clock import Clock, Limits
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
    """The published values in one version of the ledger."""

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
    data: object
    size_of: Callable[[object], int]
    read: Callable[[StateView], Readings]
    read_running: Callable[[StateView], Mapping[str, float]]
    gather: Callable[[Any], list[Any]]
    scopes: object
    """The run's open scopes, through which an inner run shares the keyed ones."""


class Frame(NamedTuple):
    """What stays the same for an epoch, kept apart so that a moment is cheap to build."""

    setting: RunInfo
    epoch: int
    epoch_base: int
    epoch_length: int | None


class Moment:
    """The run at one event: its clock, its metrics, and the state of its folds and scopes."""

    __slots__ = ("_detail", "_event", "_frame", "_iteration", "_ledger", "_samples", "_seconds")

    def __init__(
        self,
        event: Trigger[Moment],
        frame: Frame,
        iteration: int,
        seconds: float,
        samples: int | None,
        ledger: StateView,
        detail: tuple[object, ...],
    ) -> None:
        self._event = event
        self._frame = frame
        self._iteration = iteration
        self._seconds = seconds
        self._samples = samples
        self._ledger = ledger
        self._detail: tuple[Any, ...] = detail

    def _showing(self, ledger: StateView) -> Self:
        return type(self)(
            self._event,
            self._frame,
            self._iteration,
            self._seconds,
            self._samples,
            ledger,
            self._detail,
        )

    def __repr__(self) -> str:
        return f"<{self._event!r} at iteration {self._iteration}, epoch {self.epoch}>"

    @property
    def event(self) -> Trigger[Moment]:
        return self._event

    @property
    def iteration(self) -> int:
        """From 1, over the whole run, including the one under way."""
        return self._iteration

    @property
    def epoch(self) -> int:
        """From 1, including the one under way."""
        return self._frame.epoch

    @property
    def epoch_iteration(self) -> int:
        return self._iteration - self._frame.epoch_base

    @property
    def epoch_length(self) -> int | None:
        """The number of iterations in this epoch, if it is known."""
        return self._frame.epoch_length

    @property
    def seconds(self) -> float:
        """The time spent running, including that of the runs which this one carries on."""
        return self._seconds

    @property
    def samples(self) -> int | None:
        """The sum of the batches' sizes so far, or `None` if nothing in the run needs sizes."""
        return self._samples

    @property
    def clock(self) -> Clock:
        _, epoch, base, length = self._frame
        iteration = self._iteration
        return Clock(iteration, epoch, iteration - base, length, self._seconds, self._samples)

    @property
    def limits(self) -> Limits:
        return self._frame.setting.limits

    @property
    def rank(self) -> int:
        return self._frame.setting.rank

    @property
    def world_size(self) -> int:
        return self._frame.setting.world_size

    @property
    def parent(self) -> Moment | None:
        """The outer loop's moment, inside an evaluation."""
        return self._frame.setting.parent

    @property
    def step(self) -> object:
        """The loop's step."""
        return self._frame.setting.step

    @property
    def data(self) -> object:
        """What was passed to `run`."""
        return self._frame.setting.data

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each metric, running or final."""
        return self._frame.setting.read(self._ledger).metrics

    @property
    def running(self) -> Mapping[str, float]:
        """Those of `metrics` that are not final yet."""
        return self._frame.setting.read_running(self._ledger)

    @property
    def results(self) -> Mapping[str, object]:
        """Published values that are not numbers, such as a confusion matrix."""
        return self._frame.setting.read(self._ledger).results

    def gather(self, value: T, /) -> list[T]:
        """Each rank's value, by rank. All ranks must call this at the same event."""
        return self._frame.setting.gather(value)

    def state(self, fold: Fold[T, Never, Never], /) -> T:
        """The state of a fold."""
        return ledgers.state(self._ledger, fold)

    def resource(self, scope: Resource[T, Never], /) -> T:
        """The value of a `scope`, or of a `during` on an iteration that it chose."""
        ledger = self._ledger
        if type(ledger) is dict and scope in ledger:  # The usual case, on every iteration.
            value: T = ledger[scope]  # type: ignore[assignment]  # a ledger's values are untyped
            return value
        return ledgers.resource(ledger, scope)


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
        return self._frame.setting.size_of(self._detail[0]) if size is None else size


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
        """A moment for each batch of a group, with its own size and output; otherwise just this."""
        group, _, output = self._detail
        if type(group) is not Group or not group._outputs:
            return (self,)
        if group._joined is not output:
            arguments.warn(
                "The step changed the output of a group, so metrics see the group as one batch, "
                "which skews some. Make the change in the forward function, or give each batch's "
                "output with group.report(outputs, joined)."
            )
            return (self,)
        parts = zip(group, group._counted(self._frame.setting.size_of), group._outputs, strict=True)
        where = (self._event, self._frame, self._iteration, self._seconds, self._samples)
        return tuple(type(self)(*where, self._ledger, part) for part in parts)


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
