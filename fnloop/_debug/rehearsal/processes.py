"""Rehearsing a script in fresh processes, and leaving none of them behind."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, BinaryIO, Final

from fnloop import _arguments as arguments
from fnloop._debug.rehearsal import driver, preloading
from fnloop._debug.rehearsal.records import Attempt, Instructions, Size
from fnloop._debug.rehearsal.verdict import Rehearsal
from fnloop._process import scratch

_LAUNCH: Final = "fnloop._debug.rehearsal.launch"
_SECONDS_TO_EXIT: Final = 3
_MOST_WAITING: Final = 3
"""Each such process holds torch in memory."""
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
    how = ([name, *map(os.fspath, args)], module, nproc)
    with closing(_Attempts(*how)) as attempts:
        result = driver.rehearse(name, attempts.make, size, show, attempts.expect)
    if result.status and attempts.preloaded == 1:
        # An import may draw random numbers, which the first attempt did after it was seeded.
        show("Once more, without importing its libraries ahead")
        with closing(_Attempts(*how)) as attempts:
            return driver.rehearse(name, attempts.make, size, show)
    return result


def require_a_script(name: str, *, module: bool, nproc: int | None) -> None:
    if nproc is not None:
        arguments.whole(nproc, "nproc", "nproc=2")
    if not (module or os.path.isfile(name)):
        raise FileNotFoundError(f"{name} is not a file. Name the Python script that trains.")


class _Attempts:
    """The processes of the next attempts start early, and import while the current one runs."""

    def __init__(self, command: Sequence[str], module: bool, nproc: int | None) -> None:
        self._how = (command, module, nproc)
        self.preloaded = 0
        self._seeds: deque[int] = deque()
        self._waiting: deque[subprocess.Popen[bytes]] = deque()
        self._modules: str | None = None
        """The file that lists what the first attempt has imported."""
        self._temporary = tempfile.TemporaryDirectory()
        """For what the waiting processes' imports create, which they cannot remove themselves."""

    def expect(self, seeds: Sequence[int]) -> None:
        """The seeds of further attempts, which follow the first in this order."""
        self._seeds += seeds if self._how[2] is None else ()

    def make(self, folder: Path) -> Attempt:
        process = self._waiting.popleft() if self._waiting else None
        while self._seeds and len(self._waiting) < _MOST_WAITING:
            streams = {"stdin": subprocess.PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
            variables = {"TMPDIR": self._temporary.name}
            self._waiting.append(_started(*self._how, self._seeds.popleft(), variables, streams))
            if self._modules:
                _tell(self._waiting[-1], self._modules)
        with (folder / "output").open("wb") as output:
            if process is None:
                status = launched(*self._how, folder, output)
            else:
                self.preloaded += 1
                status = _waited_for(process, folder, str(folder))
        if self._modules is None and (noted := folder / preloading.MODULES).exists():
            self._modules = str(noted)
            for each in self._waiting:
                _tell(each, self._modules)
        text = (folder / "output").read_text("utf-8", "replace")
        warnings = re.findall(r"\bLoopWarning: (.*)", text)
        return Attempt(folder, _failure(folder, status, text) if status else None, warnings)

    def close(self) -> None:
        for process in self._waiting:
            process.kill()
            process.communicate()
        self._temporary.cleanup()


def _tell(process: subprocess.Popen[bytes], path: str) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # Its exit status will tell.
        process.stdin.write(f"{json.dumps(path)}\n".encode())
        process.stdin.flush()


def launched(
    command: Sequence[str], module: bool, nproc: int | None, folder: Path, output: BinaryIO | None
) -> int:
    """The exit status of one attempt. Without a file for its output, it has the terminal."""
    variables = {scratch.VARIABLE: str(folder)} | ({"TMPDIR": str(folder)} if nproc else {})
    streams = {"stdin": DEVNULL if output else None, "stdout": output, "stderr": output}
    seed = Instructions.read(folder).seed
    return _waited_for(_started(command, module, nproc, seed, variables, streams), folder)


def _started(
    command: Sequence[str],
    module: bool,
    nproc: int | None,
    seed: int,
    variables: Mapping[str, str],
    streams: Mapping[str, Any],
) -> subprocess.Popen[bytes]:
    # A real restart has another hash seed too, and so another order in its sets of strings.
    inherited = {name: value for name, value in os.environ.items() if name != scratch.VARIABLE}
    environment = {"PYTHONHASHSEED": str(seed), **inherited, **variables, "PYTHONUTF8": "1"}
    launcher = [sys.executable]
    if nproc is not None:
        launcher += ["-m", "fnloop._debug.rehearsal.torchrun", f"--nproc-per-node={nproc}"]
    kind = "module" if module else "path"
    words = [*launcher, "-m", _LAUNCH, kind, tempfile.gettempdir(), *command]
    return subprocess.Popen(words, env=environment, start_new_session=True, **streams)


def _waited_for(process: subprocess.Popen[bytes], folder: Path, message: str | None = None) -> int:
    try:
        process.communicate(f"{json.dumps(message)}\n".encode() if message else None)
    except BaseException:
        _end(process, folder)
        raise
    return process.returncode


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
