"""The run's counters, and the moments that are stamped with them."""

from collections.abc import Callable
from typing import TypeVar

from fnloop._interpreter.state import RunState
from fnloop._language.clock import Clock
from fnloop._language.events import Trigger
from fnloop._language.moments import EpochInfo, Moment, RunInfo

M = TypeVar("M", bound=Moment)


class RunClock:
    """Counts iterations, epochs, samples and seconds, and stamps moments with them."""

    __slots__ = (
        "_own",
        "epoch",
        "epoch_skips",
        "firing",
        "iteration",
        "origin",
        "samples",
        "size",
        "skipped",
        "state",
        "timer",
    )

    def __init__(
        self, info: RunInfo, state: RunState, timer: Callable[[], float], start: Clock
    ) -> None:
        epoch_base = start.iteration - start.epoch_iteration
        self.epoch = EpochInfo(info, start.epoch, epoch_base, start.epoch_length)
        self.state = state
        self.timer = timer
        self.origin = timer() - start.seconds
        self._own = (timer, self.origin)
        self.iteration = start.iteration
        self.samples = start.samples
        self.size: int | None = None
        """The size of the latest batch, if samples are counted."""
        self.skipped: list[int] = []
        """The numbers of the batches that the cursor has left out."""
        self.firing: Moment | None = None
        self.epoch_skips = 0
        """How many of those the epoch's length includes."""

    @property
    def batches(self) -> int:
        """The number of batches that the data has given, skipped ones included."""
        return self.iteration + len(self.skipped)

    @property
    def epoch_batches(self) -> int:
        return self.iteration - self.epoch.base + self.epoch_skips

    @property
    def epoch_iteration(self) -> int:
        return self.iteration - self.epoch.base

    def begin_epoch(self, length: int | None) -> None:
        self.epoch_skips = 0
        self.epoch = EpochInfo(self.epoch.run, self.epoch.number + 1, self.iteration, length)

    def own_seconds(self) -> float:
        """The time by this process's own timer, even while `hold_at` shows another."""
        timer, origin = self._own
        return timer() - origin

    def hold_at(self, seconds: float) -> None:
        """Show this time until the next call, so that all ranks' filters see the same."""
        self.timer, self.origin = lambda: seconds, 0.0

    def now(self) -> Clock:
        _, epoch, base, length = self.epoch
        seconds = self.timer() - self.origin
        return Clock(self.iteration, epoch, self.iteration - base, length, seconds, self.samples)

    def moment(self, kind: type[M], event: Trigger[Moment], detail: tuple[object, ...] = ()) -> M:
        seconds = self.timer() - self.origin
        view = self.state.view
        return kind(event, self.epoch, self.iteration, seconds, self.samples, view, detail)

    def where(self) -> str:
        return f"iteration {self.iteration} (epoch {self.epoch.number})"
