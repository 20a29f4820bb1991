"""The store at an fsspec URL, and choosing a store for what a user passed."""

from __future__ import annotations

import functools
import json
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Final, TypeAlias

from fnloop import _arguments as arguments
from fnloop._storage.stores import PARTIAL, Folder, Store, in_use

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Place: TypeAlias = str | os.PathLike[str] | Store
"""A folder, an fsspec URL or a `Store`."""

HEARTBEAT_SECONDS = 5.0
_ATOMIC_UPLOADS: Final = {"s3", "s3a", "gs", "gcs", "az", "abfs"}


def store_at(to: Place) -> Store:
    if isinstance(to, Store) and not isinstance(to, type):
        return to
    path = os.fspath(to) if isinstance(to, os.PathLike) else to
    arguments.text(path, "The place for checkpoints", '"runs/a", "s3://bucket/a" or a Store')
    if "://" in str(path) and not str(path).startswith("file://"):
        return Remote(str(path))
    return Folder(Path(str(path).removeprefix("file://")).expanduser().absolute())


def local_file(path: str | os.PathLike[str]) -> Path:
    """The checkpoint file at a path or URL."""
    if isinstance(path, str) and "://" in path:
        folder, _, name = path.rpartition("/")
        return store_at(folder).fetch(name)
    local = Path(path).expanduser()
    if not local.is_file():
        raise (IsADirectoryError if local.is_dir() else FileNotFoundError)(
            f"{path} is not a file. Choose one with fl.latest_checkpoint(folder) or "
            "fl.best_checkpoint(folder)."
        )
    return local


@functools.cache
def downloads() -> tempfile.TemporaryDirectory[str]:
    """Holds fetched copies until the process ends."""
    return tempfile.TemporaryDirectory(prefix="fnloop-")


class Remote:
    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self._files: AbstractFileSystem
        self._files, root = url_to_fs(url)
        self._root = root.rstrip("/")
        self._scheme = url.partition("://")[0]
        self._copies = uuid.uuid4().hex

    def __str__(self) -> str:
        return f"{self._scheme}://{self._root}"  # Without any password in the URL.

    @contextmanager
    def reserve(self, prefix: str, /) -> Iterator[None]:
        """There are no locks here, so a live run keeps changing a lease."""
        lease = f"{self._root}/.{prefix}lock"
        if self._scheme not in _ATOMIC_UPLOADS:
            self._files.makedirs(self._root, exist_ok=True)
        if self._is_held(lease):
            raise in_use(self)
        done = threading.Event()

        def renew() -> None:
            holder = {"host": socket.gethostname(), "pid": os.getpid(), "beat": uuid.uuid4().hex}
            self._files.pipe_file(lease, json.dumps(holder).encode())

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                with suppress(Exception):  # An outage shows in the next write.
                    renew()

        renew()
        heart = threading.Thread(target=beat, name="fnloop-lease", daemon=True)
        heart.start()
        try:
            for name in self.names():
                if name.startswith(f".{prefix}") and name.endswith(PARTIAL):
                    self.remove(name)
            yield
        finally:
            done.set()
            heart.join()
            with suppress(Exception):  # A lease that stays behind only costs the next run a wait.
                self._files.rm_file(lease)

    def _is_held(self, lease: str) -> bool:
        first = self._read(lease)
        if first is None:
            return False
        with suppress(ValueError):
            holder = json.loads(first)
            if holder["host"] == socket.gethostname() and _is_gone(holder["pid"]):
                return False
        for _ in range(12):
            time.sleep(HEARTBEAT_SECONDS / 4)
            if (latest := self._read(lease)) != first:
                return latest is not None
        return False

    def _read(self, path: str) -> bytes | None:
        self._files.invalidate_cache(self._root)
        try:
            return self._files.cat_file(path)
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        self._files.invalidate_cache(self._root)
        try:
            return [path.rpartition("/")[2] for path in self._files.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []

    def save(
        self, name: str, write: Callable[[BinaryIO], None], metadata: Mapping[str, object], /
    ) -> None:
        target = f"{self._root}/{name}"
        # Through a local file, so that a failure cannot end an upload as if it were whole.
        with tempfile.TemporaryDirectory(prefix="fnloop-") as folder:
            local = Path(folder, "checkpoint.pt")
            with local.open("wb") as file:
                write(file)
            if self._scheme in _ATOMIC_UPLOADS:
                self._files.put_file(str(local), target)
            else:
                partial = f"{self._root}/.{name}{PARTIAL}"
                self._files.put_file(str(local), partial)
                self._files.mv(partial, target)

    def fetch(self, name: str, /) -> Path:
        local = Path(downloads().name, self._copies, name)
        local.parent.mkdir(exist_ok=True)
        self._files.get_file(f"{self._root}/{name}", str(local))
        return local

    def remove(self, name: str, /) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")


def _is_gone(pid: int) -> bool:
    if os.name != "posix":  # Elsewhere signal 0 is not harmless.
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
