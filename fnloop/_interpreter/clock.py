"""The run's moving clock."""

from collections.abc import Callable
from typing import TypeVar

from fnloop._interpreter.state import RunState
from fnloop._language.clock import Clock
from fnloop._language.events import Trigger
from fnloop._language.moments import Frame, Moment, RunInfo

M = TypeVar("M", bound=Moment)


class RunClock:
    """Counts iterations, epochs, samples and seconds, and stamps moments with them."""

    __slots__ = ("_own", "board", "frame", "iteration", "origin", "samples", "size", "timer")

    def __init__(
        self, setting: RunInfo, board: RunState, timer: Callable[[], float], start: Clock
    ) -> None:
        epoch_base = start.iteration - start.epoch_iteration
        self.frame = Frame(setting, start.epoch, epoch_base, start.epoch_length)
        self.board = board
        self.timer = timer
        self.origin = timer() - start.seconds
        self._own = (timer, self.origin)
        self.iteration = start.iteration
        self.samples = start.samples
        self.size: int | None = None
        """That of the latest batch, if samples are counted."""

    @property
    def epoch_iteration(self) -> int:
        return self.iteration - self.frame.epoch_base

    def begin_epoch(self, length: int | None) -> None:
        self.frame = Frame(self.frame.setting, self.frame.epoch + 1, self.iteration, length)

    def own_seconds(self) -> float:
        """By this process's timer, whatever the ranks have agreed on."""
        timer, origin = self._own
        return timer() - origin

    def hold_at(self, seconds: float) -> None:
        """Show this time until the next is agreed on."""
        self.timer, self.origin = lambda: seconds, 0.0

    def clock(self) -> Clock:
        _, epoch, base, length = self.frame
        seconds = self.timer() - self.origin
        return Clock(self.iteration, epoch, self.iteration - base, length, seconds, self.samples)

    def moment(self, kind: type[M], event: Trigger[Moment], detail: tuple[object, ...] = ()) -> M:
        seconds = self.timer() - self.origin
        ledger = self.board.ledger
        return kind(event, self.frame, self.iteration, seconds, self.samples, ledger, detail)

    def place(self) -> str:
        return f"iteration {self.iteration} (epoch {self.frame.epoch})"
