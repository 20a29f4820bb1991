"""Runs that a release began go on as its own unbroken runs did."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from release import jobs, later_jobs
from release.stored import LATER_RELEASES, RELEASES, assert_carried_on, unpack

import fnloop as fl


@pytest.mark.parametrize(
    ("release", "name"),
    [*product(RELEASES, jobs.ALONE), *product(LATER_RELEASES, later_jobs.ALONE)],
)
def test_a_run_resumes(tmp_path, release, name):
    expected = unpack(release, name, tmp_path)
    assert_carried_on([jobs.run(name, tmp_path)], expected)


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_a_pickled_result_loads_and_continues(tmp_path, release):
    expected = unpack(release, "result", tmp_path)
    assert_carried_on([later_jobs.continued(tmp_path)], expected)


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_fingerprints_compare_with_new_ones(tmp_path, release):
    unpack(release, "fingerprints", tmp_path / "stored")
    later_jobs.fingerprinted(tmp_path / "same")
    later_jobs.fingerprinted(tmp_path / "other", other_at=4)
    assert fl.first_difference(tmp_path / "stored", tmp_path / "same") is None
    found = fl.first_difference(tmp_path / "stored", tmp_path / "other")
    assert found == fl.Difference(4, 0, ("output", "model/weight"))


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


@pytest.mark.parametrize("release", RELEASES)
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
