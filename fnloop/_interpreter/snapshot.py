"""Everything that a run knows at a boundary: enough for another to resume from there."""

import enum
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from fnloop._interpreter.channel import EventCount
from fnloop._interpreter.state import HistoryEntry
from fnloop._language.clock import Clock, RolledBack, Status
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.state_view import Folded


class Ending(NamedTuple):
    status: Status
    reason: str


class Phase(enum.Enum):
    """Where in its life a run is, which decides what comes next."""

    UNSTARTED = "unstarted"
    BETWEEN_EPOCHS = "between epochs"
    IN_EPOCH = "in an epoch"
    EPOCH_OVER = "at an epoch's end"


@attrs.frozen(eq=False)
class Snapshot:
    """The state of a run at a boundary. The defaults are those of a fresh run."""

    identity: str = attrs.Factory(lambda: os.urandom(8).hex())
    """A run and all its resumptions share this."""
    clock: Clock = Clock()
    phase: Phase = Phase.UNSTARTED
    stopping: str | None = None
    """The reason of a `Stop` that is taking effect."""
    position: object = None
    """The cursor's state."""
    services: Mapping[str, object] = attrs.Factory(dict)
    event_counts: Mapping[Trigger[Moment], EventCount] = attrs.Factory(dict)
    folds: Mapping[str, Folded] = attrs.Factory(dict)
    scopes: Mapping[str, object] = attrs.Factory(dict)
    detached: frozenset[tuple[str, int]] = frozenset()
    finals: Mapping[str, object] = attrs.Factory(dict)
    history: Mapping[str, Sequence[HistoryEntry]] = attrs.Factory(dict)
    skipped: tuple[int, ...] = ()
    """The numbers of the batches that were left out so far."""
    rollbacks: tuple[RolledBack, ...] = ()
    best_after: Mapping[str, int] = attrs.Factory(dict)
    """For a metric, the iteration up to which no value can be the best, as no file has it."""
