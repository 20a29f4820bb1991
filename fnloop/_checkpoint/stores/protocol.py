"""What a store must offer, whether it ships with fnloop or is a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable


@runtime_checkable
class Store(Protocol):
    """Where checkpoints go. `save` and `remove` are called from a background thread."""

    def reserve(self, prefix: str, /) -> AbstractContextManager[object]:
        """Hold the names that begin so for one run. Raise if another live run holds them."""

    def names(self) -> Iterable[str]:
        """The names of the complete files."""

    def save(
        self, name: str, write: Callable[[BinaryIO], None], metadata: Mapping[str, object], /
    ) -> None:
        """Store what `write` writes: all of it, or nothing, leaving any earlier file as it was."""

    def fetch(self, name: str, /) -> Path:
        """A local file with that content."""

    def remove(self, name: str, /) -> None: ...


class OnAServer(ABC):
    """A shipped store whose transfers may take any time while its server answers."""

    @abstractmethod
    def _probe(self) -> None:
        """Return if the server answers. Another thread calls this during a transfer."""

    def _require_ready(self) -> None:  # noqa: B027 - Most stores are always ready.
        """Raise if it cannot take files, now that the run's scopes are open."""


class VanishedError(FileNotFoundError):
    """A file is gone that a listing has shown, as a live run deletes its older ones."""


def in_use(store: object) -> RuntimeError:
    return RuntimeError(
        f"Another live run, or another plan of this one, keeps its checkpoints in {store}. "
        "Wait for it to end, or give this one a folder of its own."
    )
