"""How often `recover` skips a good batch or keeps a bad one, on a fixed set of real models."""

import tempfile
import warnings

import torch
import torch.nn.functional as F
from benchmarks.measuring import report
from torch import nn

import fnloop as fl
from fnloop.demo import digits

STEPS = 300
SEEDS = range(3)
POISONS = {
    "NaN": (float("nan"), [100, 101, 102, 103, 105, 109, 200]),
    "one spike": (1000.0, [150]),
    "twenty spikes in a row": (1000.0, range(150, 170)),
    "scattered spikes": (1000.0, [90, 93, 140, 141, 220]),
}
"""The factor that a bad batch's inputs, advantages or loss are wrong by, and its numbers."""
X, Y = digits()[0].tensors
X = X.flatten(1)


def classifier(size, optimizer, stage=STEPS):
    """After `stage` batches, the digits are inverted."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(batch):
        number, rows, factor = batch
        x = X[rows[:size]] if number <= stage else X.max() - X[rows[:size]]
        # A network that is sure of the right labels would have no loss, however large its input.
        return F.cross_entropy(model(x * factor), Y[rows[:size].roll(int(factor != 1))])

    return model, fl.train_step(forward, model, optimizer(model.parameters()))


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


def momentum(parameters):
    return torch.optim.SGD(parameters, 0.05, 0.9)


def transformer():
    """It predicts each pixel from those before it."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.ModuleList([nn.Embedding(17, 16), layer, nn.Linear(16, 17)])
    mask = nn.Transformer.generate_square_subsequent_mask(16)

    def forward(batch):
        _, rows, factor = batch
        tokens = (X[rows[:8], 16:33] / X.max() * 16).long()
        scores = model[2](model[1](model[0](tokens[:, :-1]), mask, is_causal=True))
        return F.cross_entropy(scores.mT * factor, tokens[:, 1:])

    return model, fl.train_step(forward, model, adam(model.parameters()))


def gan():
    model = nn.ModuleList(
        nn.Sequential(nn.Linear(a, 32), nn.LeakyReLU(), nn.Linear(32, b))
        for a, b in [(8, 64), (64, 1)]
    )
    (maker, critic), optimizers = (
        model,
        [torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in model],
    )

    def step(batch):
        _, rows, factor = batch
        fake = maker(torch.randn(32, 8))
        real_loss = F.softplus(-critic(X[rows])).mean()
        losses = [
            lambda: F.softplus(-critic(fake)).mean(),
            lambda: (real_loss + F.softplus(critic(fake.detach())).mean()) * factor,
        ]
        total = 0
        for loss_of, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
            total += loss.item()
        return total

    return model, step


def reinforce():
    """It is rewarded for a digit's label, and has no baseline."""
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    def forward(batch):
        _, rows, factor = batch
        policy = torch.distributions.Categorical(logits=model(X[rows[:8]]))
        actions = policy.sample()
        rewards = (actions == Y[rows[:8]]) + 0.1
        return -(policy.log_prob(actions) * rewards * factor).sum()

    return model, fl.train_step(forward, model, adam(model.parameters()))


MODELS = {
    "a classifier with momentum": lambda: classifier(32, momentum),
    "batches of 4, with Adam": lambda: classifier(4, adam),
    "a curriculum": lambda: classifier(32, adam, stage=200),
    "a transformer": transformer,
    "a GAN": gan,
    "REINFORCE": reinforce,
}


def train(build, seed, *plans, factor=1.0, bad=()):
    torch.manual_seed(seed)
    rows = torch.randint(len(X), (STEPS, 32))
    data = [(n, each, factor if n in bad else 1.0) for n, each in enumerate(rows, 1)]
    model, step = build()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        saving = fl.checkpoint(
            folder, resume=True, when=fl.Events.ITERATION_COMPLETED(fl.every(50))
        )
        result = fl.Loop(step).run(data, saving, *plans)
    return {*result.skipped}, nn.utils.parameters_to_vector(model.parameters())


def main():
    for name, build in MODELS.items():
        changed = alarms = misses = planted = 0
        for seed in SEEDS:
            changed += not torch.equal(train(build, seed, fl.recover())[1], train(build, seed)[1])
            for factor, bad in POISONS.values():
                skipped = train(build, seed, fl.recover(), factor=factor, bad=bad)[0]
                alarms, misses = alarms + len(skipped - {*bad}), misses + len({*bad} - skipped)
                planted += len(bad)
        report(
            f"recover, on {name}",
            f"{changed} of {len(SEEDS)} healthy runs changed; in poisoned runs, {alarms} good "
            f"batches skipped and {misses} of {planted} bad ones kept",
        )
