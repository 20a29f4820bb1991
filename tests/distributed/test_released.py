"""Runs that a release began on two ranks go on as its own unbroken runs did."""

import pytest
from release import jobs
from release.stored import RELEASES, assert_carried_on, unpack


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", jobs.ON_TWO_RANKS)
def test_a_run_resumes(two, tmp_path, release, name):
    expected = unpack(release, name, tmp_path)
    assert_carried_on(two(jobs.run, name, tmp_path), expected)
