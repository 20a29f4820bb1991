"""A rank's file of fingerprints: lines of JSON, which a run only ever appends to.

A header line names the run and the parts. Each line after it has an iteration and their digests.
"""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fnloop._debug.fingerprints.parts import Parts


class Fingerprint(NamedTuple):
    run: str
    rollbacks: int
    iteration: int
    names: list[str]
    digests: str

    def parts(self) -> Parts:
        numbers = struct.unpack(f">{len(self.names)}I", bytes.fromhex(self.digests))
        return dict(zip(self.names, numbers, strict=True))


def path_for(folder: Path, rank: int) -> Path:
    return folder / f"fingerprints-rank-{rank}.jsonl"


def ranks_in(folder: Path) -> list[int]:
    found = (re.fullmatch(r"fingerprints-rank-(\d+)\.jsonl", p.name) for p in folder.glob("*"))
    return sorted(int(each[1]) for each in found if each)


def read(path: Path, offset: int = 0) -> Iterator[Fingerprint]:
    """The whole lines from an offset on. One that a kill cut short is left out."""
    run, rollbacks, names = "", 0, list[str]()
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            try:
                entry = json.loads(line)
                if "parts" in entry:
                    run, rollbacks, names = entry["run"], entry["rollbacks"], entry["parts"]
                elif names and len(entry["digests"]) == 8 * len(names):
                    yield Fingerprint(run, rollbacks, entry["iteration"], names, entry["digests"])
            except (ValueError, KeyError, TypeError):
                continue


class Appender:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        self._file.write(b"\n" * bool(self._file.tell()))  # The last line may be cut short.
        self._header: dict[str, object] | None = None

    def write(self, run: str, rollbacks: int, iteration: int, parts: Parts) -> None:
        lines: list[dict[str, object]] = []
        header: dict[str, object]
        if (header := {"run": run, "rollbacks": rollbacks, "parts": [*parts]}) != self._header:
            self._header = header
            lines.append(header)
        digests = struct.pack(f">{len(parts)}I", *parts.values()).hex()
        lines.append({"iteration": iteration, "digests": digests})
        self._file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        self._file.flush()

    def mark(self) -> int:
        """An offset from which what is written next can be read."""
        self._header = None
        return self._file.tell()

    def close(self) -> None:
        self._file.close()


def last_iteration(folder: Path) -> int:
    recorded = [each.iteration for each in read(path_for(folder, min(ranks_in(folder))))]
    return recorded[-1] if recorded else 0
