"""`fnloop replay`: starting the script, and reporting what it found."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import attrs

from fnloop._debug.rehearsal import driver, processes
from fnloop._debug.rehearsal.records import Instructions, Replay, Size
from fnloop._tables import Table
from fnloop._terminal import printable

OUTCOME: Final = "replay.json"
"""The file in which the script's process leaves what it found."""
_ROWS_SHOWN: Final = 20


def replay(
    command: Sequence[str], target: Replay, out: str | None, *, module: bool, nproc: int | None
) -> tuple[int, str]:
    """The exit status and the report."""
    processes.require_a_script(command[0], module=module, nproc=nproc)
    if target.pdb and nproc:
        raise ValueError("The debugger needs the terminal to itself. Drop --pdb, or --nproc.")
    if out and Path(out).exists():
        raise FileExistsError(f"{out} exists already. Name another file.")
    with tempfile.TemporaryDirectory(prefix="fnloop-") as root:
        found = _attempt(Path(root, "first"), command, target, module, nproc)
        if "seeds" in found:  # The script sets no seed, and the run's record has shown its own.
            target = attrs.evolve(target, seeds=found["seeds"])
            found = _attempt(Path(root, "seeded"), command, target, module, nproc)
        if out and "file" in found:
            _copy(Path(found["file"]), Path(out))
    lines = found.get("lines", [])
    if out and "file" in found:
        lines.append(f"Wrote {out}, the checkpoint from just before that step.")
    report = "\n".join(map(printable, lines))
    if rows := found.get("rows"):
        table = Table(
            [found["rows_are"], "loss"], [[str(n), f"{v:.6g}"] for n, v in rows[:_ROWS_SHOWN]]
        )
        more = f"\nand {len(rows) - _ROWS_SHOWN} with lower losses" * (len(rows) > _ROWS_SHOWN)
        report += f"\n\n{table.as_text()}{more}"
    return int(found["has_failed"]), report


def _attempt(
    lineage: Path, command: Sequence[str], target: Replay, module: bool, nproc: int | None
) -> dict[str, Any]:
    Instructions(Size(), replay=target).write(folder := lineage / "0")
    try:
        status = processes.launched(command, module, nproc, folder, None)
    finally:
        driver.discard_results(lineage)
    found: dict[str, Any] = {"has_failed": True}
    if (folder / OUTCOME).exists():
        return found | dict(json.loads((folder / OUTCOME).read_bytes()))
    how = "failed" if status else "ended"
    return found | {"lines": [f"{command[0]} {how} before it had taken {target}."]}


def _copy(file: Path, out: Path) -> None:
    """A sharded file names the folder of its shards, which must be beside it."""
    out.parent.mkdir(parents=True, exist_ok=True)
    for shards in file.parent.glob(f"{file.name}.shards-*"):
        shutil.copytree(shards, out.with_name(shards.name), dirs_exist_ok=True)
    shutil.copyfile(file, out)
