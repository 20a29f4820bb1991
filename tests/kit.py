"""Small pieces that many tests share."""

from contextlib import contextmanager
from re import escape

import pytest

import fnloop as fl
from fnloop import Events

STEP = Events.ITERATION_COMPLETED
EPOCH = Events.EPOCH_COMPLETED
BOUNDS = Events.STARTED | Events.EPOCH_STARTED | EPOCH | Events.COMPLETED | Events.FAILED
EVERYTHING = BOUNDS | Events.ITERATION_STARTED | STEP


def echo(batch):
    return batch


def nothing(moment):
    return None


def run(data, *plans, **limits):
    """Run a step that returns its batch. A number n stands for the batches 1 to n."""
    return fl.Loop(echo).run(range(1, data + 1) if type(data) is int else data, *plans, **limits)


def say(log, word, when=STEP, **options):
    return fl.on(when, lambda moment: log.append(word), **options)


def record(log, when=STEP, what=lambda moment: moment.iteration, **options):
    return fl.on(when, lambda moment: log.append(what(moment)), **options)


def story(log, when=BOUNDS):
    return record(log, when, lambda moment: f"{moment.event.name} {moment.iteration}")


def reply(when, command, **options):
    return fl.on(when, lambda moment: command, **options)


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def publishing(name, values, when=STEP):
    return fl.on(when, lambda m: fl.Publish({name: values[m.iteration - 1]}), publishes=name)


def logged(log, label):
    """A factory for `scope` or `during` that logs its opening and closing."""

    @contextmanager
    def factory(moment):
        log.append(f"open {label}")
        try:
            yield label
        finally:
            log.append(f"close {label}")

    return factory


class Stream:
    """Data that can be read again, but has no length."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def refused(kind, remedy):
    return pytest.raises(kind, match=escape(remedy))


def warned(remedy):
    return pytest.warns(fl.LoopWarning, match=escape(remedy))
