"""Importing libraries in an attempt's process while it waits for its turn.

A fork would be quicker still, but would share its parent's hash seed and addresses. A real restart
has others, and so another order in its sets.
"""

import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final
from unittest import mock

MODULES: Final = "modules.json"
_LIBRARIES: Final = frozenset(
    {"fnloop", "numpy", "pandas", "scipy", "sklearn", "sympy", "transformers"}
    | {"torch", "torchmetrics", "torchvision"}
)
"""Their imports are slow, and depend on nothing of a script but its environment variables."""
_SCRIPTS: Final = ("fnloop.demo", "fnloop.__main__")


@contextmanager
def noting_imports(folder: Path) -> Iterator[None]:
    """Write down the libraries that a script imports before it sets an environment variable."""
    names: list[str] = []

    def note() -> None:
        if not names:
            names.extend(n for n in [*sys.modules] if _is_a_library(n) and n not in _SCRIPTS)

    def putenv(*given: Any, original: Any = os.putenv) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        importing = (f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>")
        if not any(map(_is_a_library, importing)):
            note()
        original(*given)

    try:
        with mock.patch.object(os, "putenv", putenv):
            yield
    finally:
        note()
        (folder / MODULES).write_text(json.dumps(names))


def _is_a_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def wait_for_a_turn() -> str:
    """Each line of the input names a file of modules, until one names the attempt's folder."""
    importlib.import_module("torch._dynamo")  # Every optimizer imports it.
    for line in sys.stdin:
        if (told := Path(json.loads(line))).is_dir():
            return str(told)
        for name in json.loads(told.read_bytes()):
            with suppress(Exception):  # Not every entry of `sys.modules` can be imported.
                importlib.import_module(name)
    raise SystemExit  # The rehearsal has ended early.
