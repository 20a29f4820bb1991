import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def example():
    """The globals of an example, by its name."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On busy cores, more threads only wait for each other.
    with torch.random.fork_rng(devices=[]):
        yield lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))
    torch.set_num_threads(threads)


@pytest.fixture
def run(example, monkeypatch, tmp_path):
    """Runs an example's `main` with a command line, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def main(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        return example(name)["main"]()

    return main
