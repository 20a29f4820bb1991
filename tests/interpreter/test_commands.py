import pytest
from kit import EPOCH, STEP, record, reply, run, say, story

import fnloop as fl
from fnloop import Detach, Emit, EndEpoch, Events, Publish, Stage, Status, Stop, Suspend, at

PING, PONG = fl.Event[int]("ping"), fl.Event[int]("pong")
OPENING = ["STARTED 0", "EPOCH_STARTED 0"]


def test_handlers_run_by_stage_whatever_their_filters():
    log = []
    plans = [say(log, "report", stage=Stage.REPORT), say(log, "a", STEP(at(1))), say(log, "b")]
    plans += [say(log, "c", STEP(fl.before(2))), say(log, "measure", stage=Stage.MEASURE)]
    run(1, *plans, say(log, "update", STEP(at(1)), stage=Stage.UPDATE))
    assert log == ["update", "measure", "a", "b", "c", "report"]


def test_within_a_stage_come_the_loops_plan_then_attachments_then_the_runs():
    log = []
    loop = fl.Loop(abs).using(say(log, "own"))
    loop.attach(say(log, "first"))
    loop.attach(say(log, "second"))
    late = fl.on(Events.STARTED, lambda m: loop.attach(say(log, "late")))
    loop.run([1], say(log, "run"), late)
    assert log == ["own", "first", "second", "late", "run"]


def test_the_queue_is_first_in_first_out_and_drains_after_each_stage():
    log = []
    run(
        1,
        say(log, "next stage", stage=Stage.REPORT),
        reply(STEP, (Emit(PING, 1), Publish({"x": 2}), Emit(PING, 3))),
        say(log, "same stage"),
        fl.on(PING, lambda m: Emit(PONG, -m.payload), stage=Stage.UPDATE),
        record(log, PING | PONG, lambda m: m.payload),
        record(log, fl.published("x"), lambda m: m.value),
    )
    assert log == ["same stage", 1, 2, 3, -1, -3, "next stage"]


def test_a_later_stage_sees_what_queued_events_published():
    log = []
    read = record(log, STEP, lambda m: m.metrics["x"], stage=Stage.REPORT)
    run(1, read, reply(STEP, Emit(PING, 0)), reply(PING, Publish({"x": 7})))
    assert log == [7]


def test_a_users_event_counts_its_own_occurrences():
    log = []
    emit = fl.on(STEP(fl.every(2)), lambda m: Emit(PING, m.iteration))
    run(6, emit, record(log, PING(at(2) | fl.per_epoch(at(3))), lambda m: m.payload), epochs=2)
    assert log == [4, 6, 12]


@pytest.mark.parametrize("echoes", [1, 2])
def test_a_runaway_chain_raises(echoes):
    with pytest.raises(RuntimeError, match=r"runaway.*Event\('ping'\)"):
        run(1, reply(STEP | PING, (Emit(PING, 0),) * echoes))


def test_a_long_chain_that_ends_is_no_runaway():
    log = []
    countdown = fl.on(PING, lambda m: Emit(PING, m.payload - 1) if m.payload else log.append(0))
    run(2, reply(STEP, Emit(PING, 900)), countdown)
    assert log == [0, 0]


def test_detach_ends_one_handler_on_all_its_events_for_this_run():
    log = []
    loop = fl.Loop(abs)
    loop.attach(fl.on(STEP | EPOCH, lambda m: log.append("once") or Detach()), say(log, "stays"))
    loop.run([1, 2])
    loop.run([1])
    assert log == ["once", "stays", "stays", "once", "stays"]


@pytest.mark.parametrize("when", [STEP, Events.ITERATION_STARTED])
@pytest.mark.parametrize(
    ("commands", "status", "rest"),
    [
        ((Stop(),), Status.STOPPED, ["COMPLETED 2"]),
        ((Suspend(),), Status.SUSPENDED, []),
        ((EndEpoch(),), Status.FINISHED, ["EPOCH_COMPLETED 2", "COMPLETED 2"]),
        ((EndEpoch(), Suspend(), Stop()), Status.STOPPED, ["COMPLETED 2"]),
        ((Stop(), Suspend(), EndEpoch()), Status.STOPPED, ["COMPLETED 2"]),
        ((EndEpoch(), Suspend()), Status.SUSPENDED, []),
    ],
)
def test_endings_wait_for_the_boundary_and_the_strongest_wins(when, commands, status, rest):
    log = []
    result = run(5, reply(when(at(2)), commands), story(log), record(log))
    assert log == [*OPENING, 1, 2, *rest]
    assert result.status is status


@pytest.mark.parametrize("kind", [Stop, Suspend])
def test_the_first_reason_is_kept(kind):
    assert run(5, reply(STEP, kind("first")), reply(STEP, kind("second"))).reason == "first"


def test_stop_at_the_start_takes_no_step():
    log = []
    run(5, reply(Events.STARTED, Stop()), story(log))
    assert log == ["STARTED 0", "COMPLETED 0"]


def test_end_epoch_outside_an_epoch_does_nothing():
    assert run(3, reply(Events.STARTED | EPOCH, EndEpoch()), epochs=2).iteration == 6


@pytest.mark.parametrize(("cut", "expected"), [(None, [1, 1, 2, 3]), (3, [1, 2, 3, 1])])
def test_after_end_epoch_a_pass_starts_anew_but_a_stream_goes_on(cut, expected):
    log = []
    batches = record(log, STEP, lambda m: m.batch)
    run(3, reply(STEP(at(1)), EndEpoch()), batches, epochs=2, epoch_length=cut)
    assert log == expected


def test_suspend_finalises_nothing():
    result = run(5, fl.mean("m", float), reply(STEP(at(3)), Suspend()))
    assert (result.metrics, result.history) == ({"m": 2}, {})


def test_an_inner_runs_stop_ends_that_run_alone():
    log = []
    inner = record(log, STEP, lambda m: run(9, reply(STEP, Stop()), parent=m).iteration)
    assert run(3, inner).status is Status.FINISHED
    assert log == [1, 1, 1]


@pytest.mark.parametrize("value", ["stop", False, 3, [1], (None, 1), int])
def test_other_return_values_are_ignored(value):
    assert run(3, reply(STEP, value)).iteration == 3


@pytest.mark.parametrize("value", [Stop, (Detach(), EndEpoch)])
def test_a_commands_class_raises(value):
    with pytest.raises(TypeError, match=r"Return (Stop|EndEpoch)\("):
        run(3, reply(STEP, value))
