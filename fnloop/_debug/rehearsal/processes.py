"""Rehearsing a script in fresh processes, and leaving none of them behind."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Final

from fnloop import _arguments as arguments
from fnloop._debug.rehearsal import driver
from fnloop._debug.rehearsal.records import Attempt, Instructions, Size
from fnloop._debug.rehearsal.verdict import Rehearsal
from fnloop._process import scratch

_LAUNCH: Final = "fnloop._debug.rehearsal.launch"
_SECONDS_TO_EXIT: Final = 3
_LINES_SHOWN: Final = 20


def rehearse(
    script: str | os.PathLike[str],
    *args: str,
    module: bool = False,
    nproc: int | None = None,
    iterations: int = 5,
    epochs: int = 3,
    batches: int = 3,
    runs: int = 5,
) -> Rehearsal:
    """Find out whether a script resumes exactly, as `fnloop rehearse` does.

    Progress goes to stderr. The script cannot change the files that are there already.

    Args:
        script: Its path.
        args: Its command line.
        module: Whether `script` is a module's name, as for `python -m`.
        nproc: Run it under torchrun, with this many ranks.
        iterations: The most in an epoch. A run of one epoch gets as many as all epochs would.
        epochs: The most in a run.
        batches: The most in an evaluation.
        runs: The script is ended after this many outermost runs.

    Returns:
        A `Rehearsal`, with the `status` and the `report`.

    Raises:
        FileNotFoundError: The script is not a file.

    Example:
        >>> from pathlib import Path
        >>> size = Path("train.py").write_text("print('no loop here')")
        >>> testing.rehearse("train.py").status
        1
    """
    size, name = Size(iterations, epochs, batches, runs), os.fspath(script)
    require_a_script(name, module=module, nproc=nproc)
    show = partial(print, file=sys.stderr, flush=True)
    show(f"Rehearsing {name}. It runs on copies of the files that it changes.")
    start = partial(_attempt, [name, *map(os.fspath, args)], module, nproc)
    return driver.rehearse(name, start, size, show)


def require_a_script(name: str, *, module: bool, nproc: int | None) -> None:
    if nproc is not None:
        arguments.whole(nproc, "nproc", "nproc=2")
    if not (module or os.path.isfile(name)):
        raise FileNotFoundError(f"{name} is not a file. Name the Python script that trains.")


def _attempt(command: Sequence[str], module: bool, nproc: int | None, folder: Path) -> Attempt:
    with (folder / "output").open("wb") as output:
        status = launched(command, module, nproc, folder, output)
    text = (folder / "output").read_text("utf-8", "replace")
    warnings = re.findall(r"\bLoopWarning: (.*)", text)
    return Attempt(folder, _failure(folder, status, text) if status else None, warnings)


def launched(
    command: Sequence[str], module: bool, nproc: int | None, folder: Path, output: BinaryIO | None
) -> int:
    """The exit status of one attempt. Without a file for its output, it has the terminal."""
    # A real restart has another hash seed too, and so another order in its sets of strings.
    hashing = {"PYTHONHASHSEED": str(Instructions.read(folder).seed)}
    environment = hashing | os.environ | {scratch.VARIABLE: str(folder), "PYTHONUTF8": "1"}
    launcher = [sys.executable]
    if nproc is not None:
        environment["TMPDIR"] = str(folder)
        launcher += ["-m", "fnloop._debug.rehearsal.torchrun", f"--nproc-per-node={nproc}"]
    kind = "module" if module else "path"
    process = subprocess.Popen(
        [*launcher, "-m", _LAUNCH, kind, tempfile.gettempdir(), *command],
        stdin=subprocess.DEVNULL if output else None,
        stdout=output,
        stderr=output,
        env=environment,
        start_new_session=True,
    )
    try:
        return process.wait()
    except BaseException:
        _end(process, folder)
        raise


def _failure(folder: Path, status: int, output: str) -> str:
    if errors := sorted(folder.glob("error-*")):
        return errors[0].read_text("utf-8")
    ended = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    last = "\n".join(output.rstrip().splitlines()[-_LINES_SHOWN:])
    return f"It {ended}. Its output ended with:\n{last}" if last else f"It {ended}."


def _end(process: subprocess.Popen[bytes], folder: Path) -> None:
    """Interrupt the attempt, so that it removes its temporary files, and then kill what is left."""
    if sys.platform == "win32":
        process.kill()
    else:
        try:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_SECONDS_TO_EXIT)
        finally:
            # torchrun gives each rank a process group of its own.
            for group in {process.pid, *(int(each.stem) for each in folder.glob("*.pid"))}:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal.SIGKILL)
    process.wait()
