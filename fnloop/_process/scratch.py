"""Whether this process is part of a rehearsal or a replay, and where its files then go."""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Final

VARIABLE: Final = "FNLOOP_REHEARSAL"
"""It names the attempt's folder. Being in the environment, it reaches the script's own children."""
TRAINING_BEGAN: Final = "began"
"""A file in the folder above, which the first run creates."""


class Scratch:
    """One attempt at the script. Its folder is inside the rehearsal's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stores = (folder.parent / "stores").resolve()
        """The attempts that resume one another share this folder."""
        self.is_a_replay = bool(json.loads((folder / "instructions.json").read_text())["replay"])
        self.resumes = self.is_a_replay or any(
            each != folder for each in folder.parent.glob("[0-9]*")
        )
        self.runs = itertools.count()
        self.places: dict[str, Path] = {}
        self.originals: list[object] = []
        """The folders and stores that have a stand-in."""
        self.logged: list[tuple[int, str, float, list[float]]] = []
        """In a replay: each point's step, tag and value, and the values that the real sink has."""

    def note_that_training_began(self) -> None:
        with suppress(FileExistsError):
            (self.folder.parent / TRAINING_BEGAN).touch(exist_ok=False)

    def stand_in(self, place: object) -> Path:
        """Places are told apart by their order, as a name may have the time of day in it."""
        if isinstance(place, Path) and place.resolve().is_relative_to(self.stores):
            return place
        if isinstance(place, Path) and str(place) not in self.places:
            with suppress(OSError):  # The script may count on the run to create the folder.
                place.mkdir(parents=True, exist_ok=True)
        self.originals.append(place)
        return self.places.setdefault(str(place), self.stores / f"store-{len(self.places)}")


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
