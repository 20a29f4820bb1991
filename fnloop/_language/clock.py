"""Where a run is, where it is to end, and how it ended."""

import enum
from typing import Final, NamedTuple

import attrs

from fnloop import _arguments as arguments

_ROWS_SHOWN: Final = 32


class Clock(NamedTuple):
    """How far a run has come. Counts start at 1 and include the iteration or epoch under way."""

    iteration: int = 0
    epoch: int = 0
    epoch_iteration: int = 0
    epoch_length: int | None = None
    seconds: float = 0.0
    samples: int | None = None


@attrs.frozen
class Tick:
    """One occurrence of an event, as a filter sees it."""

    count: int
    """Which occurrence this is, from 1."""
    now: Clock = Clock()
    previous: Clock = Clock()
    """The clock at the event's previous occurrence, or at the run's start."""
    epoch_count: int = attrs.Factory(lambda tick: tick.count, takes_self=True)
    """Which occurrence this is within its epoch, from 1."""


@attrs.frozen
class Limits:
    """A run ends at the first of these that it reaches. `None` is no limit."""

    epochs: int | None = None
    iterations: int | None = None
    samples: int | None = None


def limits_from(
    epochs: int | None, iterations: int | None, samples: int | None, until_stopped: bool = False
) -> Limits:
    """The limits that the arguments of a run ask for."""
    given = {
        name: arguments.whole(value, name, f"loop.run(data, {name}=10)")
        for name, value in (("epochs", epochs), ("iterations", iterations), ("samples", samples))
        if value is not None
    }
    if until_stopped and given:
        raise ValueError(
            f"until_stopped=True means no limit, but {' and '.join(given)} is set. "
            "Drop until_stopped: a handler can stop any run before its limit."
        )
    return Limits(**given) if given or until_stopped else Limits(epochs=1)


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


class RolledBack(NamedTuple):
    """A rollback that a run has made."""

    reason: str
    iteration: int
    """The one in which the trouble showed."""
    returned_to: int
    """The iteration of the checkpoint that the run went back to."""
    skipped: tuple[int, ...]
    """The numbers of the batches that it leaves out for this."""
    rows: tuple[object, ...] = ()
    """Those batches' indices in the dataset, if the data is an `fl.loader`."""

    def __str__(self) -> str:
        rows, more = ", ".join(map(str, self.rows[:_ROWS_SHOWN])), len(self.rows) - _ROWS_SHOWN
        rows += f" and {more} more" * (more > 0)
        return (
            f"At iteration {self.iteration}, {self.reason}. The run went back to iteration "
            f"{self.returned_to}, and skips batch{'es' * (len(self.skipped) > 1)} "
            f"{', '.join(map(str, self.skipped))}{f' (rows {rows} of the dataset)' * bool(rows)}"
        )


class Status(enum.Enum):
    """How a run ended."""

    FINISHED = "finished"
    """It reached a limit. It can be continued with a higher one."""
    EXHAUSTED = "exhausted"
    """The data ran out before any limit was reached."""
    STOPPED = "stopped"
    """A handler returned `Stop`. Only `continue_stopped=True` continues it."""
    SUSPENDED = "suspended"
    """A handler returned `Suspend`, or a signal came. It can be resumed."""
