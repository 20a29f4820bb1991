"""Telling a dataset's cache of samples from its state."""

import random

import numpy as np
import pytest
import torch
from checkpoint.pausing import assert_resumes
from kit import STEP
from torch.utils.data import DataLoader, Dataset

import fnloop as fl

SIZE = 12


class Base(Dataset):
    def __len__(self):
        return SIZE

    def after(self, indices):
        pass


class HardNegatives(Base):
    def __init__(self):
        self.negCache = [np.empty(0) for _ in range(SIZE)]

    def __getitem__(self, index):
        self.negCache[index] = np.array([max([*self.negCache[index], random.random()])])
        return index, self.negCache[index][0]


class Hardest(Base):
    def __init__(self):
        self.hardest = {n: [] for n in range(SIZE)}

    def __getitem__(self, index):
        self.hardest[index] = [max([*self.hardest[index], random.random()])]
        return index, self.hardest[index][0]


class Losses(Base):
    def __init__(self):
        self.loss_cache = np.zeros(SIZE)

    def __getitem__(self, index):
        return index, self.loss_cache[index]

    def after(self, indices):
        self.loss_cache[indices] += 1


@pytest.mark.parametrize("loader", [DataLoader, fl.loader])
@pytest.mark.parametrize("make", [HardNegatives, Hardest, Losses])
def test_what_loading_reads_again_or_the_step_writes_is_state(tmp_path, make, loader):
    def train(folder, *plans):
        torch.manual_seed(0)
        random.seed(0)
        dataset = make()

        def step(batch):
            dataset.after(batch[0].numpy())
            return float(batch[1].sum())

        values = fl.fold("values", STEP, (), lambda kept, moment: (*kept, moment.output))
        saving, data = fl.checkpoint(folder, resume=True), loader(dataset, 3, shuffle=True)
        return fl.Loop(step).run(data, values, saving, *plans, epochs=3).state(values)

    assert_resumes(train, tmp_path, at=(2, 4, 6))


def filled(name, blank):
    namespace = {"Base": Base, "torch": torch, "blank": blank}
    exec(
        f"""class Filled(Base):
    def __init__(self):
        self.{name} = blank()
    def __getitem__(self, index):
        self.{name}[index] = torch.ones(100)
        return self.{name}[index]
    def never_called(self):
        self.{name}.clear()
    def clear_cache(self):
        return self.{name}
""",
        namespace,
    )
    return namespace["Filled"]()


@pytest.mark.parametrize(
    ("name", "blank"),
    [
        ("cache", dict),
        ("cache", lambda: [None] * SIZE),
        ("cache", lambda: torch.zeros(SIZE, 100)),
        ("cache", lambda: {-1: torch.ones(100)}),
        ("loaded", dict),
        ("images", lambda: ["a.png"] * SIZE),
    ],
)
def test_samples_that_fill_blanks_are_not_written(tmp_path, name, blank):
    dataset = filled(name, blank)
    loop = fl.Loop(lambda batch: (dataset.after(batch), dataset.clear_cache()))
    loop.run(DataLoader(dataset, 3), fl.checkpoint(tmp_path, resume=True))
    ours = torch.load(fl.latest_checkpoint(tmp_path))["__fnloop__"]
    assert ours["ranks"][0]["changes"]["tensors"] == []
