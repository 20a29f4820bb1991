"""How memory and time grow with the length of a run and the size of a plan."""

import gc
import itertools
import tempfile
import time
import warnings
from functools import partial

import psutil
import torch
from benchmarks.measuring import in_turns, median, ratio, report, timed
from torch import nn

import fnloop as fl
from fnloop import Events, after, every, probes, sinks

EACH = Events.ITERATION_COMPLETED


def memory():
    held = []
    with tempfile.TemporaryDirectory() as folder:
        fl.Loop(float).run(
            range(10_000_000),
            fl.smoothed("loss", lambda out: out),
            fl.log(EACH, sinks.TensorBoard(folder), probes.metrics()),
            fl.on(EACH(every(10**6)), lambda m: held.append(psutil.Process().memory_info().rss)),
        )
    growth = (held[-1] - held[0]) / 1e6
    report("Memory over 10 million logged iterations", f"{growth:+.1f} MB after the first million")


def handlers(n, sink):
    return [fl.on(EACH(every(1 + i % 7)), lambda m: None) for i in range(n)]


def metrics(n, sink):
    means = [fl.mean(f"m{i}", lambda out: out) for i in range(n)]
    return [*means, fl.log(EACH, sink, probes.metrics())]


def watched_metrics(n, sink):
    """Each reads the run's state, between the changes that the others make."""
    counters = [fl.fold(f"m{i}", EACH, 0, lambda count, m: count + 1) for i in range(n)]
    return [fl.plan(c, fl.on(EACH, lambda m: m.state(counters[0]))) for c in counters]


def parameters(n, sink):
    model = nn.ParameterList(torch.ones(100) for _ in range(n))
    return [fl.log(EACH(every(10)), sink, probes.weights(model))]


def growth():
    makers = (handlers, metrics, watched_metrics, parameters)
    for make, collects in itertools.product(makers, (True, False)):

        def run(n, make=make, collects=collects):
            with tempfile.TemporaryDirectory() as folder:
                plans = make(n, sinks.TensorBoard(folder))
                gc.enable() if collects else gc.disable()
                seconds = timed(lambda: fl.Loop(float).run(range(50), *plans))
                gc.enable()
                return seconds

        seconds = in_turns(3, **{f"{n:,}": partial(run, n) for n in (10, 100, 1000, 10_000)})
        steps = (f"{ratio(seconds, b, a):.1f}x from {a}" for a, b in itertools.pairwise(seconds))
        work = f"Ten times the {make.__name__.replace('_', ' ')}"
        report(work if collects else "  without the garbage collector", ", ".join(steps))


def attaching():
    def rounds(count, look):
        loop, handles = fl.Loop(float), []
        visitor = fl.on(EACH, lambda m: handles.pop().close())
        inviting = fl.on(Events.ITERATION_STARTED, lambda m: handles.append(loop.attach(visitor)))
        loop.run(range(count), inviting, fl.on(EACH(every(2_000) & after(300_000)), look))

    warnings.filterwarnings("ignore", ".*cannot fire")  # The fresh runs have the same plan.
    seconds, marks = {"short": [], "long": []}, []

    def take_a_turn(moment):
        """After each stretch of the long run, a fresh run of as many rounds."""
        if marks:
            seconds["long"].append(time.perf_counter() - marks.pop())
            seconds["short"].append(timed(lambda: rounds(2_000, print)))
        marks.append(time.perf_counter())

    rounds(350_000, take_a_turn)
    each = f"{median(seconds['long']) / 2_000 * 1e6:.0f} us"
    figures = f"{ratio(seconds, 'long', 'short'):.2f}x that in a fresh run: {each}"
    report("Attaching and closing, after 300,000 rounds", figures)


def main():
    growth()
    attaching()
    memory()
