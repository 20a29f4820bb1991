"""Cutting a run over any data at given points, to compare its batches with an unbroken run's."""

import os

import pytest
import torch

import fnloop as fl
from fnloop import Events, at

STEP = Events.ITERATION_COMPLETED
THIRD, NEVER = STEP(fl.every(3)), Events.COMPLETED


class Seen:
    """A step that notes each batch's rows, and a draw that shows the global generator's place."""

    def __init__(self):
        self.batches = []

    def __call__(self, batch):
        rows = batch["n"] if isinstance(batch, dict) else batch
        self.batches.append(([int(each) for each in rows], float(torch.rand(()))))


def attempt(folder, make, *plans, when=THIRD, **limits):
    torch.manual_seed(0)
    seen = Seen()
    saving = fl.checkpoint(folder, {}, resume=True, when=when, keep=None)
    fl.Loop(seen).run(make(), saving, *plans, **limits)
    return seen.batches


def cut_at(folder, make, cuts, *plans, **limits):
    """The batches of a run that is suspended at each of these triggers, on new data each time."""
    pause = fl.on(cuts, lambda moment: fl.Suspend())
    before, batches = None, []
    for _ in range(20):
        before, batches = batches, attempt(folder, make, pause, *plans, **limits)
        if fl.inspect_checkpoints(folder)["status"] == "finished":
            return batches
    raise AssertionError(f"It did not finish: {before}")


def assert_resumes(folder, make, length):
    """In mid-pass, twice in one pass, at a pass's last batch, and on both sides of its end."""
    whole = attempt(folder / "whole", make, epochs=3)
    cuts = STEP(at(2, 5, length, length + 3)) | Events.EPOCH_COMPLETED(at(2))
    assert cut_at(folder / "cut", make, cuts | Events.EPOCH_STARTED(at(3)), epochs=3) == whole
    assert len(whole) == 3 * length
    return [rows for rows, _ in whole]


def assert_leaves_passes_and_rolls_back(folder, make):
    early = fl.on(STEP(fl.per_epoch(at(5))), lambda moment: fl.EndEpoch())
    whole = attempt(folder / "whole", make, early, epochs=3)
    assert cut_at(folder / "cut", make, STEP(at(2, 10)), early, epochs=3) == whole
    for bad in (1, 8):
        skipping = attempt(folder / f"skip {bad}", make, fl.skip_batches(bad), epochs=2)
        back = fl.on(STEP(at(bad)), lambda m: None if m.rollbacks else fl.Rollback("it is bad"))
        with pytest.warns(fl.LoopWarning, match="went back"):
            assert attempt(folder / f"back {bad}", make, back, epochs=2) == skipping


class Counting:
    """Passes its argument on, and counts that in a file, as workers are other processes."""

    def __init__(self, path, then=None):
        self.path, self.then = os.fspath(path), then

    def __call__(self, value):
        with open(self.path, "ab") as file:
            file.write(b".")
        return self.then(value) if self.then else value


def assert_loads_little(folder, make, position, most):
    """`make` takes the file in which to count the batches that are loaded."""
    counts = folder / "loads"
    for iterations in (position, position + 2):
        counts.write_bytes(b"")
        attempt(folder / "run", lambda: make(counts), iterations=iterations, when=NEVER)
    assert 2 <= counts.stat().st_size <= most < position
