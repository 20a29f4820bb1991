"""Whether this process is part of a rehearsal, and where its files then go."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Final

VARIABLE: Final = "FNLOOP_REHEARSAL"
"""It names the attempt's folder. Being in the environment, it reaches the script's own children."""


class Scratch:
    """One attempt at the script. Its folder is inside the rehearsal's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stores = (folder.parent / "stores").resolve()
        """The attempts that resume one another share this folder."""
        self.resumes = any(each != folder for each in folder.parent.glob("[0-9]*"))
        self.runs = itertools.count()
        self.places: dict[str, Path] = {}

    def stand_in(self, place: object) -> Path:
        """Places are told apart by their order, as a name may have the time of day in it."""
        if isinstance(place, Path) and place.resolve().is_relative_to(self.stores):
            return place
        if isinstance(place, Path) and str(place) not in self.places:
            self._create_until_the_end(place)
        return self.places.setdefault(str(place), self.stores / f"store-{len(self.places)}")

    def _create_until_the_end(self, folder: Path) -> None:
        """The script may write there itself, and count on the run to have created the folder."""
        missing = [each for each in (folder, *folder.parents) if not each.exists()]
        with (self.folder / "created").open("ab") as listing:
            listing.write(b"".join(os.fsencode(each) + b"\0" for each in missing))
        with (self.folder / "places").open("ab") as listing:
            listing.write(os.fsencode(folder) + b"\0")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)


_in_this_process = ContextVar[Scratch | None]("fnloop.scratch", default=None)


def current() -> Scratch | None:
    folder = os.environ.get(VARIABLE)
    return _in_this_process.get() or (_of_the_process(folder) if folder else None)


@functools.cache
def _of_the_process(folder: str) -> Scratch:
    return Scratch(Path(folder))


@contextmanager
def rehearsing(folder: Path) -> Iterator[Scratch]:
    token = _in_this_process.set(attempt := Scratch(folder))
    try:
        yield attempt
    finally:
        _in_this_process.reset(token)


def for_writing(folder: Path) -> Path:
    """The folder in full, or its stand-in during a rehearsal."""
    folder, scratch = folder.expanduser().absolute(), current()
    return scratch.stand_in(folder) if scratch else folder


def written_by_the_script(attempt: Path) -> list[str]:
    """The files that have changed, during this attempt, in the folders that were redirected."""
    with suppress(OSError):
        began = (attempt / "instructions.json").stat().st_mtime_ns
        folders = filter(None, (attempt / "places").read_bytes().split(b"\0"))
        paths = [path for each in folders for path in Path(os.fsdecode(each)).iterdir()]
        return [str(each) for each in paths if each.is_file() and each.stat().st_mtime_ns >= began]
    return []


def remove_created_folders(attempt: Path) -> None:
    """Those in which the script has written something stay."""
    with suppress(FileNotFoundError):
        for folder in sorted((attempt / "created").read_bytes().split(b"\0"), reverse=True):
            with suppress(OSError):
                os.rmdir(folder)
