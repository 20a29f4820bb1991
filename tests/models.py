"""Small models and data that many tests share."""

import copy

import torch
from torch import nn

import fnloop as fl


def samples(n=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 4, generator=generator)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 0.5).long()


def batches(*sizes, seed=0):
    x, y = samples(sum(sizes), seed)
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(4, 3)


def noisy(seed=0):
    """With dropout and batch norm, so that random state and modes matter."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


def forward_of(model, **options):
    return fl.supervised(model, nn.functional.cross_entropy, **options)


def sgd_step(model, lr=0.1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return fl.train_step(forward_of(model), model, optimizer, **options)


def state_of(*objects):
    return copy.deepcopy([each.state_dict() for each in objects])


def assert_identical(actual, expected):
    """Bit for bit, through any nesting."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


def scripted(name, *values):
    """Publishes the next of these values at each epoch's end."""
    return fl.on(
        fl.Events.EPOCH_COMPLETED,
        lambda m: fl.Publish({name: values[m.epoch - 1]}),
        stage=fl.Stage.MEASURE,
        publishes=name,
    )


def echo(batch):
    return batch


def curves(folder):
    """Each scalar tag's points, as TensorBoard's own reader gives them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


class Centring(nn.Linear):
    """The first batch gives its buffer a value, or its shape."""

    def __init__(self, first):
        super().__init__(4, 3)
        self.register_buffer("centre", copy.deepcopy(first))

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        elif not self.centre.numel():
            self.centre.resize_(4).copy_(x.mean(0))
        return super().forward(x - self.centre)
