"""Runs that a release began on two ranks go on as its own unbroken runs did."""

from itertools import product

import pytest
from release import jobs, later_jobs
from release.stored import LATER_RELEASES, RELEASES, assert_carried_on, unpack

import fnloop as fl


def comparable(value, path=()):
    """The releases logged rank 0's own running values, and collected rank after rank."""
    if "logged" in path and path[-1] in ("loss", "smooth", "window"):
        return [step for step, _ in value]
    if path[-1:] == ("losses",):
        return sorted(value)
    if isinstance(value, dict):
        return {key: comparable(each, (*path, key)) for key, each in value.items()}
    return [comparable(each, path) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("release", "name"),
    [*product(RELEASES, jobs.ON_TWO_RANKS), *product(LATER_RELEASES, later_jobs.ON_TWO_RANKS)],
)
def test_a_run_resumes(two, tmp_path, release, name):
    expected = unpack(release, name, tmp_path)
    assert_carried_on(*comparable([two(jobs.run, name, tmp_path), expected]))


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_pickled_results_load_and_continue(two, tmp_path, release):
    expected = unpack(release, "ddp-result", tmp_path)
    assert_carried_on(*comparable([two(later_jobs.continued, tmp_path), expected]))


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_fingerprints_compare_with_new_ones(two, tmp_path, release):
    unpack(release, "ddp-fingerprints", tmp_path / "stored")
    two(later_jobs.fingerprinted, tmp_path / "same")
    two(later_jobs.fingerprinted, tmp_path / "other", 4)
    assert fl.first_difference(tmp_path / "stored", tmp_path / "same") is None
    assert fl.first_difference(tmp_path / "stored", tmp_path / "other").iteration == 4
