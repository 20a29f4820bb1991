"""The checkpoint file: the user's objects under their own keys, and ours under one."""

import errno
import pickle
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Final

import attrs
import torch

from fnloop._checkpoint.format import shards
from fnloop._checkpoint.format.codec import Note

RESERVED: Final = "__fnloop__"
FORMAT: Final = 2
_FOLDER_BIT: Final = 0x10


class DamagedError(ValueError):
    """A file that is cut short or altered."""


@attrs.frozen
class File:
    path: Path
    contents: Mapping[str, Any]
    """The user's objects by key. For another library's file, this is the whole of it."""
    ours: Mapping[str, Any]
    """What is under the reserved key, if anything."""

    def note(self, key: str) -> Note:
        note: Note = self.ours.get("notes", {}).get(key)
        return note


def identity_in(ours: Mapping[str, Any]) -> str | None:
    """The identity of the run that wrote the file."""
    return str(ours["ranks"][0]["run"]["identity"]) if ours else None


def write(file: BinaryIO, objects: Mapping[str, object], ours: Mapping[str, object]) -> None:
    try:
        torch.save({**objects, RESERVED: {"format": FORMAT, **ours}}, file)
    except RuntimeError as error:
        # torch answers a full disk with an error of its own, which hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read(path: Path, *, verify_shards: bool = True, mapped: bool = False) -> File:
    """Verify a file and load it onto the CPU, without running any code that it names.

    With `mapped`, a tensor's values are read from the disk only when they are used.
    """
    _verify(path)
    try:
        mapped = mapped and zipfile.is_zipfile(path)
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path) and "Unsupported global" not in str(error):
            raise DamagedError(
                f"{path} is damaged, or is not a file of torch.save. Replace it with a sound copy."
            ) from error
        raise ValueError(
            f"{path} holds Python objects that are not safe to load. If you trust it, load it with "
            "torch.load(weights_only=False) and save just the state dicts."
        ) from error
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError, struct.error) as error:
        raise DamagedError(
            f"{path} is damaged, or is not a file of torch.save. Replace it with a sound copy."
        ) from error
    if not isinstance(loaded, dict):
        raise ValueError(f"{path} holds a {type(loaded).__name__}. Pass a file of state dicts.")
    ours = loaded.pop(RESERVED, {})
    if ours and ours["format"] > FORMAT:
        raise RuntimeError(
            f"{path} is of format {ours['format']}, and this fnloop reads up to {FORMAT}. "
            "Upgrade fnloop to go on from it."
        )
    manifest = ours.get("shards") if verify_shards else None
    if manifest and (damaged := shards.first_damaged(path, manifest)):
        raise DamagedError(
            f"{path} is incomplete: its shard {damaged} is missing or altered. "
            "Replace it with a sound copy."
        )
    return File(path, loaded, ours)


def _verify(path: Path) -> None:
    """Check the archive's checksums, which `torch.load` ignores."""
    with path.open("rb") as file:
        # torch's format before 1.6 has none. It is a pickle, and begins with its protocol.
        if b"\x80\x02" <= file.read(2) <= b"\x80\x05":
            return
        try:
            with zipfile.ZipFile(file) as archive:
                damaged = _first_damaged(archive)
        except Exception as error:  # Damage to the archive's index shows in many ways.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise DamagedError(
                f"{path} is damaged or cut short ({error}). Replace it with a sound copy."
            ) from error
    if damaged:
        raise DamagedError(
            f"{path} is damaged: its part {damaged} is altered. Replace it with a sound copy."
        )


def _first_damaged(archive: zipfile.ZipFile) -> str | None:
    parts = archive.infolist()
    for part in parts:
        # No checksum covers this bit. With it set, torch gives uninitialised memory for the part.
        if part.file_size and part.external_attr & _FOLDER_BIT:
            return part.filename
    # torch can be told to leave the checksums out.
    return archive.testzip() if any(part.CRC for part in parts) else None
