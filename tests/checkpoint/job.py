"""A noisy training job that can be interrupted in many ways. Tests import it."""

import argparse
import fcntl
import itertools
import math
import multiprocessing
import os
import pty
import random
import signal
import termios
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from models import forward_of, noisy, samples
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import Events, every, probes, sinks

X, Y = samples(46)


class Augmented(Dataset):
    def __init__(self, pause=0):
        self.pause = pause

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        time.sleep(self.pause)
        noise = torch.randn(4) + random.random() + np.random.rand()  # noqa: NPY002 - the global one
        return X[index] + 0.1 * noise, Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in torch.randperm(len(X)).tolist())


class Counted:
    """Data with a state of its own, a generator of its own, and no length."""

    def __init__(self):
        self.passes = self.position = 0
        self.chance = np.random.default_rng(1)

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            rows = slice(self.position * 4 + self.passes, self.position * 4 + self.passes + 4)
            yield X[rows] + self.chance.random(), Y[rows]
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 8, **options)


DATA = {
    "plain": lambda: DataLoader(TensorDataset(X, Y), 8, shuffle=True),
    "generator": lambda: DataLoader(
        Augmented(), 8, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "stream": lambda: DataLoader(Stream(), 8),
    "grouped": lambda: fl.grouped(DataLoader(Augmented(), 4, shuffle=True), 5),
    "grouped stream": lambda: fl.grouped(DataLoader(Stream(), 4), 5),
    "epochwise": lambda: fl.epochwise(
        lambda epoch: fl.loader(TensorDataset(X + torch.rand(1), Y), 6 + 2 * epoch, shuffle=True)
    ),
    "counted": Counted,
    "stateful": lambda: stateful(Augmented(), shuffle=True),
    "grouped stateful": lambda: fl.grouped(stateful(Augmented(), shuffle=True), 4),
    "loader": lambda: fl.loader(Augmented(), 8, shuffle=True),
    "grouped loader": lambda: fl.grouped(fl.loader(Augmented(), 4, shuffle=True), 5),
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Augmented(), 8, shuffle=True, num_workers=2),
    "slow workers": lambda: DataLoader(Augmented(0.02), 8, shuffle=True, num_workers=2),
    "slow loader": lambda: fl.grouped(
        fl.loader(Augmented(0.02), 4, shuffle=True, num_workers=1), 2
    ),
    "persistent loader": lambda: fl.loader(
        Augmented(), 8, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "stateful workers": lambda: stateful(TensorDataset(X, Y), shuffle=True, num_workers=2),
}


class Job:
    def __init__(self, data="plain", *, validation=None):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002 - the global one
        self.model = model = noisy()
        self.optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: np.cos(n / 99))
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.data = (DATA | WITH_WORKERS)[data]()
        forward = forward_of(model)
        scores = fl.plan(
            fl.mean("loss", lambda out: out.loss),
            fl.metric("accuracy", MulticlassAccuracy(3), lambda out: (out.prediction, out.target)),
        )
        self.step = fl.train_step(forward, model, self.optimizer, scheduler=self.scheduler)
        self.evaluator = fl.Loop(forward).using(scores)
        self.loop = fl.Loop(self.step).using(
            scores,
            fl.smoothed("smooth", lambda out: out.loss),
            fl.evaluate("val", self.evaluator, validation or [(X, Y)], model=model),
        )

    def outcome(self, result):
        history = {name: [*map(tuple, points)] for name, points in result.history.items()}
        chance = torch.rand(1), random.random(), float(np.random.rand())  # noqa: NPY002
        state = [self.model.state_dict(), self.optimizer.state_dict()["state"]]
        return [state, history, dict(result.metrics), result.iteration, chance]


def poisoned(module, bad, factor=math.nan, skipped=()):
    """For `during`: spoils the batches with these numbers, whichever iterations they are."""

    def poison(moment):
        number, left_out = 0, {*skipped, *(n for each in moment.rollbacks for n in each.skipped)}
        for _ in range(moment.iteration):
            number = next(n for n in itertools.count(number + 1) if n not in left_out)
        scale = factor if number in bad else 1
        return module.register_forward_hook(lambda module, inputs, output: output * scale)

    return poison


def launched(folder, arguments):
    """As the main function of a process, which leads a group of its own."""
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1), os.dup2(output, 2)
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", default="plain")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--every", type=int)
    parser.add_argument("--keep", type=int, default=2)
    parser.add_argument("--at", type=int, help="the iteration to be interrupted in")
    parser.add_argument("--signal", default="SIGKILL", type=lambda name: signal.Signals[name])
    parser.add_argument("--group", action="store_true")
    parser.add_argument("--bad", type=int, nargs="+", help="batches whose loss is NaN")
    parser.add_argument("--where", default="backward")
    run(parser.parse_args(arguments, argparse.Namespace(folder=folder)))


def run(options):
    torch.set_num_threads(1)
    slow = DataLoader(Augmented(0.01), 8, num_workers=2) if options.data == "slow workers" else None
    job, folder = Job(options.data, validation=slow), options.folder

    def interrupt(*_):
        if options.signal == signal.SIGKILL:  # Only after the write under way, to be repeatable.
            while any(folder.glob(".*.partial")) or not any(folder.glob("iteration-*")):
                time.sleep(0.01)
        if options.group:
            os.killpg(0, options.signal)
            time.sleep(0.3)
        else:
            os.kill(os.getpid(), options.signal)

    def in_backward(moment):
        return job.model[0].weight.register_hook(interrupt)

    def soon(moment):
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.03)

    @contextmanager
    def closing(moment):
        with ExitStack() as stack:
            stack.callback(print, "closed", flush=True)
            print("running", flush=True)
            yield

    when = Events.EPOCH_COMPLETED
    if options.every:
        when = Events.ITERATION_COMPLETED(every(options.every))
    plans = [
        fl.checkpoint(
            folder, job.state, resume=True, when=when, keep=options.keep, signals=[signal.SIGUSR1]
        ),
        fl.keep_best(folder, {"model": job.model}, "val/loss", mode="min", keep=2),
        fl.log(Events.ITERATION_COMPLETED, sinks.TensorBoard(folder), probes.metrics()),
        fl.scope(closing),
    ]
    if options.bad:
        plans += [fl.during(fl.always, poisoned(job.model[0], options.bad)), fl.recover(factor=99)]
    if options.at and options.where == "backward":
        plans.append(fl.during(fl.at(options.at), in_backward))
    elif options.at and options.where == "fetch":
        plans.append(fl.on(Events.ITERATION_COMPLETED(fl.at(options.at)), soon))
    elif options.at:
        job.evaluator.attach(fl.on(Events.ITERATION_COMPLETED(fl.at(options.at)), interrupt))
    result = job.loop.run(job.data, *plans, epochs=options.epochs)
    torch.save(job.outcome(result)[:4], folder / "outcome.pt")


def printing_until_signalled(folder, signals, hang_up):
    """It runs in a terminal of its own, and each step prints."""
    os.setsid()
    signal.signal(signal.SIGHUP, hang_up)
    terminal, inside = pty.openpty()
    fcntl.ioctl(inside, termios.TIOCSCTTY)
    os.dup2(inside, 1), os.dup2(inside, 2)

    def step(number):
        if number == 3 and signals is None:
            os.close(terminal)
        for each in signals if number == 3 and signals else ():
            signal.raise_signal(each)
        if hang_up is signal.SIG_DFL:
            os.write(1, b"a step\n")

    fl.Loop(step).run(range(1, 10), fl.checkpoint(folder, {}, resume=True))
