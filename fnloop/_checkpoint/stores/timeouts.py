"""The wrapper that puts a deadline on each call to a store."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Final, TypeVar, cast

from fnloop import _arguments as arguments
from fnloop._checkpoint.stores.protocol import OnAServer, Store
from fnloop._process import deadlines
from fnloop._process.deadlines import Deadline

T = TypeVar("T")

SLOWEST_UPLOAD: Final = 100_000
"""In bytes a second. It sets the time for a save to a store that has no probe."""
TIMEOUTS_TO_FETCH: Final = 12
"""For a store that has no probe, as the file's size is unknown."""


class TimedStore:
    """A store whose calls raise `TimeoutError` when its service has stopped answering.

    A user's store may not be safe to probe from a second thread, so it gets a generous time.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._probe = store._probe if isinstance(store, OnAServer) else None

    def __str__(self) -> str:
        return str(self.store)

    @contextmanager
    def reserve(self, prefix: str, /) -> Iterator[None]:
        held = ExitStack()
        self._call("being reserved", lambda: held.enter_context(self.store.reserve(prefix)))
        try:
            yield
        finally:
            dead = str(self) in deadlines.given_up
            seconds = deadlines.SECONDS_TO_CLEAN_UP if dead else math.inf
            try:
                Deadline(str(self), "being released", seconds=seconds).call(held.close)
            except TimeoutError as error:
                if not dead:  # Otherwise the run is ending with that error already.
                    arguments.warn(str(error))

    def names(self) -> list[str]:
        return self._call("listing its files", lambda: list(self.store.names()))

    def save(
        self, name: str, write: Callable[[BinaryIO], None], metadata: Mapping[str, object], /
    ) -> None:
        deadline = Deadline(str(self), f"saving {name}", self._probe)

        def count(size: int) -> None:
            deadline.extend(0 if self._probe else size / SLOWEST_UPLOAD)

        def write_counted(file: BinaryIO) -> None:
            write(cast("BinaryIO", _CountedFile(file, count)))

        self._answer(deadline, lambda: self.store.save(name, write_counted, metadata))

    def fetch(self, name: str, /) -> Path:
        deadline = Deadline(str(self), f"fetching {name}", self._probe)
        deadline.extend(0 if self._probe else (TIMEOUTS_TO_FETCH - 1) * deadlines.timeout())
        return self._answer(deadline, lambda: self.store.fetch(name))

    def remove(self, name: str, /) -> None:
        self._call(f"removing {name}", lambda: self.store.remove(name))

    def require_ready(self) -> None:
        if isinstance(self.store, OnAServer):
            self._call("being checked", self.store._require_ready)

    def _call(self, task: str, fn: Callable[[], T]) -> T:
        return self._answer(Deadline(str(self), task), fn)

    def _answer(self, deadline: Deadline, fn: Callable[[], T]) -> T:
        result = deadline.call(fn)
        deadlines.given_up.pop(str(self), None)
        return result


class _CountedFile:
    def __init__(self, file: BinaryIO, count: Callable[[int], None]) -> None:
        self._file, self._count = file, count

    def write(self, data: bytes) -> int:
        self._count(memoryview(data).nbytes)  # First, as a store may upload within the write.
        return self._file.write(data)

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)
