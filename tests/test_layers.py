"""The layers hold, and all that ships is built from what a user has too."""

import ast
import compileall
import inspect
import re
import subprocess
import sys
from pathlib import Path

import fnloop

PACKAGE = Path(fnloop.__file__).parent
HELPERS = {"chosen_iterations", "is_better", "is_under", "mode_by_name"}
"""Pure functions, with no access to a run."""
CORE = (
    "fnloop._language",
    "fnloop._interpreter",
    "fnloop._attachments",
    "fnloop._loop",
    "fnloop._wiring",
    "fnloop._checks",
)
PRIMITIVES = {
    *("on", "fold", "scope", "during", "observe", "count_samples", "alone", "main_only", "plan"),
    *("checkpoint", "keep_best", "before_save", "since", "recover", "skip_batches", "watchdog"),
}
"""These make the parts that a run interprets. Every other plan is a composition of them."""


def trees(*places):
    paths = [path for place in places for path in PACKAGE.glob(place)]
    return {path: ast.parse(path.read_text()) for path in paths}


SHIPPED = trees(
    "_training/*.py",
    "_metrics/*.py",
    "_debug/fingerprints/*.py",
    "_logging/*.py",
    "ignite/*.py",
    "probes/*.py",
    "sinks/*.py",
    "_presets.py",
)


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


def test_the_interpreter_runs_without_torch():
    script = "import sys, fnloop._interpreter.run; assert not {'torch', 'numpy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_shipped_code_takes_only_public_names_from_the_core():
    taken = {
        (path.name, alias.name)
        for path, tree in (SHIPPED | trees("demo.py")).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        # A tracker's store is no plan, and shares the code of the other stores.
        and node.module.startswith((*CORE, *["fnloop._checkpoint"] * ("store" not in path.name)))
        for alias in node.names
    }
    assert ("averages.py", "fold") in taken
    assert {each for each in taken if each[1] not in {*fnloop.__all__, *HELPERS}} == set()


def private_attributes(tree, of_self):
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and (ast.unparse(node.value) == "self") == of_self
    }


def test_shipped_code_reads_no_private_attribute_of_a_moment_result_or_loop():
    cores = trees("_language/moments.py", "_interpreter/result.py", "_loop.py").values()
    private = {name for tree in cores for name in private_attributes(tree, True)}
    assert {"_snapshot", "_view", "_attachments"} <= private
    used = {name for tree in SHIPPED.values() for name in private_attributes(tree, False)}
    assert used & private == set()


def test_every_plan_but_the_primitives_is_in_the_code_that_these_tests_cover():
    functions = {name: getattr(fnloop, name) for name in fnloop.__all__}
    plans = {
        name: Path(sys.modules[function.__module__].__file__)
        for name, function in functions.items()
        if inspect.isfunction(function)
        and re.search(r"Plan|Resource|Fold|Trainer", str(function.__annotations__["return"]))
    }
    assert {"ema", "log", "trainer", "log_grad_histograms"} <= plans.keys()
    assert {name for name, path in plans.items() if path not in SHIPPED} <= PRIMITIVES
