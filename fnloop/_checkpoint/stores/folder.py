"""The store that is a local folder."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint.stores.protocol import in_use

PARTIAL: Final = ".partial"
SECONDS_FOR_A_READER: Final = 10.0


_locked: dict[Path, int] = {}
"""The descriptor of each lock that this process holds."""


def _close_inherited_locks() -> None:
    """A loader's worker would otherwise go on holding the lock of a run that was killed."""
    while _locked:
        os.close(_locked.popitem()[1])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_locks)


@attrs.frozen
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def reserve(self, prefix: str, /) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            error.add_note(f"fnloop: {self} cannot hold checkpoints. Name a folder that can.")
            raise
        lock = self.path.resolve() / f".{prefix}lock"
        if lock in _locked:
            raise in_use(self)
        _locked[lock] = self._lock(lock)
        try:
            for leftover in self.path.iterdir():
                if leftover.name.startswith(f".{prefix}") and leftover.suffix == PARTIAL:
                    leftover.unlink()
            yield
        finally:
            if lock in _locked:  # A forked child has none.
                with suppress(OSError):
                    lock.unlink()
                os.close(_locked.pop(lock))

    def _lock(self, lock: Path) -> int:
        while True:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _lock_or_fail(descriptor)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(descriptor)
                    raise in_use(self) from None
                arguments.warn(
                    f"{self} cannot be locked ({error}), so a second run in it would go "
                    "unnoticed. Take care to start only one."
                )
            # The last holder may have removed this file just before letting go of it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), lock.stat()):
                    return descriptor
            os.close(descriptor)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def save(
        self, name: str, write: Callable[[BinaryIO], None], metadata: Mapping[str, object], /
    ) -> None:
        partial = self.path / f".{name}{PARTIAL}"
        try:
            with partial.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, self.path / name)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(self.path)

    def fetch(self, name: str, /) -> Path:
        return self.path / name

    def remove(self, name: str, /) -> None:
        (self.path / name).unlink(missing_ok=True)


def _replace(new: Path, target: Path) -> None:
    """Windows refuses this while either file is open, as in a virus scanner. So wait a little."""
    limit = time.monotonic() + SECONDS_FOR_A_READER
    while True:
        try:
            new.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() > limit:
                error.add_note(f"fnloop: close any program that has {target} open.")
                raise
        time.sleep(0.1)


def sync_folder(path: Path) -> None:
    """Make its entries last, before anything older is deleted."""
    with suppress(OSError):  # Not every system can open or sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _lock_or_fail(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Earlier releases hold a lock of lockf, which ends when the process copies the folder.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.lockf(descriptor, fcntl.LOCK_UN)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
