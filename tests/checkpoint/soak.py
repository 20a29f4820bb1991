"""`make soak`: kill -9 training runs at random times, and compare them with an unbroken one."""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch
from checkpoint import job
from models import assert_identical, curves

ARGUMENTS = ["--data=workers", "--epochs=40", "--every=2", "--keep=1"]
BAD = range(1, 240, 9)
ARGUMENTS += ["--bad", *map(str, BAD)]


def attempt(context, folder, seconds=None):
    """Whether the process was killed before it ended by itself."""
    process = context.Process(target=job.launched, args=(folder, ARGUMENTS))
    process.start()
    while os.getpgid(process.pid) != process.pid:
        time.sleep(0.001)
    process.join(seconds)
    if killed := process.exitcode is None:
        os.killpg(process.pid, signal.SIGKILL)  # Its own group: the run and its loader's workers.
        process.join()
    assert process.exitcode in (0, -signal.SIGKILL), (folder / "output").read_text()
    return killed


def outcome(folder):
    best = sorted(path.name for path in folder.glob("best-*"))
    return [torch.load(folder / "outcome.pt"), curves(folder), best]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    wanted, chance = parser.parse_args().kills, random.Random()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # TensorBoard's reader remarks on every resumption.
    job.Job()  # Its imports are then done before each fork, so that kills hit the run itself.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as root:
        (whole := Path(root, "whole")).mkdir()
        began = time.monotonic()
        attempt(context, whole)
        longest, expected = (time.monotonic() - began) / 6, outcome(whole)
        kills = runs = in_a_write = 0
        while kills < wanted:
            (folder := Path(root, str(runs := runs + 1))).mkdir()
            while attempt(context, folder, chance.uniform(0, longest) if kills < wanted else None):
                kills += 1
                in_a_write += any(folder.glob(".*.partial"))
            assert_identical(outcome(folder), expected)
    print(
        f"{kills} kills, {in_a_write} of them during a write, over {runs} runs with {len(BAD)} bad "
        "batches. Each ended with the weights, history, curves and best files of the unbroken one."
    )


if __name__ == "__main__":
    main()
