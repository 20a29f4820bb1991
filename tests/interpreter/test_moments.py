import math
from contextlib import nullcontext

import pytest
import torch
from kit import EPOCH, EVERYTHING, STEP, echo, publishing, record, reply, run

import fnloop as fl
from fnloop import Clock, Events, at
from fnloop.testing import FakeTimer, trace


def test_each_event_has_its_kind_of_moment_and_its_clock():
    moments = []
    trace(record(moments, EVERYTHING, echo), ["a"], step=str.upper, epochs=2)
    assert [(m.event, type(m), m.clock) for m in moments] == [
        (Events.STARTED, fl.Moment, Clock(0, 0, 0, None, 0)),
        (Events.EPOCH_STARTED, fl.Moment, Clock(0, 1, 0, 1, 0)),
        (Events.ITERATION_STARTED, fl.BeforeStep, Clock(1, 1, 1, 1, 0)),
        (STEP, fl.AfterStep, Clock(1, 1, 1, 1, 1)),
        (EPOCH, fl.Moment, Clock(1, 1, 1, 1, 1)),
        (Events.EPOCH_STARTED, fl.Moment, Clock(1, 2, 0, 1, 1)),
        (Events.ITERATION_STARTED, fl.BeforeStep, Clock(2, 2, 1, 1, 1)),
        (STEP, fl.AfterStep, Clock(2, 2, 1, 1, 2)),
        (EPOCH, fl.Moment, Clock(2, 2, 1, 1, 2)),
        (Events.COMPLETED, fl.Moment, Clock(2, 2, 1, 1, 2)),
    ]
    assert all(m.clock == tuple(getattr(m, name) for name in Clock._fields) for m in moments)
    assert (moments[2].batch, moments[3].batch, moments[3].output) == ("a", "a", "A")
    assert repr(moments[3]) == "<Events.ITERATION_COMPLETED at iteration 1, epoch 1>"


def test_seconds_count_from_the_runs_start():
    timer, log = FakeTimer(), []
    timer.advance(100)
    loop = fl.Loop(timer.advance, timer=timer)
    assert loop.run([2, 3], record(log, STEP, lambda m: m.seconds)).seconds == 5
    assert log == [2, 5]


def test_a_moment_knows_its_setting():
    moments, data = [], [1]
    inner = fl.on(STEP, lambda m: run(1, record(moments, STEP, echo), parent=m) and None)
    run(data, record(moments, STEP, echo), inner, iterations=1, epochs=4)
    outer, nested = moments
    assert (outer.limits, outer.rank, outer.world_size) == (fl.Limits(4, 1), 0, 1)
    assert outer.data is data
    assert outer.parent is None
    assert nested.parent is outer


def test_a_moment_shows_earlier_handlers_work_and_never_changes():
    moments = []
    total = fl.fold("total", STEP, 0, lambda n, m: n + m.output)
    watch = record(moments, STEP, echo)
    run(2, watch, total, publishing("x", [10, 20]), watch)
    seen = [(m.state(total), dict(m.metrics)) for m in moments]
    assert seen == [(0, {}), (1, {"x": 10}), (1, {"x": 10}), (3, {"x": 20})]
    with pytest.raises(AttributeError):
        moments[0].iteration = 5
    with pytest.raises(TypeError):
        moments[1].metrics["x"] = 5


@pytest.mark.parametrize("count", [3, 150])
def test_among_many_folds_each_moment_keeps_its_own_version(count):
    moments = []
    folds = [fl.fold(f"n{i}", STEP, 0, lambda n, m: n + 1, publish=float) for i in range(count)]
    run(3, *(fl.plan(fold, record(moments, what=echo)) for fold in folds))
    assert len(moments) == 3 * count
    for number, moment in enumerate(moments):
        earlier, place = divmod(number, count)
        expected = [earlier + (index <= place) for index in range(count)]
        assert [moment.state(fold) for fold in folds] == expected
        assert [moment.metrics.get(fold.name, 0) for fold in folds] == expected


def test_values_flatten_and_only_what_is_no_number_stays_in_results():
    moments = []
    values = {"f1": {"cat": 0.5}, "v": torch.tensor([1, 2]), "n": 3, "m": torch.eye(2), "s": "hi"}
    result = run(1, reply(STEP, fl.Publish(values)), record(moments, STEP, echo))
    for view in (moments[0], result):
        assert view.metrics == {"f1/cat": 0.5, "v/0": 1, "v/1": 2, "n": 3}
        assert {type(value) for value in view.metrics.values()} == {float}
        assert list(view.results) == ["m", "s"]
        assert torch.equal(view.results["m"], torch.eye(2))
    assert list(result.history) == list(result.metrics)


def test_a_value_on_another_device_is_not_read_unless_asked_for():
    # A meta tensor has no value, so any read would raise.
    value, names = torch.zeros((), device="meta"), []
    listen = record(names, fl.published("x"), lambda m: (m.name, "x" in m.metrics))
    run(1, reply(STEP, fl.Publish({"x": value})), listen)
    assert names == [("x", True)]


def total(**options):
    return fl.fold("total", options.pop("when", STEP), 0, add, publish=echo, **options)


def add(state, moment):
    return state + moment.iteration


def test_a_folds_value_is_running_until_the_epoch_or_the_run_ends():
    log = []
    watch = record(log, STEP | EPOCH, lambda m: (m.metrics["total"], "total" in m.running))
    result = run(2, total(reset=Events.EPOCH_STARTED), watch, iterations=3)
    assert log == [(1, True), (3, True), (3, False), (3, True)]
    assert result.history["total"] == ((3, 2, 1), (3, 3, 2))


def test_a_folds_value_is_final_once_at_the_last_epochs_end():
    assert run(2, total()).history["total"] == ((3, 2, 1),)


def test_a_fold_on_another_event_is_final_at_once():
    history = run(2, total(when=Events.EPOCH_STARTED), epochs=2).history
    assert history["total"] == ((0, 0, 1), (2, 2, 2))


def test_a_reset_comes_before_the_fold_and_after_the_final_value():
    assert run(4, total(reset=STEP(at(3)))).metrics["total"] == 7
    assert [p.value for p in run(2, total(reset=EPOCH), epochs=2).history["total"]] == [3, 7]


def test_a_fold_that_changes_its_state_in_place_cannot_reach_the_next_run():
    seen = fl.fold("seen", STEP, [], lambda s, m: s.append(m.batch) or s, reset=STEP(at(3)))
    assert [run(n, seen).state(seen) for n in (4, 3)] == [[3, 4], [3]]
    assert seen.initial == []


def test_published_and_improved_see_final_values_only():
    log = []
    run(2, total(), record(log, fl.published("total"), lambda m: m.value), epochs=2)
    assert log == [3, 10]


@pytest.mark.parametrize(("mode", "iterations"), [("min", [2, 4]), ("max", [2, 6])])
def test_improved_needs_a_strictly_better_number(mode, iterations):
    log = []
    values = publishing("x", [math.nan, 5, 5, 4, math.nan, 6])
    result = run(6, values, record(log, fl.improved("x", mode=mode)))
    assert log == iterations
    assert result.best("x", mode=mode).iteration == iterations[-1]


def test_published_counts_its_own_occurrences():
    named, all_names = [], []
    both = reply(STEP(fl.after(2)), fl.Publish({"a": 1, "b": 2}))
    each = record(all_names, fl.published(), lambda m: m.name)
    run(5, both, record(named, fl.published("a")(at(2))), each)
    assert named == [4]
    assert all_names == ["a", "b"] * 3


def test_the_result_has_the_clock_the_history_and_the_best():
    result = trace(publishing("x", [3, 1, 1, 2, 9]), 2, iterations=5, size=lambda _: 4).result
    assert result.clock == Clock(5, 3, 1, 2, 5.0, 20)
    assert result.clock == tuple(getattr(result, name) for name in Clock._fields)
    assert result.history["x"][2:4] == (fl.Point(1, 3, 2), fl.Point(2, 4, 2))
    assert result.best("x", mode="min") == fl.Point(value=1, iteration=2, epoch=1)
    assert repr(result) == (
        "<Result: finished at iteration 5, epoch 3 (reached the limit of iterations=5); "
        "metrics {'x': 9.0}>"
    )
    with pytest.raises(KeyError, match=r"'y' has no final value.*\['x'\]"):
        result.best("y", mode="min")


def test_asking_for_what_is_not_in_the_run_says_so():
    result = run(1)
    with pytest.raises(LookupError, match="Add this same fold"):
        result.state(total())
    with pytest.raises(LookupError, match="Add this same scope"):
        result.resource(fl.scope(lambda m: nullcontext()))
    with pytest.raises(TypeError, match=r"fl\.fold\(\) returned"):
        result.state("total")
    with pytest.raises(TypeError, match=r"fl\.scope\(\)"):
        result.resource(total())
