"""The names of checkpoint files, and which of them to keep."""

import math
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple
from urllib.parse import quote

from fnloop import _arguments as arguments
from fnloop._arguments import Mode
from fnloop._checkpoint.format import files, shards
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.protocol import Store
from fnloop._language.clock import Tick
from fnloop._language.filters import Filter

LATEST: Final = "iteration-"
_NAME: Final = re.compile(
    r"(?P<prefix>best-(?P<mode>min|max)-[\w%.~-]+=)?"
    r"(?(prefix)(?P<score>-?inf|-?\d+(?:\.\d+)?(?:e[+-]\d+)?)-)iteration-(?P<iteration>\d{8,})\.pt"
)


class Entry(NamedTuple):
    """Entries sort from the one that is wanted most."""

    badness: float
    iteration: int
    name: str
    prefix: str


def prefix_for(metric: str, mode: Mode) -> str:
    return f"best-{mode}-{quote(metric.replace('/', '_'), safe='')[:150]}="


def name_for(prefix: str, iteration: int, score: float) -> str:
    # Nine digits tell any two float32 values apart.
    start = "" if prefix == LATEST else f"{prefix}{score:.9g}-"
    return f"{start}iteration-{iteration:08}.pt"


def entry_of(name: str) -> Entry | None:
    """Parse a file's name. It gives `None` for a file that is not one of fnloop's."""
    found = _NAME.fullmatch(name)
    if found is None:
        return None
    iteration = int(found["iteration"])
    if found["prefix"] is None:
        return Entry(-iteration, iteration, name, LATEST)
    score = float(found["score"])
    return Entry(score if found["mode"] == "min" else -score, iteration, name, found["prefix"])


def entries(store: Store) -> list[Entry]:
    return sorted(filter(None, map(entry_of, store.names())))


def first_intact(
    store: Store,
    candidates: list[Entry],
    unusable: list[Entry] | None = None,
    *,
    weights: bool = True,
) -> tuple[Entry, files.File]:
    """The first candidate that loads and has finite weights, or else the first that loads.

    Those before it that are damaged or not finite are added to `unusable`.
    """
    problems: dict[Entry, tuple[str, bool]] = {}
    chosen: tuple[Entry, files.File] | None = None
    for entry in candidates:
        try:
            file = files.read(store.fetch(entry.name), weights=weights)
            if not file.ours:
                raise ValueError(
                    f"{file.path} was not written by fnloop. Move it out of the folder."
                )
        except ValueError as error:
            problems[entry] = (str(error), isinstance(error, files.DamagedError))
            continue
        if not (weight := file.ours["not_finite"]):
            chosen = entry, file
            break
        problems[entry] = (f"In {entry.name}, {weight} is not finite.", True)
        chosen = chosen or (entry, file)
    if chosen is None:
        raise ValueError(
            f"None of the checkpoints in {store} can be loaded. "
            f"{' '.join(text for text, _ in problems.values())} Restore one from a backup, or "
            "move them away to begin anew."
        )
    if passed := {entry: each for entry, each in problems.items() if entry < chosen[0]}:
        texts = " ".join(text for text, _ in passed.values())
        arguments.warn(f"{texts} Going on from {chosen[0].name} instead.")
    if unusable is not None:
        unusable += [entry for entry, (_, is_ours) in passed.items() if is_ours]
    return chosen


class Retention:
    """One plan's files in a store that it has reserved."""

    def __init__(self, store: Store, prefix: str, keep: int | None, also_keep: Filter) -> None:
        self.store = store
        self.prefix = prefix
        self._keep, self._also_keep = keep, also_keep
        self.entries = [entry for entry in entries(store) if entry.prefix == prefix]
        self._set_aside: list[Entry] = []
        self._newest: Entry | None = None
        self._undeleted: set[str] = set()
        if isinstance(store, Folder):
            shards.remove(store.path, prefix, but=[entry.name for entry in self.entries])

    def newest_intact(self) -> tuple[str, files.File]:
        entry, file = first_intact(self.store, self.entries, self._set_aside)
        self.entries = self.entries[self.entries.index(entry) :]
        return entry.name, file

    def at(self, iteration: int) -> tuple[str, files.File] | None:
        name = name_for(self.prefix, iteration, 0.0)
        try:
            return name, files.read(self.store.fetch(name))
        except files.DamagedError as error:
            arguments.warn(f"{error} Going on from an earlier iteration instead.")
            return None

    def set_aside(self, iteration: int) -> None:
        """Leave the later files out of the count, until the run has passed them."""
        self._set_aside += [entry for entry in self.entries if entry.iteration > iteration]
        self.entries = [entry for entry in self.entries if entry.iteration <= iteration]

    def move_away_after(self, iteration: int) -> None:
        """Move the later files, with their shards, into a new folder inside this one."""
        assert isinstance(self.store, Folder)
        later = tuple(entry.name for entry in self.entries if entry.iteration > iteration)
        self.entries = [entry for entry in self.entries if entry.name not in later]
        if paths := [each for each in self.store.path.iterdir() if each.name.startswith(later)]:
            folder = Path(tempfile.mkdtemp(prefix="abandoned-", dir=self.store.path))
            shutil.copymode(self.store.path, folder)
            for path in paths:
                path.rename(folder / path.name)

    def owner(self) -> str | None:
        """The identity of the run that wrote the first intact file. Damaged ones are set aside."""
        while self.entries:
            try:
                file = files.read(self.store.fetch(self.entries[0].name))
                return files.identity_in(file.ours) or "not fnloop"
            except files.DamagedError as error:
                self._set_aside.append(self.entries.pop(0))
                arguments.warn(f"{error} Otherwise the next file takes its place.")
        return None

    def would_keep(self, score: float) -> bool:
        if math.isnan(score):
            return False
        entry = entry_of(name_for(self.prefix, 10**18, score))
        return entry is not None and entry in sorted([*self.entries, entry])[: self._keep]

    def add(self, name: str) -> None:
        """Count a new file in. `remove_surplus` must follow once it is written."""
        new = entry_of(name)
        assert new is not None
        self._undeleted -= {name}
        self._set_aside = [entry for entry in self._set_aside if entry != new]
        self._newest, self.entries = new, sorted({*self.entries, new})

    def withdraw(self, name: str, earlier: list[Entry]) -> None:
        """The file was not written after all. `earlier` has the entries from before `add`."""
        self.entries, self._newest = earlier, None
        if isinstance(self.store, Folder) and entry_of(name) not in earlier:
            shards.remove(self.store.path, name)

    def drop_vanished(self) -> list[str]:
        """Forget the files that something else has deleted, and return their names."""
        if isinstance(self.store, Folder):
            self.store.require_own()
        there = {*self.store.names()}
        gone = [entry.name for entry in self.entries if entry.name not in there]
        self.entries = [entry for entry in self.entries if entry.name in there]
        return gone

    @property
    def has_saved(self) -> bool:
        return self._newest is not None

    def kept(self, up_to: float = math.inf) -> list[Entry]:
        """The files that `keep` allows, among those up to an iteration."""
        return [entry for entry in self.entries if entry.iteration <= up_to][: self._keep]

    def remove_surplus(self, checkpoints: Iterable[int] = (), needed: Iterable[int] = ()) -> None:
        """A best file stays if a rollback to one of `checkpoints` would make it count again.

        For each iteration in `needed`, the newest file up to it stays, or else the oldest.
        """
        wanted = {*self.kept(), *(entry for each in checkpoints for entry in self.kept(each))}
        wanted |= {e for each in needed for e in self.kept(each)[:1] or self.entries[-1:]}
        if self.prefix == LATEST:
            wanted |= {
                e for e in self.entries if e.iteration and self._also_keep(Tick(e.iteration))
            }
        surplus = [entry for entry in self.entries if entry not in wanted]
        self.entries = [entry for entry in self.entries if entry in wanted]
        # A damaged file may yet be repaired by hand, so it stays until a later one exists.
        passed = self._newest.iteration if self._newest else -1
        surplus += [entry for entry in self._set_aside if entry.iteration <= passed]
        self._set_aside = [entry for entry in self._set_aside if entry not in surplus]
        for entry in surplus:
            self._remove(entry.name)

    def remove_after(self, iteration: int) -> None:
        """Delete the files that a rollback leaves behind, from the latest on."""
        self.set_aside(iteration)
        for entry in sorted(self._set_aside, key=lambda entry: -entry.iteration):
            if entry.iteration > iteration:
                self._set_aside.remove(entry)
                self._remove(entry.name)

    def _remove(self, name: str) -> None:
        try:
            self._delete(name)
        except Exception as error:
            error.add_note(f"fnloop: raised while removing {name} from {self.store}")
            raise

    def _delete(self, name: str) -> None:
        """Delete a file. In a folder, also try again those that could not be deleted before."""
        if not isinstance(self.store, Folder):
            self.store.remove(name)
            return
        for each in sorted({name, *self._undeleted}):
            try:
                self.store.remove(each)
                shards.remove(self.store.path, each)
                self._undeleted -= {each}
            except PermissionError as error:  # Windows cannot delete a file that is open.
                if each not in self._undeleted:
                    self._undeleted |= {each}
                    arguments.warn(
                        f"{each} cannot be deleted from {self.store} ({error}). The run goes on, "
                        "and tries again after later saves. Close any program that has it open."
                    )
