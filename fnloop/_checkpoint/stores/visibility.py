"""Folders that only rank 0 can see, as on machines without a shared disk."""

import os
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from fnloop._checkpoint.stores.folder import PARTIAL, Folder
from fnloop._checkpoint.stores.remote import downloads, local_file
from fnloop._distributed import collectives
from fnloop._torch import ranks

_SECONDS_TO_APPEAR: Final = 5
_BLOCK: Final = 2**26


def blind_ranks(folder: Folder, prefix: str, *, patient: bool = False) -> list[int]:
    """The ranks that do not see what rank 0 writes there. All ranks call this together."""
    is_main, name = ranks.world()[0] == 0, f".{prefix}{secrets.token_hex(8)}{PARTIAL}"
    if is_main:
        (folder.path / name).touch()
    try:
        name = collectives.gather(name)[0]
        deadline = time.monotonic() + _SECONDS_TO_APPEAR * patient
        while not (seen := (folder.path / name).exists()) and time.monotonic() < deadline:
            time.sleep(0.1)  # A network file system may lag.
            with suppress(OSError):
                folder.names()  # Listing it refreshes that system's cache.
        return [rank for rank, sees in enumerate(collectives.gather(seen)) if not sees]
    finally:
        if is_main:
            folder.remove(name)


def start_file(path: str | os.PathLike[str]) -> Path:
    """The file of `start=` on every rank, even if only rank 0 has it."""
    there = collectives.gather("://" in str(path) or Path(path).expanduser().is_file())
    return sent(Path(path).expanduser()) if there[0] and not all(there) else local_file(path)


def sent(path: Path) -> Path:
    """Rank 0's file, or on the other ranks a copy of it. All ranks call this together."""
    if ranks.world()[0] == 0:
        with path.open("rb") as file:
            while collectives.broadcast(file.read(_BLOCK)):
                pass
        return path
    copy = Path(tempfile.mkdtemp(dir=downloads().name), path.name)
    with copy.open("wb") as file:
        while block := collectives.broadcast(b""):
            file.write(block)
    return copy
