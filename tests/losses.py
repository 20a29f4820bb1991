"""Losses with a denominator of their own, and what plain torch makes of them on one batch."""

import functools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import fnloop as fl

WEIGHTS = torch.tensor([1.0, 9, 0.5], dtype=torch.float64)


def nll(scores, target):
    return F.nll_loss(scores.log_softmax(1), target, WEIGHTS.to(scores.device))


def soft(scores, target):
    return F.cross_entropy(scores, F.one_hot(target.clamp(min=0), 3).mT.double(), WEIGHTS)


LOSSES = {
    "ignored": F.cross_entropy,
    "weights": nn.CrossEntropyLoss(WEIGHTS),
    "smoothing": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2),
    "sum": functools.partial(F.cross_entropy, reduction="sum"),
    "nll": nll,
    "probabilities": soft,
    "by samples": lambda scores, target: scores.square().mean(),
    "by sequences": lambda scores, y: F.cross_entropy(scores, y, reduction="sum") / len(y),
}
lengths = st.lists(st.integers(0, 5), min_size=1, max_size=4)
"""The number of real tokens in each row of one batch."""


def tagger():
    torch.manual_seed(0)
    return nn.Conv1d(2, 3, 1).double()


def padded(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(len(rows), 2, 5, generator=generator, dtype=torch.float64)
    y = torch.randint(3, (len(rows), 5), generator=generator)
    return x, y.masked_fill(torch.arange(5) >= torch.tensor(rows)[:, None], -100)


def hits(prediction, target):
    return (prediction.argmax(1) == target)[target >= 0]


def scores():
    return fl.plan(
        fl.mean("loss", lambda out: out.loss),
        fl.mean("accuracy", lambda out: hits(out.prediction, out.target)),
    )


def by_plain_torch(kind, batches):
    """The weights after one update, and the metrics before it."""
    model, (x, y) = tagger(), map(torch.cat, zip(*batches, strict=True))
    loss = LOSSES[kind](prediction := model(x), y)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    metrics = {"loss": loss.item(), "accuracy": hits(prediction, y).double().mean().item()}
    return model.weight.detach(), metrics, metrics


def by_fnloop(kind, batches, wrap=lambda model: model):
    model = wrap(tagger())
    forward = fl.supervised(model, LOSSES[kind])
    before = fl.Loop(forward).run(batches, scores(), fl.eval_mode(model)).metrics
    step = fl.train_step(forward, model, torch.optim.SGD(model.parameters(), 0.5))
    during = fl.Loop(step).run(fl.grouped(batches, 4), scores()).metrics
    weight = next(model.parameters()).detach()
    return getattr(weight, "full_tensor", weight.clone)(), dict(before), dict(during)
