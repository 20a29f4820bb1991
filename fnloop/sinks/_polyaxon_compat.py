"""All that fnloop uses of Polyaxon's client beyond its documented interface.

A run in the client's no-op mode lacks these attributes, so each has a default.
"""

from collections.abc import Callable
from typing import Protocol


class Sidecar(Protocol):
    """The thread that uploads a run's folder. The run closes it as it ends."""

    def is_alive(self) -> bool: ...
    def close(self) -> None: ...


def is_offline(run: object) -> bool:
    return bool(getattr(run, "_is_offline", False))


def event_flusher(run: object) -> Callable[[], None] | None:
    """The client has no public flush, and would keep the records for ten seconds."""
    logger = getattr(run, "_event_logger", None)
    return logger.flush if logger else None


def sidecar(run: object) -> Sidecar | None:
    return getattr(run, "_sidecar", None)


def replace_sidecar(run: object, new: Sidecar) -> None:
    vars(run)["_sidecar"] = new
