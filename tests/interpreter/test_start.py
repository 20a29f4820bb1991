"""Carrying a run on with `start=`."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from kit import EPOCH, STEP, echo, logged, publishing, record, reply, run, story
from torch.utils.data import DataLoader

import fnloop as fl
from fnloop import Events, Status, Suspend, at, every
from fnloop.testing import trace


def pause(iteration):
    return reply(STEP(at(iteration)), Suspend())


def test_a_higher_limit_continues_a_finished_run():
    log = []
    first = run(3, story(log), iterations=2)
    run(3, story(log), record(log, STEP, lambda m: m.batch), iterations=4, start=first)
    assert log[2:] == ["COMPLETED 2", 3, "EPOCH_COMPLETED 3", "EPOCH_STARTED 3", 1, "COMPLETED 4"]


@pytest.mark.parametrize(
    ("first", "epochs", "why"),
    [(reply(STEP, fl.Stop("enough")), 9, r"stopped for good \(enough\)"), (fl.plan(), 1, "higher")],
)
def test_a_run_that_is_over_takes_no_step_and_says_why(first, epochs, why):
    log, result = [], run(3, first)
    with pytest.warns(fl.LoopWarning, match=why):
        assert run(3, story(log), epochs=epochs, start=result) is result
    assert log == []


def test_a_run_cut_short_can_finish_its_epoch():
    assert run(3, start=run(3, iterations=1)).iteration == 3


def test_scopes_open_again_but_started_does_not_fire():
    log = []
    plan = fl.plan(fl.scope(logged(log, "s")), story(log, Events.STARTED))
    run(3, plan, start=run(3, plan, pause(1)))
    assert log == ["open s", "STARTED 0", "close s", "open s", "close s"]


class Notebook:
    def __init__(self):
        self.lines = []

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


@pytest.mark.parametrize(("name", "lines"), [("notes", [1, 2, 3]), (None, [3])])
def test_one_result_can_start_several_runs(name, lines):
    notes = fl.scope(lambda m: nullcontext(Notebook()), name=name)
    seen = fl.fold("seen", STEP, [], lambda s, m: s.append(m.batch) or s)
    write = fl.on(STEP, lambda m: m.resource(notes).lines.append(m.batch))
    plan = fl.plan(notes, seen, write, publishing("x", [1, 2, 3]))
    first = run(3, plan, pause(2))
    for _ in range(2):
        result = run(3, plan, start=first)
        assert (result.resource(notes).lines, result.state(seen)) == (lines, [1, 2, 3])
        assert len(result.history["x"]) == 3


def test_saved_state_survives_a_run_without_its_plan():
    notes = fl.scope(lambda m: nullcontext(Notebook()), name="notes")
    count = fl.fold("count", STEP, 0, lambda n, m: m.resource(notes).lines.append(n) or n + 1)
    second = run(1, epochs=2, start=run(1, notes, count))
    assert run(1, notes, count, epochs=3, start=second).resource(notes).lines == [0, 1]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("iteration", [1, 3, 4])
def test_the_order_and_all_random_numbers_are_those_of_an_unbroken_run(iteration, private):
    def step(batch):
        log.append((batch.tolist(), random.random(), np.random.rand(), torch.rand(1).item()))  # noqa: NPY002

    def fresh(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)  # noqa: NPY002
        generator = torch.Generator().manual_seed(seed) if private else None
        return DataLoader(range(6), batch_size=2, shuffle=True, generator=generator)

    log, loop = [], fl.Loop(step)
    loop.run(fresh(0), epochs=3)
    first = loop.run(fresh(0), pause(iteration), epochs=3)
    loop.run(fresh(1), epochs=3, start=first)
    assert log[9:] == log[:9]


def test_the_data_is_told_its_epoch_again():
    class Data(list):
        def set_epoch(self, epoch):
            self[:] = [epoch * 10, epoch * 10 + 1]

    log = []
    first = run(Data([0]), pause(3), epochs=3)
    run(Data([0]), record(log, STEP, lambda m: m.batch), epochs=3, start=first)
    assert log == [11, 20, 21]


@pytest.mark.parametrize("same", [False, True])
def test_a_generator_goes_on_or_is_replayed(same):
    log, data = [], iter(range(4))
    first = run(data, pause(2))
    run(data if same else iter(range(4)), record(log, STEP, lambda m: m.batch), start=first)
    assert log == [2, 3]


@pytest.mark.parametrize("earlier", [list, iter])
def test_a_new_epoch_reads_a_new_generator_from_its_start(earlier):
    log = []
    run(iter("abc"), record(log, STEP, lambda m: m.batch), epochs=2, start=run(earlier([1, 2])))
    assert log == ["a", "b", "c"]


def test_data_that_is_too_short_to_replay_is_refused():
    with pytest.raises(ValueError, match=r"taken 3 batches.*only 2"):
        run(2, start=run(5, pause(3)))


def test_an_epoch_events_count_stays_the_epoch_after_an_empty_epoch():
    with pytest.warns(fl.LoopWarning, match="ran out"):
        first = run(iter(range(2)), epochs=3, epoch_length=2)
    assert (first.status, first.epoch) == (Status.EXHAUSTED, 2)
    log = []
    run(2, record(log, EPOCH(at(3)), lambda m: m.epoch), epochs=4, start=first)
    assert log == [3]


def test_improved_remembers_its_best_and_its_clock():
    better = fl.improved("x", mode="max")
    plan = fl.plan(
        publishing("x", [1, 2, 3, 5, 4, 6, 7, 8]),
        fl.on(better, echo, name="all"),
        fl.on(better(every(seconds=4)), echo, name="timed"),
    )
    rest = trace(plan, 8, start=trace(fl.plan(plan, pause(4)), 8).result)
    assert (rest.iterations("all"), rest.iterations("timed")) == ([6, 7, 8], [8])


def until(log, word, last):
    """All of these handlers have one label."""
    return fl.on(STEP, lambda m: log.append(word) or (fl.Detach() if m.iteration == last else None))


@pytest.mark.parametrize("closed_ends", [1, 9])
def test_detach_is_remembered_for_the_right_handler_as_attachments_change(closed_ends):
    log, loop = [], fl.Loop(echo)
    closed = loop.attach(until(log, "closed", closed_ends))
    loop.attach(until(log, "stays", 9), until(log, "done", 1))
    change = fl.on(STEP(at(1)), lambda m: closed.close() or loop.attach(until(log, "late", 2)))
    first = loop.run(range(4), change, pause(2))
    log.clear()
    loop.run(range(4), start=loop.run(range(4), pause(3), start=first))
    assert log == ["stays", "stays"]


def test_seconds_carry_on():
    assert trace(fl.plan(), 5, start=trace(pause(2), 5).result).result.seconds == 5


def test_a_generator_can_finish_the_epoch_under_way_but_serve_no_further_one():
    first = run(3, pause(4), epochs=2)
    with pytest.raises(ValueError, match="only once"):
        run(iter(range(3)), epochs=3, start=first)
    assert run(iter(range(3)), epochs=2, start=first).iteration == 6
