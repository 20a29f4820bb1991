"""The page for ignite's users leaves out none of its engine calls, events, handlers or loggers."""

import re
from pathlib import Path

import ignite.engine
import ignite.handlers

import fnloop as fl

PAGE = (Path(__file__).parents[2] / "docs" / "ignite.md").read_text()


def test_it_names_all_of_ignite():
    names = {
        *(name for name in dir(ignite.engine.Engine) if not name.startswith("_")),
        *(event.name for event in ignite.engine.Events),
        *vars(ignite.engine.State()),
        *ignite.engine.__all__,
        *ignite.handlers.__all__,
    }
    prose = re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL)
    assert names - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose)))) == set()


def test_all_that_it_names_of_ours_exists():
    modules = {"fl": fl, "probes": fl.probes, "sinks": fl.sinks}
    named = re.findall(r"\b(fl|probes|sinks)\.(\w+)", PAGE)
    assert named
    assert [name for module, name in named if name not in modules[module].__all__] == []
