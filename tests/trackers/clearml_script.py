"""A user's script that reports to a ClearML server. Each start needs a process of its own."""

import os
import signal
import sys
import warnings

import numpy as np
import psutil

import fnloop as fl
from fnloop import Events, probes, sinks
from fnloop._logging import writer_thread
from fnloop._process import deadlines

OPTIONS = {
    "auto_connect_frameworks": {"detect_repository": False},
    "auto_resource_monitoring": False,
}


def records(moment):
    grey = np.full((8, 8, 3), moment.iteration * 20, np.uint8)
    return [probes.Scalar("loss", moment.iteration), probes.Image("grey", grey)]


def train(steps, task_id=None, own_task=False, then=None):
    """Log and save at each step, and suspend after `steps`. Gives the steps that it took."""
    from clearml import Task

    task = Task.init("tests", "run", reuse_last_task_id=False, **OPTIONS) if own_task else None
    tracker, step, taken = sinks.ClearML("tests", "run", **OPTIONS), Events.ITERATION_COMPLETED, []
    fl.Loop(lambda n: taken.append(n) or (then and then(n))).run(
        range(1, 13),
        *([] if task_id else [fl.log(step, tracker, records)]),
        fl.checkpoint(
            fl.ClearMLStore(task_id or tracker), {}, resume=True, when=step, unsaved=[taken]
        ),
        fl.on(step(fl.at(steps)), lambda moment: fl.Suspend()),
    )
    if task:
        task.close()
    return taken


def names():
    return fl.ClearMLStore(sinks.ClearML("tests", "run")).names()


def killed_at_step_5():
    def then(n):
        if n == 1:  # Whatever is left to the client's reporting process will never arrive.
            [reporter] = psutil.Process().children()
            reporter.suspend()
        if n == 5:
            os.killpg(0, signal.SIGKILL)

    train(12, then=then)


def start(environment, results, fn, keywords):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    warnings.simplefilter("ignore", fl.LoopWarning)
    try:
        results.put(fn(**keywords))
    except Exception as error:
        results.put(error)


def signalled_at_step_3():
    def then(n):
        if n == 3:
            print("Step 3", flush=True)
            sys.stdin.readline()
            signal.raise_signal(signal.SIGTERM)

    deadlines.SECONDS_AFTER_A_SIGNAL = deadlines.SECONDS_TO_CLEAN_UP = 0.5
    writer_thread.SECONDS_TO_FLUSH = writer_thread.SECONDS_TO_RECOVER = 0.5
    train(12, then=then)


if __name__ == "__main__":
    signalled_at_step_3()
