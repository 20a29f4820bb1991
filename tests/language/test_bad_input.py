"""Each mistake gets an error that says what was wrong and shows the corrected call."""

import math
from contextlib import nullcontext

import attrs
import pytest
from kit import EPOCH, STEP, echo, nothing, run

import fnloop as fl
from fnloop import Events, every


def generator(moment):
    yield


async def coroutine(moment): ...


@attrs.define
class Unfrozen(fl.Filter):
    def __call__(self, tick):
        return True


WRONG_TYPES = [
    (lambda: every(0.5), "got 0.5. For example: every(10), or every(seconds=0.5)"),
    (lambda: every(True), "whole number"),
    (lambda: every(), "exactly one period"),
    (lambda: every(2, seconds=1), "exactly one period"),
    (lambda: every(seconds="1"), "every(seconds=60)"),
    (lambda: fl.at([1, 2]), "at(*counts)"),
    (lambda: fl.per_epoch(2), "every(2) or at(2)"),
    (lambda: fl.where(lambda: True), "function of (tick)"),
    (lambda: every(2) | EPOCH, "A filter goes inside its event"),
    (lambda: every(2) & echo, "where(...)"),
    (lambda: STEP(every=10), "Write Events.ITERATION_COMPLETED(every(10))."),
    (lambda: STEP(every(2), before=9), "before(9)"),
    (lambda: EPOCH(once=3), "Events.EPOCH_COMPLETED(at(3))"),
    (lambda: STEP(every=2, after=4), "(every(2) & after(4))"),
    (lambda: STEP(event_filter=echo), "where(predicate)"),
    (lambda: STEP(seconds=5), "every(seconds=5)"),
    (lambda: STEP(), "every(10)"),
    (lambda: STEP(10), "every(10) or at(10)"),
    (lambda: STEP(Unfrozen()), "Make its class frozen"),
    (lambda: STEP & EPOCH, "inside the event"),
    (lambda: STEP | every(2), "Events.ITERATION_COMPLETED(every(2))"),
    (lambda: fl.on(every(2), nothing), "Events.ITERATION_COMPLETED(every(2))"),
    (lambda: fl.on("epoch", nothing), "Events.EPOCH_COMPLETED"),
    (lambda: fl.on(STEP, lambda: None), "takes (). For example: fl.on("),
    (lambda: fl.on(STEP)(lambda engine, extra: None), "takes (engine, extra)"),
    (lambda: fl.on(STEP, "x" * 99), "function of (moment), got a str"),
    (lambda: fl.on(STEP, coroutine), "Drop `async`"),
    (lambda: fl.on(STEP, generator), "fl.scope"),
    (lambda: fl.on(STEP, nothing, stage=1), "stage=fl.Stage.REPORT"),
    (lambda: fl.on(STEP, nothing, publishes=[1]), 'publishes="score"'),
    (lambda: fl.fold("n", STEP, 0, echo), "(state, moment)"),
    (lambda: fl.fold("n", STEP, 0, max, reset=every(2)), "reset must be an event"),
    (lambda: fl.fold("n", STEP, 0, max, publish=True), "publish=lambda state"),
    (lambda: fl.scope(nullcontext()), "context manager itself"),
    (lambda: fl.scope(generator), "@contextlib.contextmanager"),
    (lambda: fl.scope(echo, key=("a", [])), "key must be hashable"),
    (lambda: fl.during(EPOCH, echo), "fl.during(every(100)"),
    (lambda: run(1, fl.scope(echo)), "nullcontext(value)"),
    (lambda: fl.plan(nothing), "fl.on(Events.EPOCH_COMPLETED, nothing)"),
    (lambda: fl.Loop(echo).using(nothing), "got the function nothing"),
    (lambda: fl.Loop(echo).attach(EPOCH, nothing), "fl.on(Events.EPOCH_COMPLETED, handler)"),
    (lambda: run(1, fl.progress), "fl.progress()"),
    (lambda: run(1, fl.on(STEP)), "all its arguments"),
    (lambda: run(1, [fl.plan()]), "*plans"),
    (lambda: run(1, 10), "epochs=10"),
    (lambda: run(1, None), "Plans come from"),
    (lambda: fl.plan() + fl.plan(), "fl.plan(a, b)"),
    (lambda: fl.Publish(0.5), 'Publish({"score": 0.9})'),
    (lambda: fl.Emit(EPOCH), "an Event of your own"),
    (lambda: fl.Suspend(3), 'fl.Suspend("time is up")'),
    (lambda: run(1, fl.on(STEP, fl.Stop)), "lambda moment: fl.Stop("),
    (lambda: fl.Loop(lambda engine, batch: 0), "with_clock"),
    (lambda: fl.Loop.with_clock(echo), "(batch, clock)"),
    (lambda: fl.Loop(echo, size=32), "size=lambda batch"),
    (lambda: fl.Loop(echo, timer=echo), "timer=time.monotonic"),
    (lambda: run(generator), "Call it"),
    (lambda: run("text"), "iterable of batches"),
    (lambda: run(1, iterations=1e3), "iterations=10"),
    (lambda: run(1, start=3), "start=result"),
    (lambda: run(1, parent=1), "parent=moment"),
]
WRONG_VALUES = [
    (lambda: every(0), "at least 1, got 0. For example: every(10)"),
    (lambda: every(seconds=0), "above 0"),
    (lambda: every(seconds=math.inf), "finite"),
    (lambda: every(samples=0), "every(samples=1000)"),
    (lambda: fl.at(0), "at least 1"),
    (lambda: fl.after(-1), "at least 0"),
    (lambda: fl.between(5, 4), "at least 5"),
    (lambda: fl.geometric(1, 1), "above 1"),
    (lambda: fl.Event(""), "non-empty"),
    (lambda: fl.published(""), "non-empty"),
    (lambda: fl.on(STEP, nothing, name=""), "non-empty"),
    (lambda: fl.scope(echo, name=""), "non-empty"),
    (lambda: fl.improved("x", mode="maximize"), 'mode="max"'),
    (lambda: run([]), "no batches"),
    (lambda: run(1, epochs=0), "epochs=10"),
    (lambda: run(1, epoch_length=0), "epoch_length=1000"),
    (lambda: run(1, epochs=2, until_stopped=True), "Drop until_stopped"),
]


@pytest.mark.parametrize(
    ("kind", "mistake", "words"),
    [(TypeError, *row) for row in WRONG_TYPES] + [(ValueError, *row) for row in WRONG_VALUES],
)
def test_the_error_shows_the_remedy(kind, mistake, words):
    with pytest.raises(kind) as caught:
        mistake()
    assert words in str(caught.value)


def test_a_misspelt_event_does_not_exist():
    with pytest.raises(AttributeError, match="EPOCH_COMPLETE"):
        _ = Events.EPOCH_COMPLETE
