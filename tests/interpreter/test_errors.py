import dataclasses
import traceback
from contextlib import ExitStack

import pytest
from kit import EPOCH, STEP, echo, logged, raising, record, reply, run, say, story

import fnloop as fl
from fnloop import Events, at


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int = 0


def caught(kind, work):
    # Not pytest.raises, which may assign to the error.
    try:
        work()
    except kind as error:
        return error
    pytest.fail("nothing was raised")


def closing_badly(error):
    def factory(moment):
        stack = ExitStack()
        stack.callback(raising(error))
        return stack

    return factory


@pytest.mark.parametrize(
    "kind", [KeyError, KeyboardInterrupt, SystemExit, StopIteration, FrozenError]
)
def test_the_steps_error_reaches_failed_handlers_scopes_and_the_caller(kind):
    error, log = kind(), []
    loop = fl.Loop(lambda batch: batch < 3 or raising(error)()).using(
        fl.scope(logged(log, "writer")),
        story(log, EPOCH | Events.COMPLETED | Events.FAILED),
        record(log, Events.FAILED, lambda m: m.error),
    )
    assert caught(kind, lambda: loop.run([1, 2, 3, 4])) is error
    assert log == ["open writer", "FAILED 3", error, "close writer"]
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
    assert loop.run([1]).iteration == 1


@pytest.mark.parametrize(
    ("plan", "note"),
    [
        (
            lambda fail: fl.on(STEP(at(3)), fail, name="mine"),
            "in the handler mine, on Events.ITERATION_COMPLETED, at iteration 3 (epoch 2)",
        ),
        (
            lambda fail: fl.plan(
                reply(EPOCH, fl.Emit(fl.Event("e"))), fl.fold("f", fl.Event("e"), 0, fail)
            ),
            "in the handler f, on Event('e'), at iteration 2 (epoch 1)",
        ),
        (
            lambda fail: fl.on(EPOCH(fl.where(fail)), echo),
            "in a filter on Events.EPOCH_COMPLETED, at iteration 2 (epoch 1)",
        ),
        (fl.scope, "while opening fail, at iteration 0"),
        (lambda fail: fl.during(at(2), fail), "while opening fail, at iteration 2 (epoch 1)"),
    ],
)
def test_a_note_says_where_an_error_was_raised(plan, note):
    error = caught(KeyError, lambda: run(2, plan(raising(KeyError())), epochs=2))
    assert error.__notes__[0] == f"fnloop: raised {note}"


def test_a_note_names_the_step():
    error = caught(ZeroDivisionError, lambda: fl.Loop(lambda n: 1 / n).run([1, 0]))
    assert error.__notes__ == ["fnloop: raised in the step, at iteration 2 (epoch 1)"]


@pytest.mark.parametrize(
    ("data", "size"), [((1 // n for n in [1, 1, 0]), None), ([1, 1, 0], lambda n: 1 // n)]
)
def test_a_note_places_an_error_in_the_data_or_its_size(data, size):
    error = caught(ZeroDivisionError, lambda: fl.Loop(str, size=size).run(data))
    assert error.__notes__ == [
        "fnloop: raised while fetching or sizing the batch after iteration 2 (epoch 1)"
    ]


def test_an_error_in_the_data_fires_failed():
    log = []
    with pytest.raises(ZeroDivisionError):
        run((1 / n for n in (1, 0)), story(log, Events.FAILED))
    assert log == ["FAILED 1"]


def test_later_errors_become_notes_on_the_first():
    log, loop = [], fl.Loop(echo)

    def attach_and_fail(moment):
        loop.attach(fl.scope(raising(OSError("cannot open"))))
        raise KeyError

    plans = [
        fl.scope(logged(log, "outer")),
        fl.scope(closing_badly(OSError("cannot close"))),
        fl.on(STEP, attach_and_fail),
        fl.on(Events.FAILED, raising(OSError("cannot report"))),
        fl.on(Events.FAILED, lambda m: raising(m.error)()),
        reply(Events.FAILED, fl.Stop()),
        say(log, "reported", Events.FAILED),
    ]
    notes = caught(KeyError, lambda: loop.run([1], *plans)).__notes__
    assert log == ["open outer", "reported", "close outer"]
    for note, verb in zip(notes[1:], ("open", "report", "close"), strict=True):
        assert f"OSError: cannot {verb}" in note


def test_a_filter_on_failed_cannot_replace_the_error():
    broken = fl.on(Events.FAILED(fl.where(raising(OSError("bad filter")))), echo)
    with pytest.raises(KeyError, match="bad filter"):
        run(1, fl.on(STEP, raising(KeyError())), broken)


def test_an_error_in_closing_is_raised_after_the_other_scopes_close():
    log = []
    with pytest.raises(OSError, match="while closing"):
        run(1, fl.scope(logged(log, "a")), fl.scope(closing_badly(OSError())))
    assert log == ["open a", "close a"]


def test_if_a_scope_fails_to_open_no_event_fires():
    log = []
    with pytest.raises(KeyError):
        run(1, story(log), fl.scope(logged(log, "a")), fl.scope(raising(KeyError())))
    assert log == ["open a", "close a"]


@pytest.mark.parametrize("hold", [fl.scope, lambda factory: fl.during(at(1), factory)])
def test_a_context_manager_sees_the_error_but_cannot_swallow_it(hold):
    seen = []

    def factory(moment):
        stack = ExitStack()
        stack.push(lambda kind, error, trace: seen.append(kind) or True)
        return stack

    with pytest.raises(KeyError):
        fl.Loop(raising(KeyError())).run([1], hold(factory))
    assert seen == [KeyError]
