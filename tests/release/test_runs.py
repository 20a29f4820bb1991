"""Runs that a release began go on as its own unbroken runs did."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from release import jobs
from release.stored import RELEASES, assert_carried_on, unpack

pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.mark.parametrize("name", jobs.ALONE)
def test_a_run_resumes(tmp_path, release, name):
    expected = unpack(release, name, tmp_path)
    assert_carried_on([jobs.run(name, tmp_path)], expected)


FRESH = """
import json, pathlib, sys, warnings
import fnloop as fl

warnings.simplefilter("error", fl.LoopWarning)
folder = pathlib.Path(sys.argv[1])
kept = fl.fold("values", fl.Events.STARTED, None, print)
saving = fl.checkpoint(folder / "core", {}, resume=True)
state = fl.Loop(float).run([1], kept, saving, epochs=2).state(kept)

from release import jobs, stored, values

for name, value in state.items():
    stored.assert_same(value, values.in_the_core()[name])
outcome = jobs.run("by-hand", folder / "by-hand")
(folder / "found.json").write_text(json.dumps([[*state], outcome]))
"""


def test_runs_resume_in_a_process_that_has_loaded_only_what_it_uses(tmp_path, release):
    """A class in a checkpoint is found only if its module has been loaded."""
    names = unpack(release, "core", tmp_path / "core")
    expected = unpack(release, "by-hand", tmp_path / "by-hand")
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", FRESH, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    found, outcome = json.loads((tmp_path / "found.json").read_text())
    assert found == names
    assert_carried_on([outcome], expected)
