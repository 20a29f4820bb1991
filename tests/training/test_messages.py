"""Errors and warnings of steps and plans that no other test meets. Each names a remedy."""

import pytest
import torch
from kit import refused
from models import batches, forward_of, linear
from torch import nn
from torch.optim.swa_utils import AveragedModel

import fnloop as fl


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def averaging_with_two_rules():
    model = linear()
    fl.ema(model, AveragedModel(model), decay=0.9)


def sweeping_lazy_layers():
    model = nn.LazyLinear(3)
    optimizer = sgd(model)
    step = fl.train_step(forward_of(model), model, optimizer)
    fl.Loop(step).run(batches(4), fl.lr_finder(model, optimizer), until_stopped=True)


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (averaging_with_two_rules, TypeError, "Drop decay="),
        (sweeping_lazy_layers, ValueError, "Call it on one batch"),
        (lambda: fl.progress(file="log.txt"), TypeError, "file=sys.stdout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_call(mistake, kind, remedy):
    with refused(kind, remedy):
        mistake()
