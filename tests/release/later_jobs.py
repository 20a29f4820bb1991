"""Programs with the state that format 2 added. The rules of `jobs.py` hold for them too."""

import json
import math
import pickle
import random
import warnings

import numpy as np
import torch
from distributed.cluster import rank, weights, wrapped
from release.jobs import (
    EPOCH,
    MID_EPOCH,
    STEP,
    Augmented,
    Job,
    data_of,
    forward_of,
    loss_of,
    network,
    uniform,
)
from torch import nn
from torch.utils.data import DataLoader

import fnloop as fl
from fnloop import Events, at, every, probes


class Counting(Augmented):
    """A dataset with a state and a generator of its own."""

    def __init__(self):
        super().__init__()
        self.loads, self.jitter = 0, np.random.default_rng(4)

    def __getitem__(self, index):
        x, y, drawn = super().__getitem__(index)
        self.loads += 1
        return x + self.loads / 1000 + self.jitter.random() / 8, y, drawn

    def state_dict(self):
        return {"loads": self.loads}

    def load_state_dict(self, state):
        self.loads = state["loads"]


class Sum:
    """A listed object whose state differs from rank to rank."""

    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def unlisted(folder, *plans, wrapper=None):
    """Generators, modes, frozen parameters, buffers and metrics that no `state_dict` has."""
    from torchmetrics import MeanMetric

    job, plain, own_head = Job(folder), network(), nn.Linear(3, 3).double()
    nn.init.eye_(own_head.weight), nn.init.zeros_(own_head.bias)
    own_head.register_buffer("queue", torch.zeros(3, dtype=torch.float64), persistent=False)
    model = wrapped(plain, wrapper)
    optimizer = torch.optim.Adam([*model.parameters(), *own_head.parameters()], lr=0.05)
    noise, coin = torch.Generator().manual_seed(5 + rank()), random.Random(6)
    listed, seen = np.random.default_rng(7), Sum()
    meter = MeanMetric(sync_on_compute=False).set_dtype(torch.float64)

    def forward(batch):
        x = batch[0] + uniform(4, generator=noise) * coin.random() * listed.random()
        prediction = own_head(model(x)) + own_head.queue
        own_head.queue = prediction.detach().mean(0) / 4
        loss = nn.functional.cross_entropy(prediction, batch[1])
        meter.update(loss.detach())
        seen.total += float(x.sum())
        return loss

    def freeze(moment):
        plain[1].eval()
        own_head.bias.requires_grad_(False)

    def step(batch):
        optimizer.zero_grad()
        (loss := forward(batch)).backward()
        optimizer.step()
        return loss.detach()

    state = {"model": model, "head": own_head, "optimizer": optimizer}
    state |= {"meter": meter, "listed": listed, "seen": seen}
    loop = fl.Loop(step).using(
        fl.mean("loss", lambda loss: loss),
        fl.on(Events.EPOCH_STARTED(at(2)), freeze),
        fl.log(EPOCH, job.sinks, probes.metrics()),
        fl.fingerprint(folder, {"head": own_head}, when=every(2)),
    )
    order = torch.Generator().manual_seed(8 + rank())
    data = DataLoader(Counting(), 12, shuffle=True, generator=order)
    result = job.run(loop, data, state, plans, epochs=4)
    return job.outcome(
        result,
        weights=[weights(model), weights(own_head)],
        others=[meter.compute(), seen.total, data.dataset.loads],
    )


def rolled_back(folder, *plans):
    """An adapter that has been rolled back once, and will be again, with a second plan."""
    job, model = Job(folder), network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.9)
    rows = [*DataLoader(Augmented(120), 6, generator=torch.Generator())]
    for number, (x, _, drawn) in enumerate(rows, 1):
        x.copy_(uniform(6, 4, generator=torch.Generator().manual_seed(number)))
        x.mul_(math.nan if number in (7, 15) else 1), drawn.fill_(number)
    config = {"lr": 0.1, "data": {"name": "rows", "hub_token": "not-a-real-token"}}
    often = {"when": STEP(every(4)), "config": config}
    loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer)).using(
        fl.mean("loss", loss_of),
        fl.recover(),
        fl.skip_batches(2, 18),
        fl.checkpoint(folder / "optimizer", {"optimizer": optimizer}, resume=True, **often),
        fl.log(STEP, job.sinks, probes.metrics()),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The run went back")
        result = job.run(loop, rows, {"model": fl.trainable(model)}, plans, epochs=1)
    job.journal.clear()  # How often an iteration is repeated is no part of what a run means.
    rollbacks = [each.skipped for each in result.rollbacks]
    return job.outcome(result, weights=weights(model), skipped=result.skipped, rollbacks=rollbacks)


ALONE = {
    "unlisted": (unlisted, {}, MID_EPOCH),
    "unlisted-epoch-end": (unlisted, {}, EPOCH(at(2))),
    "rolled-back": (rolled_back, {}, MID_EPOCH),
}
ON_TWO_RANKS = {"ddp-unlisted": (unlisted, {"wrapper": "ddp"}, MID_EPOCH)}


def continued(folder, begin=False):
    """Pickle a suspended run's result, or describe that pickle and go on from it."""
    job, path = Job(folder), folder / f"result-{rank()}.pickle"
    noise = torch.Generator().manual_seed(rank())
    torch.manual_seed(rank()), random.seed(rank()), np.random.seed(rank())  # noqa: NPY002 - the global one

    def step(batch):
        total = batch[0].sum() + uniform(generator=noise)
        return fl.Supervised(total, batch[0][:1], batch[1][:1])

    latest = fl.fold("latest", STEP, None, lambda state, moment: (moment.output, moment.clock))
    loop = fl.Loop(step, timer=int).using(
        fl.on(Events.ITERATION_STARTED, job.see),
        fl.mean("loss", loss_of),
        fl.smoothed("smooth", loss_of),
        fl.collect("losses", loss_of),
        fl.early_stop("loss", mode="min", patience=9),
        fl.skip_batches(2),
        latest,
    )
    data = data_of("loader", 6 if torch.distributed.is_initialized() else 12)
    if begin:
        pause = fl.on(STEP(at(6)), lambda moment: fl.Suspend())
        return path.write_bytes(pickle.dumps(loop.run(data, pause, epochs=3)))

    def described(result):
        output, clock = result.state(latest)
        job.journal.append([result.status.name, result.reason, type(output).__name__, *clock[:4]])
        shown = (result.metrics, result.results, result.history)
        return [*map(dict, shown), result.skipped, output.loss]

    start = pickle.loads(path.read_bytes())
    numbers = [described(start), described(loop.run(data, epochs=3, start=start))]
    outcome = {"journal": job.journal, "numbers": numbers}
    return json.loads(json.dumps(outcome, default=lambda array: array.tolist()))


def fingerprinted(folder, other_at=None):
    """Whole numbers only, so that the digests are the same on every processor."""
    model = nn.Linear(2, 2, bias=False).requires_grad_(False)
    model.weight.zero_()

    def step(batch):
        return model.weight.add_(batch + (batch == other_at) + rank()).sum()

    fl.Loop(step).run(range(1, 7), fl.fingerprint(folder, {"model": model}))
