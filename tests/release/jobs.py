"""Programs that a release began and the present code carries on. They use public names only.

Like a user's programs, they must stay as they are: to pin more, add a job.

All arithmetic is in float64, and all draws are uniform ones, which every build of torch makes
alike. Each job gives an outcome: a `journal` of what happened, to be matched exactly, and `numbers`
that another processor may round otherwise.
"""

import copy
import io
import json
import pickle
import random
from contextlib import nullcontext

import attrs
import numpy as np
import torch
import torch.distributed as dist
from distributed.cluster import rank, weights, wrapped
from release.detaching import as_a_lambda
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, DistributedSampler

import fnloop as fl
from fnloop import Events, at, every, probes, sinks

STEP, EPOCH = Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED
PING = fl.Event[int]("ping")
SCORES = {1: 1.0, 2: 2.0, 3: 1.5, 4: 1.2, 5: 0.5}
"""By epoch. The best comes before the checkpoint, and patience runs out after it."""


def uniform(*shape, generator=None):
    return torch.rand(shape, dtype=torch.float64, generator=generator)


def draws():
    return [uniform().item(), random.random(), np.random.rand()]  # noqa: NPY002 - the global one


class Augmented:
    """Each sample carries its index and its draws, for the journal."""

    def __init__(self, size=46):
        self.x = uniform(size, 4, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x, drawn = self.x[index], draws()
        noise = (drawn[0] + drawn[1] + drawn[2]) / 8
        return x + noise, x[:3].argmax(), torch.tensor([index, *drawn], dtype=torch.float64)


class Dropout(nn.Module):
    """torch's own draws other masks where it is built with MKL."""

    p = 0.25

    def forward(self, x):
        return x * (uniform(*x.shape) > self.p) if self.training else x


def network():
    layers = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), Dropout(), nn.Linear(4, 3)
    model, generator = nn.Sequential(*layers).double(), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data = uniform(*parameter.shape, generator=generator) - 0.3
    return model


def forward_of(model):
    forward = fl.supervised(model, nn.functional.cross_entropy)
    return lambda batch: forward(batch[:2])


def loss_of(out):
    return out.loss


def pair_of(out):
    return out.prediction, out.target


class Total:
    """A metric without a `state_dict`."""

    def reset(self):
        self.seen = []

    def update(self, prediction, target):
        self.seen.append(prediction.sum())

    def compute(self):
        return sum(self.seen)


@attrs.frozen
class Noting:
    """A user's own sink, which counts its records in its notes."""

    told: dict = attrs.field(eq=False)

    def open(self, context):
        self.told.update(notes=context.notes)
        context.notes.setdefault("count", "0")
        return NotingWriter(context.notes)


@attrs.frozen
class NotingWriter:
    client: dict

    def write(self, entries):
        count = int(self.client["count"]) + sum(len(entry.records) for entry in entries)
        self.client["count"] = str(count)

    def close(self, outcome):
        self.client["outcome"] = outcome


class ByPublicName(pickle.Unpickler):
    """A pickled sink need not load in a later release, so the job finds its classes itself."""

    def find_class(self, module, name):
        public = module.startswith("fnloop.") and hasattr(probes, name)
        return getattr(probes, name) if public else super().find_class(module, name)


class Job:
    def __init__(self, folder):
        self.folder, self.journal, self.steps, self.told = folder, [], 0, {}
        self.memory = sinks.Memory()
        if (kept := folder / "memory.pickle").exists():
            self.memory = ByPublicName(io.BytesIO(kept.read_bytes())).load()
        self.sinks = [
            sinks.JsonLines(folder / "log.jsonl"),
            sinks.TensorBoard(folder / "board"),
            self.memory,
            Noting(self.told),
        ]

    def timer(self):
        return self.steps / 4

    def see(self, moment):
        self.steps += 1
        batches = moment.batch if isinstance(moment.batch, fl.Group) else [moment.batch]
        self.journal.append([moment.iteration, [batch[2].tolist() for batch in batches], draws()])

    def noting(self, what, reply=None):
        def note(moment):
            self.journal.append([moment.iteration, what])
            return reply

        return note

    def run(self, loop, data, state, plans, epochs):
        torch.manual_seed(rank())
        random.seed(rank())
        np.random.seed(rank())  # noqa: NPY002 - the global one
        saving = fl.checkpoint(self.folder, state, resume=True, keep=1)
        seeing = fl.on(Events.ITERATION_STARTED, self.see)
        try:
            return loop.run(data, seeing, saving, *plans, epochs=epochs)
        finally:
            if rank() == 0:
                (self.folder / "memory.pickle").write_bytes(pickle.dumps(self.memory))

    def outcome(self, result, **more):
        self.journal.append([result.status.name, result.reason, *result.clock[:4], draws()])
        numbers = {
            "samples": result.samples,
            "metrics": dict(result.metrics),
            "results": dict(result.results),
            "history": dict(result.history),
            "logged": self.logged() if rank() == 0 else None,
        }
        outcome = {"journal": self.journal, "numbers": numbers | more}
        return json.loads(json.dumps(outcome, default=lambda array: array.tolist()))

    def logged(self):
        rows = [json.loads(line) for line in (self.folder / "log.jsonl").read_text().splitlines()]
        board = EventAccumulator(str(self.folder / "board"), {"tensors": 0}).Reload()
        return {
            "runs": len({row["run"] for row in rows}),
            "JsonLines": by_tag((row["step"], row["tag"], row["value"]) for row in rows),
            "Memory": by_tag((step, *record) for step, record in self.memory.records),
            "TensorBoard": {
                tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in board.Tensors(tag)]
                for tag in board.Tags()["tensors"]
                if not tag.startswith(("fnloop/", "_hparams_"))
            },
            "own": self.told["notes"]["count"],
        }


def by_tag(rows):
    curves = {}
    for step, tag, value in rows:
        curves.setdefault(tag, []).append((step, value))
    return curves


def data_of(kind, size):
    if kind == "loader":
        return fl.loader(Augmented(), size, shuffle=True, seed=3)
    if dist.is_initialized():
        return DataLoader(Augmented(), size, sampler=DistributedSampler(Augmented()))
    return DataLoader(Augmented(), size, shuffle=True)


def watching(job):
    """Handlers that fire otherwise if the run forgets what has occurred, or who has detached."""

    def once(moment):
        return job.noting("function", fl.Detach())(moment)

    triggers = {
        "seconds": STEP(every(seconds=1.75)),
        "samples": STEP(every(samples=80)),
        "per epoch": STEP(fl.per_epoch(at(3))),
        "ping": PING(every(2)),
        "ping in its epoch": PING(fl.per_epoch(at(2))),
        "improved": fl.improved("score", mode="min"),
        "improved again": fl.improved("score", mode="max")(at(2)),
        "third loss": fl.published("loss")(at(3)),
        "any metric": fl.published()(every(25)),
        "started": Events.STARTED,
    }
    return fl.plan(
        *(fl.on(when, job.noting(name), name=f"on {name}") for name, when in triggers.items()),
        fl.on(STEP(every(3)), lambda moment: fl.Emit(PING, moment.iteration)),
        fl.on(STEP, once),
        fl.on(STEP, job.noting("named", fl.Detach()), name="named"),
        # These two have one label, and only the second detaches.
        fl.on(EPOCH, as_a_lambda(job.noting("first lambda"))),
        fl.on(STEP, as_a_lambda(job.noting("second lambda", fl.Detach()))),
    )


def everything(folder, *plans, data="loader", wrapper=None):
    """Every shipped plan that has state, in epochs of four iterations."""
    from torchmetrics.classification import MulticlassAccuracy

    job, plain, size = Job(folder), network(), 6 if wrapper else 12
    average, model = wrapped(copy.deepcopy(plain), wrapper), wrapped(plain, wrapper)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.95)
    steps = lr_scheduler.StepLR(optimizer, 3, 0.8)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    state = {"model": model, "average": average, "optimizer": optimizer}
    state |= {"decay": decay, "steps": steps, "plateau": plateau}
    scale, changed = [1.0], []

    def forward(batch):
        return forward_of(model)((batch[0] * scale[0], batch[1]))

    def drop_more():
        plain[3].p = 0.4

    accuracy = MulticlassAccuracy(3, average="micro")
    scores = fl.plan(fl.mean("loss", loss_of), fl.metric("accuracy", accuracy, pair_of))
    evaluator = fl.Loop(forward_of(average)).using(scores)
    validation = fl.loader(Augmented(8), 4)
    clocks = fl.fold("clocks", STEP(every(4)), (fl.Clock(),), lambda kept, m: (*kept, m.clock))
    # On an epoch's last step, rank 0's running value would clash with the final one of all ranks.
    often = STEP(fl.per_epoch(fl.before(4))) if wrapper else STEP
    step = fl.train_step(forward, model, optimizer, scheduler=decay, clip_norm=1.0)
    loop = fl.Loop(step, timer=job.timer).using(
        scores,
        fl.smoothed("smooth", loss_of, decay=0.8),
        fl.smoothed("window", loss_of, window=3),
        fl.plan() if wrapper else fl.metric("total", Total(), pair_of),
        fl.collect("losses", loss_of),
        fl.derived("perplexity", "loss", np.exp),
        fl.throughput(),
        fl.ema(model, average, decay=0.7),
        fl.evaluate("val", evaluator, validation, model=average, when=STEP(at(8)) | EPOCH),
        fl.on(EPOCH, lambda m: fl.Publish({"score": SCORES[m.epoch]}), publishes="score"),
        fl.early_stop("score", mode="min", patience=3),
        fl.keep_best(folder, {"model": model}, "score", mode="min", keep=2),
        fl.schedule(steps, EPOCH),
        # These two act between the checkpoint and the epoch's end, on what came before it.
        fl.schedule(plateau, STEP(fl.per_epoch(at(4))), "score"),
        fl.schedule_value(
            "scale",
            lambda clock: 1 + clock.epoch / 8,
            lambda value: scale.__setitem__(0, value),
            when=Events.EPOCH_STARTED,
        ),
        fl.since(Events.EPOCH_STARTED(at(2)), drop_more),
        fl.since(STEP(every(2) & fl.before(5) | at(3)), lambda: changed.append("lambda")),
        fl.since(STEP(at(5)), lambda: changed.append("named"), name="change"),
        fl.since(STEP(at(12)), lambda: changed.append("later"), name="later"),
        clocks,
        watching(job),
        fl.log(often, job.sinks, probes.metrics("loss", "smooth", "window", "val", "throughput")),
        # The releases logged the next step's rate, as the probe still does inside a function.
        fl.log(
            STEP,
            job.sinks,
            lambda m: probes.optimizer(optimizer)(m),
            probes.hyperparameters({"a": 1}),
        ),
    )
    result = job.run(loop, data_of(data, size), state, plans, epochs=5)
    fl.load_checkpoint(fl.best_checkpoint(folder), {"model": (best := network())})
    return job.outcome(
        result,
        weights=[weights(model), weights(average), weights(best)],
        best=sorted(path.name for path in folder.glob("best-*.pt")),
        changed=changed,
        seconds=result.seconds,
        clocks=[clock._asdict() for clock in result.state(clocks)],
    )


def one_call(folder, *plans):
    """The trainer, on groups of batches."""
    job, model = Job(folder), network()
    average = swa_utils.AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loop = fl.trainer(
        fl.train_step(forward_of(model), model, optimizer),
        forward_of(model),
        {"val": fl.loader(Augmented(8), 4)},
        model=model,
        optimizer=optimizer,
        metrics=fl.mean("loss", loss_of),
        eval_metrics=fl.mean("loss", loss_of),
        to=job.sinks,
    ).using(fl.ema(model, average))
    state = {"model": model, "optimizer": optimizer, "average": average}
    result = job.run(loop, fl.grouped(data_of("loader", 4), 3), state, plans, epochs=4)
    # The average's rule divides in float32, and its count is what a resumption could lose.
    return job.outcome(result, weights=weights(model), averaged=average.n_averaged)


class Tally:
    """A user's own state, for a named scope."""

    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def by_hand(folder, *plans):
    """Scaled gradients that wait for every third iteration, and a parameter group added later."""
    job, model = Job(folder), network()
    optimizer = torch.optim.SGD(model[4].parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    tally = fl.scope(lambda moment: nullcontext(Tally()), name="tally")

    def step(batch, clock):
        out = forward_of(model)(batch)
        scaler.scale(out.loss).backward()
        if clock.iteration % 3 == 0:
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        return out.loss.detach()

    def count(moment):
        moment.resource(tally).count += 1

    def unfreeze():
        optimizer.add_param_group({"params": [*model[0].parameters()], "lr": 0.05})

    loop = fl.Loop.with_clock(step).using(
        fl.mean("loss", lambda loss: loss),
        fl.since(Events.EPOCH_STARTED(at(2)), unfreeze),
        tally,
        fl.on(STEP, count),
        fl.log(STEP, job.sinks, probes.metrics()),
    )
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    result = job.run(loop, data_of("plain", 12), state, plans, epochs=4)
    scale, count = scaler.get_scale(), result.resource(tally).count
    return job.outcome(result, weights=weights(model), scale=scale, count=count)


MID_EPOCH = STEP(at(10))
ALONE = {
    "loader": (everything, {}, MID_EPOCH),
    "replay": (everything, {"data": "plain"}, MID_EPOCH),
    "last-batch": (everything, {"data": "plain"}, STEP(at(8))),
    "epoch-end": (everything, {}, EPOCH(at(2))),
    "failed": (everything, {}, MID_EPOCH),
    "trainer": (one_call, {}, MID_EPOCH),
    "by-hand": (by_hand, {}, MID_EPOCH),
}
"""Each run's job, its options, and where the release suspended it."""
ON_TWO_RANKS = {
    "ddp": (everything, {"wrapper": "ddp"}, MID_EPOCH),
    "ddp-replay": (everything, {"wrapper": "ddp", "data": "plain"}, MID_EPOCH),
    "fsdp": (everything, {"wrapper": "fsdp"}, MID_EPOCH),
}


def run(name, folder, suspend=False, fail=False):
    from release import later_jobs

    job, options, when = (ALONE | ON_TWO_RANKS | later_jobs.ALONE | later_jobs.ON_TWO_RANKS)[name]
    plans = [fl.on(when, lambda moment: fl.Suspend())] if suspend else []
    if fail:
        plans.append(fl.on(Events.ITERATION_STARTED(at(12)), lambda moment: 1 / 0))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, several take longer over such small tensors.
    try:
        return job(folder, *plans, **options)
    finally:
        torch.set_num_threads(threads)
