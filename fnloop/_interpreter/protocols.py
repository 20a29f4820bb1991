"""What a run needs from outside: a cursor, a coordinator and services. `Loop` supplies them.

A run calls them at a boundary, when it builds an epoch's iterator, or when a fetch fails. Only
ranks that train together involve their coordinator in each step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple, ParamSpec, Protocol, TypeVar

from fnloop._interpreter.snapshot import Ending, Phase

if TYPE_CHECKING:
    from fnloop._interpreter.result import Result
    from fnloop._interpreter.run import Run

P = ParamSpec("P")
T = TypeVar("T")


class Cursor(Protocol):
    """The position in the data."""

    def open(self, run: Run) -> None:
        """Go to the position in the run's start snapshot."""

    def begin_epoch(self) -> None: ...

    def length(self) -> int | None:
        """The number of batches in this epoch, if it is known."""

    def batches(self) -> Iterator[object]:
        """The rest of this epoch."""

    def is_used_up(self) -> bool:
        """For an epoch that has reached its known length: whether the data has no more."""

    def ran_out(self) -> None:
        """Note that `batches` ended by itself."""

    def is_exhausted(self, *, at_limit: bool) -> bool:
        """Whether the run must end for lack of data. `at_limit` says that it ends here anyway."""

    def finish(self) -> None:
        """The run is about to complete, and its last handlers may read the same data."""

    def position(self) -> object:
        """All that another run needs to continue from here."""

    def close(self) -> None: ...


class Decision(NamedTuple):
    """What is to happen at a boundary."""

    end: Ending | None
    phase: Phase
    requests: tuple[int, ...]
    """A set of bits from each service."""


class Coordinator:
    """Keeps several processes in agreement. This base class is the one for a single process."""

    rank = 0
    size = 1
    in_lockstep = False
    """Whether the ranks take each iteration together, with a boundary after it."""
    independent = False
    """Whether each rank goes through its own batches, and so may have none."""

    @staticmethod
    def gather(value: T) -> list[T]:
        """Each rank's value, by rank."""
        return [value]

    @staticmethod
    def of_replicas(by_rank: list[T]) -> list[T]:
        """Of each rank's value, one for each share of the data."""
        return by_rank

    @staticmethod
    def alone(fn: Callable[P, T]) -> Callable[P, T]:
        """A form of `fn` that acts as if its process were the only one."""
        return fn

    def open(self, run: Run) -> None:
        pass

    def epoch_length(self, own: int | None, *, resumed: bool = False) -> int | None:
        """The length that holds for this rank, given that of its own data."""
        return own

    def wrap_step(self, step: Callable[[object], object]) -> Callable[[object], object]:
        return step

    def next_batch(self, batches: Iterator[object]) -> Iterator[object]:
        """In lockstep: one batch, if every rank has one. It also counts the samples."""
        return batches

    def agree_on_batch(self, found: bool, skips: bool) -> tuple[bool, bool]:
        """Whether every rank has a further batch, and whether any would skip it."""
        return found, skips

    def give_up_the_batch(self, *, elsewhere: bool) -> bool:
        """A signal has cut a fetch short. Whether all ranks can go to a boundary without it."""
        return True

    def skips_boundary(self, phase: Phase) -> bool:
        """Whether nothing can need deciding here, so that the ranks need not synchronise."""
        return False

    def agree(self, own: Decision, *, plans_changed: bool) -> Decision:
        """The decision of all ranks. A request's bit is set if any rank set it."""
        return own

    def abort(self, error: BaseException) -> None:
        """Make sure that no other rank waits for this one."""

    def close(self) -> None:
        """Undo what `open` did."""


class Service:
    """Work beside the plan, such as checkpoints. A run calls its services in order."""

    def open(self, run: Run) -> None:
        """The scopes are open and the data is in position. No event has fired yet."""

    def request(self) -> int:
        """At a boundary: what this rank wants done, as bits of the service's own choosing."""
        return 0

    def ending(self, request: int, end: Ending | None) -> Ending | None:
        """How the run ends here, if at all, given all ranks' request and the ending so far."""
        return end

    def at_boundary(self, request: int, end: Ending | None) -> None:
        """Do what the ranks have agreed on. At the last boundary the request may be 0.

        It may emit events, which then fire before the run goes on.
        """

    def recover(self, error: Exception) -> Literal["retry", "boundary"] | None:
        """Fetching a batch has failed. Say how the run goes on, or `None` to let it raise."""
        return None

    def state(self) -> dict[str, object]:
        """Its entries in `Snapshot.services`."""
        return {}

    def finish(self, result: Result) -> None:
        """The run has ended without an error. An error from here still fires `FAILED`."""

    def close(self, error: BaseException | None) -> None:
        """The run is over in any way, and its scopes are about to close."""
