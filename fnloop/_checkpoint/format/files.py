"""The checkpoint file: the user's objects under their own keys, and ours under one."""

import copy
import errno
import math
import os
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Final, TypeVar

import attrs
import torch

from fnloop._checkpoint.format import migrations, packing, shards
from fnloop._checkpoint.format.codec import Note
from fnloop._checkpoint.stores.protocol import VanishedError

T = TypeVar("T")

RESERVED: Final = "__fnloop__"
FORMAT: Final = 3
_LARGEST_SMALL_PART: Final = 2**20
_FOLDER_BIT: Final = 0x10
_BEFORE_ARCHIVES: Final = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_OF_BAD_BYTES: Final = (RuntimeError, EOFError, KeyError, IndexError, ValueError, struct.error)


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


def read(path: Path, *, verify_shards: bool = True, weights: bool = True) -> File:
    """Verify a file and load it onto the CPU, without running any code that it names.

    The objects' tensors are mapped, and so read from the disk only when they are used.
    Without `weights`, large tensors are not verified, and so are not read at all.
    """
    try:
        return _read(path, verify_shards=verify_shards and weights, weights=weights)
    except (OSError, ValueError) as error:
        if path.exists():
            raise
        raise VanishedError(f"{path} was deleted while it was being read. Try again.") from error


def _read(path: Path, *, verify_shards: bool, weights: bool) -> File:
    _verify(path, math.inf if weights else _LARGEST_SMALL_PART)
    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=can_be_mapped(path))
    except (pickle.UnpicklingError, *_OF_BAD_BYTES) as error:
        raise _unloadable(path, error) from error
    loaded = as_a_dict(found, path)
    ours = loaded.pop(RESERVED, {})
    ours = unmapped(ours) if weights else ours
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
    return File(path, loaded, ours and migrations.upgraded(loaded, ours))


def can_be_mapped(path: Path) -> bool:
    """Windows could not delete a mapped file."""
    return sys.platform != "win32" and zipfile.is_zipfile(path)


def as_a_dict(loaded: object, path: Path) -> dict[str, Any]:
    if isinstance(loaded, list | tuple):
        return {str(index): each for index, each in enumerate(loaded)}
    if not isinstance(loaded, dict):
        raise ValueError(f"{path} holds a {type(loaded).__name__}. Pass a file of state dicts.")
    return loaded


def unmapped(value: T) -> T:
    """A copy whose tensors no longer depend on the file, nor share its blocks of small ones."""
    return copy.deepcopy(value, {id(each): each.clone() for each in packing.packed_in(value)})


def _unloadable(path: Path, error: Exception) -> ValueError:
    if refused := re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error)):
        return ValueError(
            f"{path} holds Python objects that are not safe to load, such as {refused[1]}. If you "
            "trust it, allow those with torch.serialization.safe_globals([...]); or load it with "
            "torch.load(weights_only=False) and save just the state dicts."
        )
    if "TorchScript" in str(error):
        return ValueError(f"{path} is a TorchScript program. Load it with torch.jit.load.")
    if zipfile.is_zipfile(path) and isinstance(error, pickle.UnpicklingError):
        return ValueError(
            f"{path} holds Python objects that are not safe to load, or was saved with another "
            "pickle_protocol. If you trust it, load it with torch.load(weights_only=False) and "
            "save just the state dicts."
        )
    return DamagedError(
        f"{path} is damaged, or is not a file of torch.save. Replace it with a sound copy."
    )


def _of_another_kind(path: Path, what: str) -> DamagedError:
    """Under a name of ours, it must have been a checkpoint once."""
    if re.search(r"iteration-\d+\.pt$", path.name):
        return DamagedError(f"{path} is damaged: it {what}. Replace it with a sound copy.")
    return DamagedError(
        f"{path} is not a file of torch.save: it {what}. Name the file that has the weights."
    )


def _verify(path: Path, most_bytes: float) -> None:
    """Check the archive's checksums, which `torch.load` ignores."""
    with path.open("rb") as file:
        head = file.read(40)
        if _BEFORE_ARCHIVES in head:  # torch's format before 1.6 has no checksums.
            return
        if not (b"PK".startswith(head[:2]) or zipfile.is_zipfile(file)):
            is_a_pickle = b"\x80\x02" <= head[:2] <= b"\x80\x05"
            file.seek(-1, os.SEEK_END)
            if is_a_pickle and file.read() != b".":  # It is cut short, which loading will report.
                return
            what = "is a plain pickle, which is unsafe" if is_a_pickle else f"begins with {head!r}"
            raise _of_another_kind(path, what)
        try:
            with zipfile.ZipFile(file) as archive:
                damaged, names = _first_damaged(archive, most_bytes), archive.namelist()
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
    if not any(name.endswith("data.pkl") for name in names):
        raise _of_another_kind(path, f"is a zip archive of {names[:3]}")


def _first_damaged(archive: zipfile.ZipFile, most_bytes: float) -> str | None:
    parts = archive.infolist()
    for part in parts:
        # No checksum covers this bit. With it set, torch gives uninitialised memory for the part.
        if part.file_size and part.external_attr & _FOLDER_BIT:
            return part.filename
    # torch can be told to leave the checksums out.
    for part in parts if any(part.CRC for part in parts) else ():
        if part.file_size <= most_bytes or part.filename.endswith("data.pkl"):
            try:
                with archive.open(part) as file:
                    while file.read(2**20):
                        pass
            except zipfile.BadZipFile:
                return part.filename
    return None
