"""The store at an fsspec URL, and choosing a store for what a user passed."""

from __future__ import annotations

import functools
import os
import random
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Final, TypeAlias

from fnloop import _arguments as arguments
from fnloop._checkpoint.stores.folder import PARTIAL, Folder
from fnloop._checkpoint.stores.leases import Lease
from fnloop._checkpoint.stores.protocol import OnAServer, Store, VanishedError, in_use
from fnloop._checkpoint.stores.timeouts import TimedStore
from fnloop._process import retries_compat, scratch

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Place: TypeAlias = str | os.PathLike[str] | Store
"""A folder, an fsspec URL or a `Store`."""

_ATOMIC_UPLOADS: Final = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"}


def store_at(to: Place) -> Store:
    if isinstance(to, Store) and not isinstance(to, type):
        return to if isinstance(to, Folder) else TimedStore(to)
    path = os.fspath(to) if isinstance(to, os.PathLike) else to
    arguments.text(path, "The place for checkpoints", '"runs/a", "s3://bucket/a" or a Store')
    if "://" in str(path) and not str(path).startswith("file://"):
        return TimedStore(Remote(str(path)))
    return Folder(Path(str(path).removeprefix("file://")).expanduser().absolute())


def store_to_write(to: Place) -> Store:
    """The store; or, during a rehearsal, the folder that stands in for it."""
    store, attempt = store_at(to), scratch.current()
    if attempt is None:
        return store
    return Folder(attempt.stand_in(store.path if isinstance(store, Folder) else store))


def store_to_read(to: Place) -> Store:
    """A rehearsal reads the real store, unless the script also has a plan that writes there."""
    store, attempt = store_at(to), scratch.current()
    return Folder(attempt.places[str(store)]) if attempt and str(store) in attempt.places else store


def store_for_any_file(store: Store) -> Store | None:
    """A folder or a bucket, without deadlines. Other stores expect nothing but checkpoints."""
    inner = store.store if isinstance(store, TimedStore) else store
    return inner if isinstance(inner, Folder | Remote) else None


def local_file(path: str | os.PathLike[str]) -> Path:
    """The checkpoint file at a path or URL."""
    if isinstance(path, str) and "://" in path:
        folder, _, name = path.rpartition("/")
        try:
            return store_at(folder).fetch(name)
        except VanishedError as error:  # No listing gave its name, so a new one would not help.
            raise FileNotFoundError(*error.args) from None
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


class Remote(OnAServer):
    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self._files: AbstractFileSystem
        seeded = random.getstate()
        self._files, root = url_to_fs(url)
        random.setstate(seeded)  # Importing a driver may draw from it, as s3fs does through rich.
        retries_compat.separate_their_draws()
        self._url, self._root = url, root.rstrip("/")
        self._atomic = url.partition("://")[0] in _ATOMIC_UPLOADS
        self._shown = re.sub(r"(?<=://)[^/@:]*:[^/]*@", "", url).partition("?")[0].rstrip("/")
        self._leases: list[Lease] = []

    def __str__(self) -> str:
        return self._shown  # Without any password or token in the URL.

    @contextmanager
    def reserve(self, prefix: str, /) -> Iterator[None]:
        path, files = f"{self._root}/.{prefix}lock", self._files

        def read() -> bytes:
            files.invalidate_cache(self._root)
            return files.cat_file(path)

        lease = Lease(read, lambda text: files.pipe_file(path, text), lambda: files.rm_file(path))
        with ExitStack() as stack:
            try:
                if not self._atomic:
                    self._files.makedirs(self._root, exist_ok=True)
                if lease.is_held():
                    raise in_use(self)
                stack.enter_context(lease.kept(renewed=True))
            except Exception as error:
                if not isinstance(error, RuntimeError):
                    error.add_note(
                        f"fnloop: {self} cannot hold checkpoints. Check the address and the "
                        "credentials, and that the bucket exists."
                    )
                raise
            self._leases.append(lease)
            stack.callback(self._leases.remove, lease)
            for name in self.names():
                if name.startswith(f".{prefix}") and name.endswith(PARTIAL):
                    self.remove(name)
            yield

    def _require_leases(self) -> None:
        for lease in self._leases:
            lease.require_own(self)

    def _probe(self) -> None:
        """Return if the service answers."""
        self._spare_files.invalidate_cache(self._root)
        with suppress(FileNotFoundError):
            self._spare_files.ls(self._root, detail=False)

    @functools.cached_property
    def _spare_files(self) -> AbstractFileSystem:
        """A client of its own for probes, as an upload can occupy all connections of the other."""
        from fsspec.core import url_to_fs

        return url_to_fs(self._url, skip_instance_cache=True)[0]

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
            self._require_leases()
            if self._atomic:
                self._files.put_file(str(local), target)
            else:
                partial = f"{self._root}/.{name}{PARTIAL}"
                self._files.put_file(str(local), partial)
                self._rename(partial, target)

    def _rename(self, old: str, new: str) -> None:
        from fsspec import AbstractFileSystem

        if type(self._files).mv is AbstractFileSystem.mv:
            # That one does the same, but would take a folder such as "lr[0.1]" for a pattern.
            self._files.cp_file(old, new)
            self._files.rm_file(old)
        else:
            self._files.mv(old, new)

    def fetch(self, name: str, /) -> Path:
        # A folder for each copy, so that a later download cannot change one that is in use.
        local = Path(tempfile.mkdtemp(dir=downloads().name), name)
        self._files.invalidate_cache(self._root)
        with suppress(FileNotFoundError):
            self._files.get_file(f"{self._root}/{name}", str(local))
            if local.is_file():  # For a folder, fsspec makes one.
                return local
        raise VanishedError(
            f"{self}/{name} is not a file. Choose one with fl.latest_checkpoint(folder) or "
            "fl.best_checkpoint(folder)."
        )

    def remove(self, name: str, /) -> None:
        self._require_leases()
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")
