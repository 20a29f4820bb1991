"""What a sink is, for those that ship and for users' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import attrs
from typing_extensions import TypeVar

from fnloop._logging.records import Record

C_co = TypeVar("C_co", covariant=True, default=object)

Outcome: TypeAlias = Literal["finished", "failed", "interrupted"]
"""How a run ended. `"interrupted"` is `Suspend`, Ctrl-C or a signal."""


class Entry(NamedTuple):
    """Records that were logged together."""

    step: int
    time: float
    """In seconds since 1970."""
    records: Sequence[Record]


@attrs.frozen
class Context:
    """What a sink is told as it opens."""

    notes: dict[str, str]
    """The sink's own, saved with each checkpoint and given back. `"run_id"` names its run."""
    resumed: bool
    written: Mapping[str, int]
    """On resumption, each tag's last step when the state was saved. Later ones come again."""
    warn: Callable[[str], None]
    """Gives a warning, once for each message. Any thread may call it."""


class Writer(Protocol[C_co]):
    """An open sink. One background thread makes all calls of `write` and `close`."""

    @property
    def client(self) -> C_co:
        """The tracker's own object, for `connect`."""

    def write(self, entries: Sequence[Entry], /) -> None:
        """Store a batch, all or nothing. After an error it comes again.

        `ValueError` and `TypeError` mean that a record will never be taken. The records then
        come one by one, and those that raise again are dropped.
        """

    def close(self, outcome: Outcome, /) -> None: ...


class Uploading(ABC):
    """A shipped writer that may upload many files in one batch, or as it closes."""

    @abstractmethod
    def files_sent(self) -> int:
        """While this rises, the end of a run goes on waiting."""


class InMemory:
    """A shipped sink that a rehearsal leaves as it is, as the script may read it afterwards."""


class Readable:
    """A shipped sink whose points a replay can compare its own with."""

    def stored(self) -> Iterator[tuple[str, int, float]]:
        """The tag, step and value of each scalar that it has."""
        raise NotImplementedError


class ShowsTheConfig:
    """A shipped sink that is given the `config=` of the run's checkpoints, without a probe."""


class Sink(Hashable, Protocol[C_co]):
    """Where records go: a frozen, hashable value. Equal sinks open once for an outermost run.

    To find its saved state among others of its class, a sink may have a `place`: a tuple of
    strings without secrets, such as a path's parts. The longest common ending wins.
    """

    def open(self, context: Context, /) -> Writer[C_co]:
        """Called on rank 0, before the first step. Raise here if the configuration is wrong."""
