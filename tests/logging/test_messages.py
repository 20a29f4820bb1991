"""Errors and warnings of logging that no other test meets. Each names a remedy."""

import threading

import pytest
from kit import EPOCH, STEP, refused, run, warned
from models import linear

import fnloop as fl
from fnloop import probes, sinks
from fnloop._logging import writer_thread


def logging_uncounted_samples():
    log = fl.log(STEP, sinks.Memory(), probes.output(float), axis="samples")
    inner = fl.Loop(float, size=lambda batch: 1).using(log)
    run(1, fl.evaluate("val", inner, [1.0], model=linear()))


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (lambda: fl.log(STEP, sinks.Memory(), 3), TypeError, "For example: "),
        (
            lambda: fl.log(STEP, sinks.Memory(), probes.metrics(), axis="steps"),
            ValueError,
            'Use axis="epochs"',
        ),
        (
            lambda: fl.log(EPOCH, sinks.Memory(), probes.output(float)),
            TypeError,
            "Log it on Events.ITERATION_COMPLETED",
        ),
        (logging_uncounted_samples, ValueError, "Give that loop fl.count_samples()"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_call(mistake, kind, remedy):
    with refused(kind, remedy):
        mistake()


def test_an_unknown_name_lists_the_known_ones():
    memory = sinks.Memory()
    run(1, fl.log(STEP, memory, probes.output(float)))
    with refused(KeyError, "These were: ['output']"):
        memory.curve("loss")
    with refused(KeyError, "There are: ['mean']"):
        run(1, fl.mean("mean", float), fl.on(EPOCH, lambda moment: moment.metrics["loss"]))


class NoWriter:
    def open(self, context):
        return None


class SlowToClose:
    def __init__(self):
        self.client = self.release = threading.Event()

    def open(self, context):
        return self

    def write(self, entries):
        pass

    def close(self, outcome):
        self.release.wait(60)


def test_a_sink_that_opens_no_writer():
    with refused(TypeError, "must return a writer, with write(entries) and close(outcome)"):
        run(1, sinks.connect(NoWriter()))


def test_a_sink_that_is_slow_to_close(monkeypatch):
    monkeypatch.setattr(writer_thread, "SECONDS_TO_RECOVER", 0.01)
    sink = SlowToClose()
    with warned("slow to close, and does so in the background. If its run stays open, end it"):
        run(1, sinks.connect(sink))
    sink.release.set()
