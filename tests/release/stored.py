"""Reading what the releases wrote, and comparing with it."""

import json
import math
import tarfile
from pathlib import Path

import numpy as np
import torch

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in FIXTURES.glob("*.tar.xz"))
LATER_RELEASES = [each for each in RELEASES if each != "ff1b9d0"]
"""Those that wrote `later_jobs` too."""


def unpack(release, name, folder):
    """Put a fixture's files in the folder, and give what the release expects of them."""
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
        for member in archive:
            fixture, _, rest = member.name.partition("/")
            if fixture == name:
                (folder / rest).parent.mkdir(parents=True, exist_ok=True)
                (folder / rest).write_bytes(archive.extractfile(member).read())
    return json.loads((folder / "expected.json").read_text())


def assert_carried_on(outcomes, expected):
    """Each rank's outcome is that of the release's unbroken run."""
    for outcome, whole in zip(outcomes, expected, strict=True):
        assert outcome["journal"] == whole["journal"]
        assert_close(outcome["numbers"], whole["numbers"], "numbers")


def assert_close(found, expected, where):
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected), where
        for key, each in expected.items():
            assert_close(found[key], each, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{where} is {found}, not {expected}"
        for index, each in enumerate(expected):
            assert_close(found[index], each, f"{where}[{index}]")
    elif isinstance(expected, float):
        # TensorBoard rounds to float32, which can turn a last bit into a seventh digit.
        tolerance = 2e-7 if "TensorBoard" in where else 1e-9
        close = math.isclose(found, expected, rel_tol=tolerance, abs_tol=1e-12)
        both_nan = math.isnan(found) and math.isnan(expected)
        assert close or both_nan, f"{where} is {found}, not {expected}"
    else:
        assert found == expected, f"{where} is {found}, not {expected}"


def assert_same(found, expected):
    """Types count too, as a named tuple equals any tuple with its items."""
    assert type(found) is type(expected)
    assert repr(found) == repr(expected)
    if isinstance(expected, tuple | list):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert found.tolist() == expected.tolist()
    else:
        assert found == expected
