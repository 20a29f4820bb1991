"""The testing kit."""

import itertools
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import attrs
import pytest
from hypothesis import Phase, find, given, settings
from kit import EPOCH, STEP, nothing

import fnloop as fl
from fnloop import at, every, testing


def test_the_fake_timer_moves_only_forward_and_only_when_told():
    timer = testing.FakeTimer()
    timer.advance(1.5)
    timer.advance(1)
    assert (timer(), timer()) == (2.5, 2.5)
    with pytest.raises(ValueError, match="at least 0"):
        timer.advance(-1)


def test_a_trace_lists_what_fired_when():
    plan = fl.plan(
        fl.on(EPOCH, nothing, name="end"),
        fl.during(at(3), nullcontext),
        fl.on(fl.Event("unused"), nothing, name="idle"),
    )
    trace = testing.trace(plan, 2, epochs=2, seconds_per_step=0.5)
    assert trace.firings[0] == testing.Firing("end", EPOCH, 2, 1)
    assert (trace.iterations(), trace.epochs("end")) == ([2, 3, 4], [1, 2])
    assert trace.iterations("idle") == []
    assert trace.result.seconds == 2
    assert str(trace).splitlines()[3].split() == [
        "3",
        "2",
        "Events.ITERATION_STARTED",
        "nullcontext",
    ]
    with pytest.raises(KeyError, match="no handler 'ned'"):
        trace.iterations("ned")


def test_a_trace_takes_a_step_and_batches_and_leaves_out_upkeep():
    trace = testing.trace(fl.mean("m", float), ["a", "bcd"], step=len, size=len)
    assert (trace.iterations("m"), trace.result.metrics) == ([1, 2], {"m": 2.5})


def test_a_plan_that_runs_alone_can_be_traced():
    assert testing.trace(fl.alone(fl.on(STEP, nothing)), 2).iterations() == [1, 2]


def divides(n, tick):
    return tick.count % n == 0


@attrs.frozen
class Odd(fl.Filter):
    def __call__(self, tick):
        return tick.count % 2 == 1


class ByIdentity(fl.Filter):
    __call__ = Odd.__call__


class Unhashable(ByIdentity):
    __hash__ = None


class NoBool(Odd):
    def __call__(self, tick):
        return tick.count % 2


class BadUnion(Odd):
    def __or__(self, other):
        return self


class BadInverse(Odd):
    def __invert__(self):
        return self


@pytest.mark.parametrize(
    "lawful", [Odd(), fl.where(lambda t: t.count > 3), ~fl.where(partial(divides, 3)) & every(2)]
)
def test_check_filter_passes_lawful_filters(lawful):
    assert testing.check_filter(lawful, examples=5) is None


@pytest.mark.parametrize(
    ("unlawful", "words"),
    [
        (fl.where(lambda tick, calls=itertools.count(): next(calls) % 3 == 0), "not pure"),  # noqa: B008
        (ByIdentity(), "does not equal its own copy"),
        (~ByIdentity() | at(1), "does not equal its own copy"),
        (Unhashable(), "not hashable"),
        (NoBool(), "not a bool"),
        (BadUnion(), "Leave the operators"),
        (BadInverse(), "not its opposite"),
    ],
)
def test_check_filter_names_the_broken_law(unlawful, words):
    with pytest.raises(AssertionError, match=words):
        testing.check_filter(unlawful)


@given(testing.ticks(max_count=50))
def test_ticks_are_those_of_a_possible_run(tick):
    assert 1 <= tick.epoch_count <= tick.count == tick.now.iteration <= 50
    assert tick.previous.iteration == tick.count - 1
    assert tick.previous.seconds <= tick.now.seconds
    assert tick.previous.samples < tick.now.samples


@pytest.mark.parametrize("word", ["seconds", "samples", "per_epoch", "where", "shift", "~(", "&"])
def test_the_strategies_reach_every_kind_of_filter(word):
    unshrunk = settings(max_examples=2_000, phases=[Phase.generate])
    assert word in repr(find(testing.triggers(), lambda t: word in repr(t), settings=unshrunk))


def test_traces_need_no_hypothesis():
    program = """
import sys
sys.modules["hypothesis"] = None
import fnloop as fl, fnloop.testing as testing
print(testing.trace(fl.plan(), 3).result.iteration)
testing.ticks()
"""
    root = Path(fl.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.stdout == "3\n"
    assert "pip install hypothesis" in done.stderr


def test_a_trace_takes_a_filter_of_the_epochs_length():
    late = fl.where(lambda tick: tick.now.epoch_iteration > tick.now.epoch_length // 2)
    assert testing.trace(fl.on(STEP(late), nothing), 4).iterations() == [3, 4]


def test_the_first_tick_follows_no_samples_rather_than_unknown_ones():
    grew = fl.where(lambda tick: tick.now.samples > tick.previous.samples)
    assert testing.trace(fl.on(STEP(grew), nothing), 2, size=int).iterations() == [1, 2]


def test_tenths_of_a_second_add_up():
    each_second = fl.on(STEP(every(seconds=1)), nothing)
    assert testing.trace(each_second, 30, seconds_per_step=0.1).iterations() == [10, 20, 30]
