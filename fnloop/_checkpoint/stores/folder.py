"""The store that is a local folder."""

import errno
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final

import attrs

from fnloop._checkpoint.stores.leases import Lease
from fnloop._checkpoint.stores.protocol import in_use

PARTIAL: Final = ".partial"
SECONDS_FOR_A_READER: Final = 10.0


_locked: dict[Path, int] = {}
"""The descriptor of each lock that this process holds."""
_BEYOND_THE_LEASE: Final = 4096
"""The byte that is locked on Windows, where no other handle may read it."""


def _close_inherited_locks() -> None:
    """A loader's worker would otherwise go on holding the lock of a run that was killed."""
    while _locked:
        os.close(_locked.popitem()[1])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_locks)


@attrs.frozen
class Folder:
    path: Path
    _leases: list[Lease] = attrs.field(factory=list, init=False, eq=False, repr=False)

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def reserve(self, prefix: str, /) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            error.add_note(f"fnloop: {self} cannot hold checkpoints. Name a folder that can.")
            raise
        self._require_renaming()
        lock = self.path.resolve() / f".{prefix}lock"
        if lock in _locked:
            raise in_use(self)
        lease = Lease(lock.read_bytes, lock.write_bytes, lock.unlink)
        with ExitStack() as stack:
            if is_locked := self._lock(lock):
                stack.callback(_unlock, lock)
            elif lock.stat().st_size and lease.is_held():
                raise in_use(self)
            # A lock alone would not do, as it stays with its file when the folder is deleted.
            stack.enter_context(lease.kept(renewed=not is_locked))
            self._leases.append(lease)
            stack.callback(self._leases.remove, lease)
            for leftover in self.path.iterdir():
                if leftover.name.startswith(f".{prefix}") and leftover.suffix == PARTIAL:
                    leftover.unlink()
            yield

    def _require_renaming(self) -> None:
        """A file appears whole only through a rename, which a mounted bucket may lack."""
        # The names are unique, as the folder may belong to a live run.
        first, second = (self.path / f".probe-{uuid.uuid4().hex}" for _ in range(2))
        try:
            for each in (first, second):
                each.write_bytes(b".")
            try:
                first.replace(second)
                second.write_bytes(b"..")
            except OSError as error:
                raise OSError(
                    f"{self} cannot rename or replace a file ({error}), as a mounted bucket may "
                    "not, so a checkpoint there could be left half written. Pass the bucket's URL "
                    'in its place, as in "s3://bucket/runs/a", or a folder on a disk.'
                ) from error
        finally:
            for each in (first, second):
                with suppress(OSError):
                    each.unlink()

    def _lock(self, lock: Path) -> bool:
        """Take the lock. It is false on a file system that has none."""
        while True:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _lock_or_fail(descriptor)
            except OSError as error:
                os.close(descriptor)
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise in_use(self) from None
                return False
            # The last holder may have removed this file just before letting go of it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), lock.stat()):
                    _locked[lock] = descriptor
                    return True
            os.close(descriptor)

    def require_own(self) -> None:
        """Raise unless the folder still belongs to the run that has reserved it."""
        for lease in self._leases:
            lease.require_own(self)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def save(
        self, name: str, write: Callable[[BinaryIO], None], metadata: Mapping[str, object], /
    ) -> None:
        partial = self.path / f".{name}{PARTIAL}"
        self.require_own()
        file = partial.open("wb")
        try:
            with file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            self.remove(partial.name)
            raise
        self.require_own()  # Otherwise even the partial file may be another run's.
        try:
            _replace(partial, self.path / name)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(self.path)

    def fetch(self, name: str, /) -> Path:
        return self.path / name

    def remove(self, name: str, /) -> None:
        self.require_own()
        (self.path / name).unlink(missing_ok=True)


def _unlock(lock: Path) -> None:
    if lock in _locked:  # A forked child has none.
        os.close(_locked.pop(lock))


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

        os.lseek(descriptor, _BEYOND_THE_LEASE, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
