"""The main module of an attempt's process. It seeds the generators and runs the user's script."""

import gc
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Final

from fnloop._debug.rehearsal import preloading
from fnloop._debug.rehearsal.protection import protect_this_process
from fnloop._debug.rehearsal.records import Cut, Instructions
from fnloop._process import scratch

FIRST_SEED: Final = 2**40
"""It is as large as the seed of an unseeded process."""


def seed(number: int, saved: int | None = None) -> None:
    import torch

    from fnloop._torch.randomness import seed_globals

    seed_globals(number)
    torch.manual_seed(FIRST_SEED + number if saved is None else saved)


def traceback_of(error: BaseException) -> str:
    """Its text, from the first frame of the user's on."""
    trace, own = error.__traceback__, ("runpy", "fnloop.")
    while trace and trace.tb_next and str(trace.tb_frame.f_globals.get("__name__")).startswith(own):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()


def _begin_when_told() -> None:
    """This process was started ahead of its attempt, with neither its folder nor its protection."""
    gc.disable()  # Collecting the libraries' objects would take seconds, and free nothing.
    folder = preloading.wait_for_a_turn()
    os.environ[scratch.VARIABLE] = folder
    with open(os.devnull) as nothing, open(os.path.join(folder, "output"), "wb") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    protect_this_process(folder)
    gc.freeze()
    gc.enable()


def main() -> None:
    if scratch.VARIABLE not in os.environ:
        _begin_when_told()
    folder, rank = Path(os.environ[scratch.VARIABLE]), int(os.environ.get("RANK", 0))
    (folder / f"{os.getpid()}.pid").touch()
    kind, temporary, *sys.argv = sys.argv[1:]
    # torchrun and the early imports were given one that goes with the rehearsal.
    os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    instructions = Instructions.read(folder)
    saved = instructions.replay.seeds[rank : rank + 1] if instructions.replay else ()
    seed(instructions.seed * 1000 + rank, *saved)
    try:
        with preloading.noting_imports(folder):
            if kind == "module":
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
                runpy.run_path(sys.argv[0], run_name="__main__")
    except Cut:
        sys.stdout.flush()
        sys.stderr.flush()
        if "RANK" in os.environ:
            os._exit(0)  # A process group that was not destroyed may abort an orderly exit.
    except Exception as error:
        # Sorted by name, the first file is of the rank that failed first.
        name = f"error-{len([*folder.glob('error-*')]):05}-{rank}"
        (folder / name).write_text(traceback_of(error), "utf-8", "replace")
        raise


if __name__ == "__main__":
    main()
