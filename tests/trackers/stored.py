"""A noisy job that keeps its checkpoints in a store."""

import random

import torch
from models import forward_of, noisy, samples, scripted, state_of
from torch.utils.data import DataLoader, TensorDataset

import fnloop as fl

SCORES = (0.5, 0.2, 0.7, 0.1)
BEST = ["best-min-score=0.1-iteration-00000020.pt", "best-min-score=0.2-iteration-00000010.pt"]


def latest(*iterations):
    return [f"iteration-{iteration:08}.pt" for iteration in iterations]


def suspend_at(iteration):
    return fl.on(fl.Events.ITERATION_COMPLETED(fl.at(iteration)), lambda moment: fl.Suspend())


def job(to, *plans, resume=True):
    """Four epochs of five steps. Gives the final state, and the steps that this run took."""
    random.seed(0)
    model, steps = noisy(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    step = fl.train_step(forward_of(model), model, optimizer)
    # A client that drew from the global generator would show in the weights.
    loop = fl.Loop(
        lambda batch: step((batch[0] ** 2 + batch[0] * random.random(), batch[1]))
    ).using(
        scripted("score", *SCORES),
        fl.on(fl.Events.ITERATION_COMPLETED, lambda moment: steps.append(moment.iteration)),
    )
    if to is not None:
        loop = loop.using(
            fl.checkpoint(
                to, {"model": model, "optimizer": optimizer}, resume=resume, unsaved=[steps]
            ),
            fl.keep_best(to, {"model": model}, "score", mode="min", keep=2),
        )
    loop.run(DataLoader(TensorDataset(*samples()), 8, shuffle=True), *plans, epochs=4)
    return state_of(model, optimizer), steps


def weights_in(path):
    model = noisy(1)
    fl.load_checkpoint(path, {"model": model})
    return model.state_dict()
