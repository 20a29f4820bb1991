"""Everything that a run knows at a boundary: enough for another to carry on from there."""

import enum
import os
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from fnloop._data.cursor import Position
from fnloop._interpreter.channel import Tally
from fnloop._interpreter.state import Entry
from fnloop._language.clock import Clock
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.state_view import Folded
from fnloop._torch.randomness import RandomState


class Status(enum.Enum):
    """How a run ended."""

    FINISHED = "finished"
    """It reached a limit. A higher one carries it on."""
    EXHAUSTED = "exhausted"
    """The data ran out before any limit was reached."""
    STOPPED = "stopped"
    """A handler returned `Stop`. It is over for good."""
    SUSPENDED = "suspended"
    """A handler returned `Suspend`, or a signal came. It can be carried on."""


class Ending(NamedTuple):
    status: Status
    reason: str


class Phase(enum.Enum):
    """What comes next."""

    UNSTARTED = "unstarted"
    BETWEEN_EPOCHS = "between epochs"
    IN_EPOCH = "in an epoch"
    EPOCH_OVER = "at an epoch's end"


@attrs.frozen(eq=False)
class Snapshot:
    """The defaults are those of a fresh run."""

    identity: str = attrs.Factory(lambda: os.urandom(8).hex())
    """Shared by a run and all that carry it on."""
    clock: Clock = Clock()
    phase: Phase = Phase.UNSTARTED
    stopping: str | None = None
    """The reason of a `Stop` that is taking effect."""
    position: Position = attrs.Factory(Position)
    random: RandomState | None = None
    tallies: Mapping[Trigger[Moment], Tally] = attrs.Factory(dict)
    folds: Mapping[str, Folded] = attrs.Factory(dict)
    scopes: Mapping[str, object] = attrs.Factory(dict)
    detached: frozenset[tuple[str, int]] = frozenset()
    finals: Mapping[str, object] = attrs.Factory(dict)
    history: Mapping[str, tuple[Entry, ...]] = attrs.Factory(dict)
