"""Small runs that the trackers' tests share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image

import fnloop as fl
from fnloop import Events, probes, sinks

ROOT = Path(__file__).parents[2]
HALVES = [(step, step / 2) for step in range(1, 7)]


def train(sink, *plans, steps=6, **keywords):
    """Log `loss` at each step. Gives the tracker's client and its name for the run."""
    link = sinks.connect(sink)
    log = fl.log(Events.ITERATION_COMPLETED, sink, probes.output(lambda out: {"loss": out}))
    result = fl.Loop(lambda n: n / 2).run(range(1, steps + 1), link, log, *plans, **keywords)
    return link.client(result), link.run_id(result)


def at_step(step, fn):
    return fl.on(Events.ITERATION_COMPLETED(fl.at(step)), lambda moment: fn())


def logging(sink, *records, step=1):
    return fl.log(Events.ITERATION_COMPLETED(fl.at(step)), sink, lambda moment: records)


def curve(stored, tag="loss"):
    return [(step, record.value) for step, record in stored if record.tag == tag]


def pixels(file):
    return np.array(PIL.Image.open(file).convert("RGB"))


def python(script, **variables):
    """What a script prints in a new process."""
    environment = os.environ | variables | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


TABLE = probes.Table("samples", ["prompt", "score"], [["<b>a</b>", 0.5], ["b", None]])
