import itertools
import sys
import weakref
from contextlib import nullcontext
from functools import partial, wraps

import pytest
import torch
from kit import EPOCH, STEP, Stream, echo, nothing, record, reply, run, say, story
from torch.utils.data import DataLoader, DistributedSampler

import fnloop as fl
from fnloop import Events, Status, at, every


@pytest.mark.parametrize(
    ("limits", "iteration", "epoch_ends", "reason"),
    [
        ({}, 3, [3], "epochs=1"),
        ({"epochs": 2}, 6, [3, 6], "epochs=2"),
        ({"iterations": 5}, 5, [3], "iterations=5"),
        ({"iterations": 6}, 6, [3, 6], "iterations=6"),
        ({"samples": 4}, 4, [3], "samples=4"),
        ({"samples": 3}, 3, [3], "samples=3"),
        ({"epochs": 2, "iterations": 7, "samples": 8}, 6, [3, 6], "epochs=2"),
        ({"epochs": 2, "iterations": 2, "samples": 8}, 2, [], "iterations=2"),
        ({"epochs": 2, "epoch_length": 2}, 4, [2, 4], "epochs=2"),
        ({"iterations": 10, "epoch_length": 5}, 10, [5, 10], "iterations=10"),
    ],
)
def test_a_run_ends_at_the_first_limit_reached(limits, iteration, epoch_ends, reason):
    log = []
    result = run(3, record(log, EPOCH | Events.COMPLETED), **limits)
    assert log == [*epoch_ends, iteration]
    assert (result.status, result.reason) == (Status.FINISHED, f"reached the limit of {reason}")


def test_until_stopped_has_no_limit():
    log = []
    stop = reply(EPOCH(at(50)), fl.Stop())
    limits = record(log, Events.STARTED, lambda m: m.limits)
    assert run(2, stop, limits, until_stopped=True).iteration == 100
    assert log == [fl.Limits()]


@pytest.mark.parametrize("limit", [{"iterations": 3}, {"samples": 3}])
def test_no_batch_is_fetched_beyond_a_limit(limit):
    stream = itertools.count(1)
    run(stream, **limit)
    assert next(stream) == 4


def test_an_epoch_of_unknown_length_is_cut_short_even_at_its_last_batch():
    log = []
    run(Stream([1, 2]), story(log), iterations=2, epochs=9)
    assert log == ["STARTED 0", "EPOCH_STARTED 0", "COMPLETED 2"]


class Growing:
    def set_epoch(self, epoch):
        self.length = epoch + 1

    def __iter__(self):
        return iter(range(self.length))


def test_epochs_may_differ_in_length():
    log = []
    run(Growing(), record(log, EPOCH, lambda m: (m.epoch_iteration, m.epoch_length)), epochs=3)
    assert log == [(1, None), (2, None), (3, None)]


def test_set_epoch_reaches_a_loaders_sampler():
    log = []
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    loader = DataLoader(range(4), sampler=sampler)
    run(loader, record(log, Events.EPOCH_STARTED, lambda m: sampler.epoch), epochs=3)
    assert log == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "batches"), [([1, 2, 3], [1, 2, 3, 1, 2, 3]), (itertools.count(1), [1, 2, 3, 4, 5, 6])]
)
def test_epoch_length_cuts_one_continuing_stream(data, batches):
    log = []
    run(data, record(log, STEP, lambda m: (m.batch, m.epoch)), epochs=3, epoch_length=2)
    assert log == list(zip(batches, [1, 1, 2, 2, 3, 3], strict=True))


@pytest.mark.parametrize("cut", [None, 2])
@pytest.mark.parametrize("data", [[], iter([]), Stream([])])
def test_no_batches_is_an_error(data, cut):
    with pytest.raises(ValueError, match="no batches"):
        run(data, iterations=5, epoch_length=cut)


def test_a_generator_cannot_serve_two_epochs():
    data = (n for n in range(3))
    with pytest.raises(ValueError, match=r"only once.*list\(data\).*epoch_length="):
        run(data, epochs=2)
    assert run(data).iteration == 3


@pytest.mark.parametrize("limits", [{"iterations": 100}, {"epochs": 3, "epoch_length": 4}])
def test_a_generator_that_runs_out_ends_the_run_and_says_why(limits):
    with pytest.warns(fl.LoopWarning, match="ran out after 10") as caught:
        result = run((n for n in range(10)), **limits)
    assert (result.iteration, result.status) == (10, Status.EXHAUSTED)
    assert "ran out" in result.reason
    assert [warning.filename for warning in caught] == [run.__code__.co_filename]


@pytest.mark.parametrize("cut", [None, 2])
def test_data_that_only_looks_rereadable_cannot_hang_a_run(cut):
    with pytest.warns(fl.LoopWarning, match="ran out after 3"):
        assert run(Stream(iter([1, 2, 3])), until_stopped=True, epoch_length=cut).iteration == 3


def test_every_run_starts_clean():
    count = fl.fold("count", STEP, 0, lambda n, m: n + 1, publish=echo)
    loop = fl.Loop(echo).using(count)
    assert [loop.run([1, 2]).history["count"] for _ in range(2)] == [((2, 2, 1),)] * 2


def test_using_makes_a_new_loop_without_the_attachments():
    log = []
    own, more = say(log, "own"), say(log, "more")
    loop = fl.Loop(echo, size=lambda batch: 5, timer=lambda: 1.0).using(own)
    loop.attach(say(log, "attached"))
    other = loop.using(more)
    assert other.run([1]).clock[-2:] == (0, 5)
    assert log == ["own", "more"]
    assert (loop.plan, other.plan, other.step) == (own, fl.plan(own, more), echo)
    assert repr(other) == "<Loop around echo, 2 parts>"
    with pytest.raises(AttributeError):
        loop.step = abs


def test_with_clock_hands_the_step_its_clock():
    log = []
    loop = fl.Loop.with_clock(lambda batch, clock: (batch, *clock[:3]))
    loop.run(["a"], record(log, STEP, lambda m: m.output), epochs=2)
    assert log == [("a", 1, 1, 1), ("a", 2, 2, 1)]


def test_a_loop_runs_once_at_a_time():
    loop = fl.Loop(echo)
    with pytest.raises(RuntimeError, match="already running"):
        loop.run([1], fl.on(STEP, lambda m: loop.run([1]), name="again"))
    assert loop.run([1], fl.on(STEP, nothing, name="again")).iteration == 1


def test_any_callable_is_a_handler():
    class Recorder:
        def __init__(self):
            self.log = []

        def note(self, moment, word="method"):
            self.log.append((word, moment.iteration))

    recorder = Recorder()

    @wraps(Recorder.note)
    def decorated(moment):
        recorder.note(moment, "decorated")

    handlers = (recorder.note, partial(recorder.note, word="partial"), decorated)
    run(4, *(fl.on(STEP(every(2)), handler) for handler in handlers))
    assert recorder.log == [(w, n) for n in (2, 4) for w in ("method", "partial", "decorated")]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "plan",
    [
        fl.plan(),
        fl.on(STEP | Events.ITERATION_STARTED(at(1)), nothing),
        fl.mean("loss", echo),
        fl.during(at(1), lambda m: nullcontext()),
        fl.observe(lambda m: nullcontext(nothing)),
    ],
)
def test_nothing_of_an_output_is_held_when_the_next_step_starts(plan, grouped):
    outputs, alive = [], []

    def step(batch):
        alive.append(sum(output() is not None for output in outputs))
        loss = torch.ones((), requires_grad=True) * 2
        outputs.append(weakref.ref(loss))
        if grouped:
            batch.report([loss], loss)
        return loss

    fl.Loop(step).run((fl.Group([n]) if grouped else n for n in range(3)), plan)
    assert alive == [0, 0, 0]


@pytest.mark.parametrize("plan", [fl.plan(), fl.on(STEP(at(1)) | EPOCH, nothing)])
def test_a_step_with_nothing_due_calls_no_function(plan):
    def calls(steps):
        events, earlier = [], sys.getprofile()
        sys.setprofile(lambda frame, event, arg: events.append(frame.f_code.co_filename))
        try:
            fl.Loop(int).run(range(steps), plan)
        finally:
            sys.setprofile(earlier)
        return sum("fnloop" in filename for filename in events)

    calls(1)  # Fills the caches.
    assert calls(5_000) == calls(10) > 0
