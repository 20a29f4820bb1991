"""The files of an attempt: the driver's instructions, and what each rank recorded."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from fnloop import _arguments as arguments

When: TypeAlias = Literal["before the step", "after the step", "epoch end", "run end"]
Variables: TypeAlias = Mapping[str, tuple[str, int]]
"""For each variable's name, a short text for its value and a digest."""


class Cut(SystemExit):
    """Ends the script at once, as a kill would. Its status is 0."""


class Place(NamedTuple):
    """A point in a script. Its outermost runs are numbered from 0."""

    run: int
    iteration: int
    epoch: int
    when: When


def _whole(size: object, field: attrs.Attribute[int], value: int) -> None:
    arguments.whole(value, field.name, f"{field.name}={field.default}")


@attrs.frozen
class Size:
    """How far a rehearsal shortens the script."""

    iterations: int = attrs.field(default=5, validator=_whole)
    epochs: int = attrs.field(default=3, validator=_whole)
    batches: int = attrs.field(default=3, validator=_whole)
    runs: int = attrs.field(default=5, validator=_whole)


@attrs.frozen
class Replay:
    """The step that `fnloop replay` goes to, and what it does there."""

    number: int
    is_a_batch: bool = False
    """Whether the number is a batch's, which counts skipped ones too, and not an iteration's."""
    pdb: bool = False
    blame: bool = False
    out: bool = False
    seeds: Sequence[int] = ()
    """Each rank's in the real run, for a script that sets none."""

    def __str__(self) -> str:
        return f"{'batch' if self.is_a_batch else 'iteration'} {self.number}"


@attrs.frozen
class Instructions:
    size: Size
    seed: int = 0
    cut: Place | None = None
    starts: Mapping[str, tuple[int, int]] = attrs.Factory(dict)
    """For each run's number, the epochs and iterations that preceded it in the first attempt."""
    replay: Replay | None = None

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "instructions.json").write_text(json.dumps(attrs.asdict(self)))

    @staticmethod
    def read(folder: Path) -> Instructions:
        fields = json.loads((folder / "instructions.json").read_text())
        cut = fields["cut"] and Place(*fields["cut"])
        replay = fields["replay"] and Replay(**fields["replay"])
        return Instructions(
            **fields | {"size": Size(**fields["size"]), "cut": cut, "replay": replay}
        )


def append(folder: Path, rank: int, kind: str, **fields: object) -> None:
    with (folder / f"rank-{rank}.jsonl").open("a") as file:
        file.write(json.dumps({"kind": kind, **fields}) + "\n")


class Attempt:
    """What one start of the script recorded."""

    def __init__(self, folder: Path, failure: str | None, warnings: list[str]) -> None:
        self.warnings = warnings
        self.points: dict[int, dict[Place, dict[str, int]]] = {}
        """For each rank, the digests at each place, in order."""
        self.runs: dict[int, dict[str, Any]] = {}
        self.variables: dict[tuple[int, int, str], Variables] = {}
        """By rank, run, and "start" or "cut"."""
        self.fired: dict[str, bool] = {}
        self.ending: Literal["cut", "too many runs"] | None = None
        for path in sorted(folder.glob("rank-*.jsonl")):
            rank = int(path.stem.removeprefix("rank-"))
            self.points[rank] = {}
            for line in path.read_text().split("\n")[:-1]:  # A crash may cut the last one short.
                self._take(rank, json.loads(line))
        # A process that started the cut one may go on, and miss what that would have left.
        self.failure = None if self.ending else failure

    def _take(self, rank: int, entry: dict[str, Any]) -> None:
        match entry["kind"]:
            case "point":
                self.points[rank][Place(*entry["place"])] = entry["parts"]
            case "run":
                self.runs.setdefault(entry["run"], entry)
            case "variables":
                self.variables[rank, entry["run"], entry["at"]] = entry["values"]
            case "handlers":
                self.fired |= {k: v or self.fired.get(k, False) for k, v in entry["fired"].items()}
            case "ending":
                self.ending = entry["why"]

    def places(self, run: int | None = None) -> list[Place]:
        first = self.points[min(self.points)] if self.points else {}
        return [place for place in first if run in (None, place.run)]
