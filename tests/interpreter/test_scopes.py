from contextlib import nullcontext

import pytest
from kit import EPOCH, STEP, echo, logged, nothing, record, reply, run, say, story

import fnloop as fl
from fnloop import Events, at, every
from fnloop.testing import FakeTimer


@pytest.mark.parametrize("command", [None, fl.Stop(), fl.Suspend()])
def test_scopes_enclose_every_event_and_close_in_reverse(command):
    log = []
    scopes = [fl.scope(logged(log, label)) for label in "ab"]
    run(2, story(log), *scopes, reply(STEP, command))
    assert log[:3] == ["open a", "open b", "STARTED 0"]
    assert log[-2:] == ["close b", "close a"]


def test_a_scopes_value_is_fresh_for_each_run_and_seen_by_later_scopes():
    first = fl.scope(lambda m: nullcontext([]))
    second = fl.scope(lambda m: nullcontext(m.resource(first).append))
    loop = fl.Loop(echo).using(first, second, fl.on(STEP, lambda m: m.resource(second)(m.batch)))
    assert [loop.run([n]).resource(first) for n in (1, 2)] == [[1], [2]]


def test_a_scope_in_two_attachments_closes_with_the_last():
    log, loop = [], fl.Loop(echo)
    shared = fl.scope(logged(log, "s"))
    handles = [loop.attach(shared), loop.attach(shared)]
    read = record(log, Events.ITERATION_STARTED, lambda m: m.resource(shared))
    loop.run([1, 2], read, fl.on(STEP, lambda m: handles.pop().close()), story(log, EPOCH))
    assert log == ["open s", "s", "s", "close s", "EPOCH_COMPLETED 2"]


def test_equal_keys_share_one_value_until_the_outermost_run_ends():
    log = []
    a, b, c = (fl.scope(logged(log, label), key=("k", 1)) for label in "abc")
    own = fl.scope(logged(log, "own"))

    def inner(moment):
        nested = record(log, STEP, lambda m: run(1, c, parent=m).resource(c))
        log.append(run(1, a, b, own, nested, parent=moment).resource(b))

    run(2, fl.on(STEP, inner), story(log, Events.COMPLETED))
    each = ["open own", "a", "close own", "a"]
    assert log == ["open a", *each, *each, "COMPLETED 2", "close a"]


def test_a_keyed_scope_outlives_its_handle():
    log, loop = [], fl.Loop(echo)
    handle = loop.attach(fl.scope(logged(log, "k"), key=0))
    loop.run([1], fl.on(STEP, lambda m: handle.close()), story(log, Events.COMPLETED))
    assert log == ["open k", "COMPLETED 1", "close k"]


def test_a_run_whose_parent_is_over_closes_its_own_keyed_scopes():
    log, moments = [], []
    run(1, record(moments, STEP, echo))
    run(1, fl.scope(logged(log, "k"), key="k"), parent=moments[0])
    assert log == ["open k", "close k"]


@pytest.mark.parametrize("when", [at(2), STEP(at(2)), Events.ITERATION_STARTED(at(2))])
def test_during_encloses_just_the_chosen_steps(when):
    log = []
    plans = [fl.during(when, logged(log, label)) for label in "ab"]
    fl.Loop(log.append).run([1, 2], *plans, say(log, "<", Events.ITERATION_STARTED), say(log, ">"))
    assert log == ["<", 1, ">", "<", "open a", "open b", 2, "close b", "close a", ">"]


def test_a_durings_value_belongs_to_its_iteration():
    moments = []
    held = fl.during(every(2), lambda m: nullcontext(m.batch * 10))
    run(4, held, record(moments, STEP, echo))
    assert [moments[n].resource(held) for n in (1, 3)] == [20, 40]
    with pytest.raises(LookupError, match="steps that it chose"):
        moments[2].resource(held)


def test_an_observer_is_told_of_each_piece_of_work():
    timer, spans = FakeTimer(), []
    slow_data = (timer.advance(1) or 2 for _ in range(1))
    fl.Loop(timer.advance, timer=timer).run(
        slow_data,
        fl.observe(lambda m: nullcontext(spans.append)),
        fl.on(STEP, lambda m: timer.advance(4), name="slow"),
        fl.fold("f", Events.STARTED, 0, lambda n, m: n, reset=Events.COMPLETED),
    )
    assert [(s.kind, s.name, s.event, s.clock.seconds, s.seconds) for s in spans] == [
        ("handler", "f", Events.STARTED, 0, 0),
        ("data", "data", None, 0, 1),
        ("step", "step", None, 1, 2),
        ("handler", "slow", STEP, 3, 4),
        ("data", "data", None, 7, 0),
        ("upkeep", "f", Events.COMPLETED, 7, 0),
    ]


def test_an_observer_can_come_and_go_in_mid_epoch():
    spans, handles, loop = [], [], fl.Loop(echo)
    observer = fl.observe(lambda m: nullcontext(spans.append))
    come = fl.on(STEP(at(1)), lambda m: handles.append(loop.attach(observer)))
    go = fl.on(STEP(at(4)), lambda m: handles.pop().close())
    assert loop.run(range(6), come, go).iteration == 6
    assert [span.clock.iteration for span in spans if span.kind == "step"] == [2, 3, 4]


def test_alone_shuts_out_the_loops_other_plans():
    log = []
    loop = fl.Loop(echo).using(say(log, "own"), fl.scope(logged(log, "s")))
    loop.attach(say(log, "attached"))
    with loop.attach(fl.alone(say(log, "trial"))):
        loop.run([1], say(log, "run"))
    loop.run([1])
    assert log == ["trial", "open s", "own", "attached", "close s"]


def test_alone_cannot_join_a_run_under_way():
    loop = fl.Loop(echo)
    with pytest.raises(RuntimeError, match="before calling run"):
        loop.run([1], fl.on(STEP, lambda m: loop.attach(fl.alone(fl.on(STEP, nothing)))))
