"""The digits, with the smoothed loss and the rate logged on every step, a bar, and validation."""

import os
import pty
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np
import torch
from benchmarks.measuring import in_turns, median, ratio, report, timed
from benchmarks.peers import lightning, quiet_trainer
from ignite import engine, handlers, metrics
from models import curves
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import fnloop as fl
from fnloop import Events, probes, sinks
from fnloop.demo import digits

DIGITS = digits()


class Job:
    def __init__(self, epochs=40, width=128, depth=1):
        self.epochs = epochs
        self.train, self.val = (
            [*zip(x.flatten(1).split(32), y.split(32), strict=True)]
            for x, y in (each.tensors for each in DIGITS)
        )
        torch.manual_seed(0)
        hidden = [m for _ in range(depth - 1) for m in (nn.Linear(width, width), nn.ReLU())]
        self.model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, batch):
        x, y = batch
        self.optimizer.zero_grad()
        loss = cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss

    def accuracy(self):
        self.model.eval()
        with torch.no_grad():
            hits = sum((self.model(x).argmax(1) == y).sum().item() for x, y in self.val)
        self.model.train()
        return hits / sum(len(y) for _, y in self.val)


def bare(job, folder):
    """It trains and validates, and reports nothing."""
    for _ in range(job.epochs):
        for batch in job.train:
            job.step(batch)
        job.accuracy()


def by_hand(job, folder):
    smooth, step = None, 0
    with SummaryWriter(folder) as writer, tqdm(total=job.epochs * len(job.train)) as bar:
        for _ in range(job.epochs):
            for batch in job.train:
                loss, step = job.step(batch).item(), step + 1
                smooth = loss if smooth is None else 0.98 * smooth + 0.02 * loss
                writer.add_scalar("loss", smooth, step)
                writer.add_scalar("lr", job.optimizer.param_groups[0]["lr"], step)
                bar.update()
            writer.add_scalar("val/accuracy", job.accuracy(), step)


def ours(job, folder):
    """Around the very step that the bare loop takes."""
    around(job, folder, job.step, lambda loss: loss)


def ours_with_train_step(job, folder):
    step = fl.train_step(fl.supervised(job.model, cross_entropy), job.model, job.optimizer)
    around(job, folder, step, lambda out: out.loss)


def around(job, folder, step, loss):
    evaluator = fl.Loop(lambda batch: job.model(batch[0]).argmax(1) == batch[1])
    board = sinks.TensorBoard(folder)
    fl.Loop(step).run(
        job.train,
        fl.smoothed("loss", loss),
        fl.evaluate(
            "val", evaluator.using(fl.mean("accuracy", lambda hits: hits)), job.val, model=job.model
        ),
        fl.log(
            Events.ITERATION_COMPLETED, board, probes.metrics(), probes.optimizer(job.optimizer)
        ),
        fl.progress("loss"),
        epochs=job.epochs,
    )


def ignites(job, folder):
    trainer = engine.create_supervised_trainer(job.model, job.optimizer, cross_entropy)
    evaluator = engine.create_supervised_evaluator(job.model, {"accuracy": metrics.Accuracy()})
    metrics.RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
    handlers.ProgressBar().attach(trainer, ["loss"])
    trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, lambda: evaluator.run(job.val))
    each, done = engine.Events.ITERATION_COMPLETED, engine.Events.COMPLETED
    with handlers.TensorboardLogger(folder) as board:
        board.attach_output_handler(trainer, each, tag="train", metric_names=["loss"])
        board.attach_opt_params_handler(trainer, each, optimizer=job.optimizer)
        axis = handlers.global_step_from_engine(trainer)
        board.attach_output_handler(
            evaluator, done, tag="val", metric_names="all", global_step_transform=axis
        )
        trainer.run(job.train, max_epochs=job.epochs)


class Batches:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def lightnings(job, folder):
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.smooth = job.model, None

        def training_step(self, batch):
            loss = cross_entropy(self.model(batch[0]), batch[1])
            value = loss.item()
            self.smooth = value if self.smooth is None else 0.98 * self.smooth + 0.02 * value
            self.log("loss", self.smooth, prog_bar=True)
            self.log("lr", job.optimizer.param_groups[0]["lr"])
            return loss

        def validation_step(self, batch):
            hits = self.model(batch[0]).argmax(1) == batch[1]
            self.log("val/accuracy", hits.float().mean(), batch_size=len(hits))

        def configure_optimizers(self):
            return job.optimizer

    quiet_trainer(
        max_epochs=job.epochs,
        logger=lightning.pytorch.loggers.TensorBoardLogger(folder, "", "", default_hp_metric=False),
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_model_summary=False,
    ).fit(Net(), Batches(job.train), Batches(job.val))


@contextmanager
def on_a_terminal():
    """So that every bar is really drawn."""
    ours, theirs = pty.openpty()
    drain = subprocess.Popen(
        ["cat"], stdin=ours, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.close(ours)
    with open(theirs, "w") as terminal, redirect_stderr(terminal), redirect_stdout(terminal):
        try:
            yield
        finally:
            terminal.flush()
            drain.kill()
            drain.wait()


def seconds_of(way, **shape):
    job = Job(**shape)
    with tempfile.TemporaryDirectory() as folder:
        with on_a_terminal():
            seconds = timed(lambda: way(job, folder))
        if way is not bare:
            points = sorted(len(each) for tag, each in curves(folder).items() if tag != "epoch")
            if points != [job.epochs, *[job.epochs * len(job.train)] * 2]:
                sys.exit(f"{way.__name__} lost points: {points}")
    return seconds


def compare(work, rounds, others, **shape):
    ways = {way.__name__: lambda way=way: seconds_of(way, **shape) for way in (bare, *others)}
    seconds = in_turns(rounds, **ways)
    job = Job(**shape)
    step = median(seconds["bare"]) / (job.epochs * len(job.train))
    each = ", ".join(f"{name} {ratio(seconds, name, 'bare'):.2f}x" for name in [*ways][1:])
    report(work, f"{each} a bare loop of {step * 1e3:.3g} ms a step")


def guarded(model):
    """The least that keeps the modes and the random states."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()  # noqa: NPY002 - the global one
    model.eval()
    torch.default_generator.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002 - as above
    torch.set_rng_state(states[0]), random.setstate(states[1]), np.random.set_state(states[2])  # noqa: NPY002 - as above
    model.train()


def evaluation_cost(count=300):
    job, loop = Job(), fl.Loop(float)
    scorer = loop.using(fl.mean("accuracy", lambda out: out))
    scoring = fl.evaluate("val", scorer, [1], model=job.model)
    outer, inner, alone = (engine.Engine(lambda engine, batch: batch) for _ in range(3))
    outer.add_event_handler(engine.Events.EPOCH_COMPLETED, lambda: inner.run([1]))
    plain = fl.Loop(float)
    seconds = in_turns(
        15,
        nested=lambda: lambda: outer.run([1], max_epochs=count),
        alone=lambda: lambda: alone.run([1], max_epochs=count),
        empty=lambda: lambda: [plain.run([1]) for _ in range(count)],
        guard=lambda: lambda: [guarded(job.model) for _ in range(count)],
        ours=lambda: lambda: loop.run([1], scoring, epochs=count),
        without=lambda: lambda: loop.run([1], epochs=count),
        step=lambda: lambda: [job.step(job.train[0]) for _ in range(count)],
    )
    seconds["cost"] = [a - b for a, b in zip(seconds["ours"], seconds["without"], strict=True)]
    cost, steps = median(seconds["cost"]) / count, ratio(seconds, "cost", "step")
    report("An evaluation's fixed cost", f"{cost * 1e3:.2f} ms, or {steps:.1f} of the job's steps")
    seconds["ignite"] = [a - b for a, b in zip(seconds["nested"], seconds["alone"], strict=True)]
    times = {name: ratio(seconds, name, "ignite") for name in ("cost", "guard", "empty")}
    figures = "{cost:.1f}x; a guard by hand {guard:.1f}x, and an empty run {empty:.1f}x"
    report("  against ignite's nested run", figures.format(**times))


def main():
    evaluation_cost()
    quick = (ours, ours_with_train_step, by_hand, ignites)
    compare("The standard job", 15, quick)
    compare("  in fewer rounds, as it is slow", 3, [lightnings])
    compare("The same with a larger net", 7, (*quick, lightnings), epochs=1, width=1536, depth=4)
