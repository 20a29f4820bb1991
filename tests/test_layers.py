"""All that ships, checkpointing aside, is built from names that a user has too."""

import ast
import compileall
import subprocess
import sys
from pathlib import Path

import fnloop

PACKAGE = Path(fnloop.__file__).parent
HELPERS = {"chosen_iterations", "is_better", "is_under"}
"""Pure functions, with no access to a run."""


def test_any_module_can_be_the_first_to_load():
    """Names load lazily, so no cycle of imports may depend on where it is entered."""
    script = """
import importlib, pkgutil, sys, fnloop
for name in [module.name for module in pkgutil.walk_packages(fnloop.__path__, "fnloop.")]:
    for loaded in [each for each in sys.modules if each.startswith("fnloop")]:
        del sys.modules[loaded]
    importlib.import_module(name)
"""
    compileall.compile_dir(PACKAGE, quiet=1)
    subprocess.run([sys.executable, "-c", script], check=True)


def test_shipped_code_takes_only_public_names_from_the_core():
    places = ("_shipped/*.py", "probes/*.py", "sinks/*.py", "_presets.py", "demo.py")
    taken = {
        (path.name, alias.name)
        for place in places
        for path in PACKAGE.glob(place)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith(("fnloop._language", "fnloop._interpreter"))
        for alias in node.names
    }
    assert ("averages.py", "fold") in taken
    assert {each for each in taken if each[1] not in {*fnloop.__all__, *HELPERS}} == set()
