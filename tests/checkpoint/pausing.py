"""Comparing a paused and resumed program with an unbroken one."""

import torch
from kit import STEP
from models import assert_identical, forward_of, samples
from torch.utils.data import TensorDataset

import fnloop as fl

X, Y = samples(24)
DATASET = TensorDataset(X, Y)


def pause(*iterations):
    return fl.on(STEP(fl.at(*iterations)), lambda moment: fl.Suspend())


def fit(folder, model, *plans, data=None, forward=None, also=None, epochs=3, **options):
    """Six iterations an epoch, with a checkpoint. It returns the model's state."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    step = fl.train_step(forward or forward_of(model), model, optimizer)
    state = {"model": model, "optimizer": optimizer, **(also or {})}
    saving = fl.checkpoint(folder, state, resume=True, **options)
    data = fl.loader(DATASET, 4, shuffle=True) if data is None else data
    fl.Loop(step).run(data, saving, *plans, epochs=epochs)
    return model.state_dict()


def assert_resumes(train, root, at=(6, 8, 9, 14)):
    """`train(folder, *plans)` builds its objects anew, as a new process would."""
    for iteration in at:
        train(root / "paused", pause(iteration))
    assert_identical(train(root / "paused"), train(root / "whole"))


class Tally:
    def __init__(self):
        self.count = 0

    def __call__(self, anything):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
