"""What a save costs in all, with a long history too; and what loading and resuming cost."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from benchmarks.measuring import in_turns, median, ratio, report, timed
from torch import nn

import fnloop as fl
from fnloop import Events, after, at

EACH = Events.ITERATION_COMPLETED


def layers(count):
    """Four megabytes each."""
    return nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(count)))


def pause_with_history():
    def pause(values):
        marks = []
        with tempfile.TemporaryDirectory() as folder:
            fl.Loop(abs).run(
                range(values // 100 + 8),
                fl.on(EACH, lambda m: fl.Publish({"a": torch.zeros(100)})),
                fl.on(Events.ITERATION_STARTED(after(values // 100)), lambda m: wait(marks)),
                fl.on(EACH(after(values // 100)), lambda m: marks.append(time.perf_counter())),
                fl.checkpoint(folder, {}, resume=False, when=EACH(after(values // 100))),
            )
        return median([b - a for a, b in zip(marks[3::2], marks[4::2], strict=False)])

    def wait(marks):
        marks.append(time.perf_counter())
        time.sleep(0.1)  # The write ends meanwhile.

    seconds = in_turns(3, long=partial(pause, 200_000), short=partial(pause, 20_000))
    figures = f"{ratio(seconds, 'long', 'short'):.1f}x that with 20,000: "
    report("The pause with 200,000 values of history", f"{figures}{median(seconds['long']):.4f} s")


def whole_loss():
    """The time of the steps during which a file is written, less that of as many after them."""
    model, x, steps = layers(100), torch.randn(256, 256), 3000

    def lost(save, plans=lambda folder: ()):
        with tempfile.TemporaryDirectory() as folder:
            marks, pending = [], []
            saves = (steps, 2 * steps)  # The first one allocates, and is not timed.
            fl.Loop(lambda batch: x @ x).run(
                range(4 * steps),
                fl.on(EACH(at(2 * steps, 3 * steps, 4 * steps)), lambda m: marks.append(m.seconds)),
                fl.on(EACH(at(*saves)), lambda m: pending.append(save(f"{folder}/{m.iteration}"))),
                *plans(folder),
            )
            for each in filter(None, pending):
                each.result()
        return (marks[1] - marks[0]) - (marks[2] - marks[1])

    def synced(path):
        with open(path, "wb") as file:
            torch.save(model.state_dict(), file)
            os.fsync(file.fileno())

    def checkpoint(folder):
        when = EACH(at(steps, 2 * steps))
        return [fl.checkpoint(folder, {"model": model}, resume=False, when=when)]

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    seconds = in_turns(
        3,
        fnloop=partial(lost, lambda path: None, checkpoint),
        torch_save=partial(lost, partial(torch.save, model.state_dict())),
        and_fsync=partial(lost, synced),
        async_save=partial(
            lost, lambda path: dcp.async_save(model.state_dict(), checkpoint_id=path)
        ),
        no_save=partial(lost, lambda path: None),
    )
    each = (f"{k} {median(v):.3f} s ({min(v):.2f} to {max(v):.2f})" for k, v in seconds.items())
    report("The whole time lost for a 400 MB save", ", ".join(each))


def loading():
    model = layers(50)
    with tempfile.TemporaryDirectory() as folder:
        fl.Loop(abs).run([1], fl.checkpoint(folder, {"model": model}, resume=False))
        path = fl.latest_checkpoint(folder)
        seconds = in_turns(
            9,
            ours=lambda: timed(lambda: fl.load_checkpoint(path, model)),
            torch=lambda: timed(lambda: model.load_state_dict(torch.load(path)["model"])),
        )
    figures = f"{ratio(seconds, 'ours', 'torch'):.2f}x torch.load and load_state_dict"
    report("load_checkpoint of 200 MB", f"{figures}: {median(seconds['ours']):.3f} s")


RESUMING = """
import os, re, sys, threading, time, torch
def held():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def watch():
    while time.sleep(0.002) or True:
        seen.append(held())
def first_step(batch=None):
    print(max(seen, default=0) - held(), flush=True)
    os._exit(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(30)))
optimizer, seen = torch.optim.Adam(model.parameters()), []
state = {"model": model, "optimizer": optimizer}
threading.Thread(target=watch, daemon=True).start()
if sys.argv[1] == "ours":
    import fnloop as fl
    saving = fl.checkpoint(sys.argv[2], state, resume=True)
    fl.Loop(first_step).run([torch.ones(1000)], saving, epochs=2)
saved = torch.load(sys.argv[3])
for key, each in state.items():
    each.load_state_dict(saved[key])
del saved
first_step()
"""


def resuming():
    model, extra = layers(30), {"ours": [], "by_hand": []}
    optimizer = torch.optim.Adam(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        step = fl.train_step(lambda x: model(x).sum(), model, optimizer)
        state = {"model": model, "optimizer": optimizer}
        fl.Loop(step).run([torch.ones(1000)], fl.checkpoint(folder, state, resume=False))
        path = fl.latest_checkpoint(folder)

        def start(way):
            command = [sys.executable, "-c", RESUMING, way, folder, path]
            return lambda: extra[way].append(int(subprocess.check_output(command)))

        seconds = in_turns(5, **{way: partial(start, way) for way in extra})
        shares = {
            way: max(median(each), 0) / Path(path).stat().st_size for way, each in extra.items()
        }
    figures = (
        f"{ratio(seconds, 'ours', 'by_hand'):.2f}x torch.load's: {median(seconds['ours']):.2f} s"
    )
    report("From a process's start to its resumed step", figures)
    figures = f"{shares['ours']:.2f} of the state; with torch.load {shares['by_hand']:.2f}"
    report("Peak extra memory when resuming 360 MB", figures)


def main():
    pause_with_history()
    loading()
    resuming()
    whole_loss()
