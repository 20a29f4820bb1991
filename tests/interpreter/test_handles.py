import gc
import sys
import threading
import weakref
from contextlib import ExitStack, contextmanager

import pytest
import torch
from kit import EPOCH, STEP, echo, logged, nothing, publishing, record, reply, say

import fnloop as fl
from fnloop import Events, at, every
from fnloop.testing import FakeTimer


@pytest.fixture
def loop():
    return fl.Loop(echo)


def test_a_handler_is_gone_after_its_with_block(loop, capsys):
    def print_epoch(moment):
        print(moment.epoch)

    with loop.attach(fl.on(Events.EPOCH_COMPLETED, print_epoch)) as handle:
        loop.run([1], epochs=2)
        assert not handle.closed
    loop.run([1])
    assert handle.closed
    assert capsys.readouterr().out == "1\n2\n"


@pytest.mark.slow
def test_a_hundred_thousand_rounds_of_gradient_hooks_leave_memory_and_work_flat():
    weight = torch.ones((), requires_grad=True)
    one = torch.ones(())
    trainer = fl.Loop(lambda batch: batch % 10 == 0 and weight.backward(one))
    total = 0.0

    @fl.on(Events.ITERATION_STARTED(every(10)))
    def watch_gradients(moment):
        stack, gradients = ExitStack(), []

        def use_gradients(moment):
            nonlocal total
            total += gradients.pop().item()
            stack.close()

        stack.enter_context(weight.register_hook(gradients.append))
        stack.enter_context(trainer.attach(fl.on(Events.ITERATION_COMPLETED, use_gradients)))

    blocks, lines = [], []

    def count_line(frame, event, argument):
        lines[-1] += 1
        return count_line

    @fl.on(STEP(at(10_001, 999_001)))
    def begin_counting(moment):
        gc.collect()
        blocks.append(sys.getallocatedblocks())
        lines.append(0)
        sys.settrace(count_line)

    tracer = sys.gettrace()
    end_counting = fl.on(STEP(at(10_501, 999_501)), lambda m: sys.settrace(tracer))
    trainer.run(range(1, 1_000_001), watch_gradients, begin_counting, end_counting)
    assert total == 100_000
    assert not weight._backward_hooks
    assert trainer.attached == fl.plan()
    assert blocks[1] - blocks[0] < 1_000
    assert 0 < lines[1] <= lines[0] * 1.05


def test_one_evaluator_serves_two_data_sets_each_with_its_own_logging():
    log = []
    evaluator = fl.Loop(echo).using(fl.mean("loss", float))

    def report(name):
        return fl.on(Events.COMPLETED, lambda m: log.append((name, m.metrics["loss"])))

    @fl.on(Events.EPOCH_COMPLETED)
    def evaluate(moment):
        for name, data in {"train": [1, 3], "val": [5]}.items():
            with evaluator.attach(report(name)):
                evaluator.run(data, parent=moment)

    fl.Loop(echo).run([0], evaluate, epochs=2)
    assert log == [("train", 2), ("val", 5)] * 2


@pytest.mark.parametrize("how", ["close", "remove"])
def test_a_closed_handler_with_a_filter_never_fires(loop, how):
    log = []
    handle = loop.attach(record(log, STEP(every(3))))
    getattr(handle, how)()
    loop.run(range(6))
    assert (log, repr(handle)) == ([], "<Handle, closed>")


def test_a_handle_removes_only_its_own_attachment_however_often_it_closes(loop):
    log = []
    plan = record(log)
    first, _ = loop.attach(plan), loop.attach(plan)
    loop.run([1])
    first.close()
    first.close()
    loop.run([1, 2])
    assert log == [1, 1, 1, 2]


def test_dropping_a_handle_does_not_detach(loop):
    plan = fl.on(STEP, nothing)
    loop.attach(plan)
    assert loop.is_attached(plan)


def test_is_attached(loop):
    a, b = fl.on(STEP, nothing), fl.on(STEP, nothing)
    with loop.attach(a):
        assert [loop.is_attached(p) for p in (a, b, fl.plan(a, b))] == [True, False, False]
        with loop.attach(b):
            assert loop.is_attached(fl.plan(b, a))
            assert loop.is_attached(a)
            assert loop.attached == fl.plan(a, b)
    assert not loop.is_attached(a)


def test_a_handle_is_a_frozen_value_that_keeps_nothing_alive():
    def handler(moment): ...

    loop = fl.Loop(echo)
    handle, other = loop.attach(fl.on(STEP, handler)), loop.attach()
    loop.run([1])
    references = [weakref.ref(loop), weakref.ref(handler)]
    del loop, handler
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    handle.close()
    assert handle.closed
    assert len({handle, handle, other}) == 2
    with pytest.raises(AttributeError):
        handle._key = 0


@pytest.mark.parametrize("stage", [fl.Stage.REACT, fl.Stage.REPORT])
def test_a_closed_handler_does_not_fire_later_in_the_same_event(loop, stage):
    log = []
    loop.attach(fl.on(STEP(at(2)), lambda m: later.close() or log.append("closed")))
    later = loop.attach(record(log, stage=stage), fl.scope(logged(log, "s")))
    loop.run([1, 2, 3])
    assert log == ["open s", 1, "close s", "closed"]


def test_a_plan_attached_in_a_run_is_active_from_the_next_event(loop):
    log = []
    late = fl.plan(record(log, STEP | EPOCH, stage=fl.Stage.REPORT), fl.scope(logged(log, "s")))
    loop.run([1, 2, 3], fl.on(STEP(at(2)), lambda m: loop.attach(late)))
    assert log == ["open s", 3, 3, "close s"]
    assert loop.is_attached(late)


def test_a_plan_attached_just_before_a_step_encloses_it():
    log = []
    loop = fl.Loop(log.append)
    late = fl.plan(fl.scope(logged(log, "s")), fl.during(at(1), logged(log, "d")))
    loop.run([1], fl.on(Events.ITERATION_STARTED, lambda m: loop.attach(late)))
    assert log == ["open s", "open d", 1, "close d", "close s"]


def test_a_plan_closed_before_the_next_event_never_opens(loop):
    log = []
    loop.run([1, 2], fl.on(STEP, lambda m: loop.attach(fl.scope(logged(log, "s"))).close()))
    assert log == []


def test_closing_frees_a_folds_name_and_state(loop):
    count = fl.fold("count", STEP, 0, lambda n, m: n + 1)
    handle = loop.attach(count)
    again = fl.on(STEP(at(3)), lambda m: handle.close() or loop.attach(count))
    assert loop.run(range(5), again).state(count) == 2


@pytest.mark.parametrize(
    ("only", "expected"), [(every(seconds=3), [6, 9]), (every(samples=5), [5, 10])]
)
def test_a_clock_filter_attached_late_does_not_fire_for_the_past(only, expected):
    timer, log = FakeTimer(), []
    loop = fl.Loop(timer.advance, timer=timer).using(fl.count_samples())
    loop.run([1] * 10, fl.on(STEP(at(4)), lambda m: loop.attach(record(log, STEP(only)))))
    assert log == expected


def test_improved_attached_late_knows_the_earlier_values(loop):
    log = []
    better = fl.improved("x", mode="max")
    late = fl.plan(record(log, better(at(3))), say(log, "second", better(fl.per_epoch(at(2)))))
    attach = fl.on(Events.ITERATION_STARTED(at(5)), lambda m: loop.attach(late))
    loop.run(range(3), publishing("x", [1, 0, 0, 5, 4, 6]), attach, epochs=2)
    assert log == [6, "second"]


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_another_thread_may_attach_and_close_but_the_runs_own_carries_it_out():
    log, handles = [], []

    @contextmanager
    def factory(moment):
        log.append(threading.current_thread())
        yield
        log.append(threading.current_thread())

    def step(batch):
        if batch == 2:
            in_another_thread(lambda: handles.append(loop.attach(fl.scope(factory), record(log))))
        if batch == 4:
            in_another_thread(handles[0].close)

    loop = fl.Loop(step)
    loop.run(range(1, 7), say(log, "end", EPOCH))
    assert log == [threading.current_thread(), 2, 3, threading.current_thread(), "end"]


def test_a_close_from_another_thread_silences_the_event_under_way(loop):
    log = []
    loop.attach(fl.on(STEP(at(2)), lambda m: in_another_thread(later.close)))
    later = loop.attach(record(log))
    loop.run([1, 2, 3])
    assert log == [1]


@pytest.mark.timeout(60)
def test_threads_that_race_a_run_lose_no_attachment_and_leak_no_scope(loop):
    log = []

    def churn():
        for _ in range(25):
            fired = threading.Event()
            with loop.attach(fl.scope(logged(log, "s")), fl.on(STEP, lambda m, e=fired: e.set())):
                fired.wait()

    def control():
        workers = [threading.Thread(target=churn, daemon=True) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            for worker in workers:
                action(worker)
        loop.attach(reply(STEP, fl.Stop()))

    controller = threading.Thread(target=control, daemon=True)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        loop.run(range(10**15), fl.on(Events.STARTED, lambda m: controller.start()))
    finally:
        sys.setswitchinterval(interval)
    assert (log.count("open s"), log.count("close s")) == (75, 75)


def test_a_predicate_attached_late_is_shown_the_previous_iteration(loop):
    ticks = []
    late = fl.on(STEP(fl.where(ticks.append)), nothing)
    loop.run(range(5), fl.on(STEP(at(7)), lambda m: loop.attach(late)), iterations=8)
    assert [(tick.now[:3], tick.previous[:3]) for tick in ticks] == [((8, 2, 3), (7, 2, 2))]


def test_a_name_stays_taken_until_its_last_owner_closes(loop):
    shared = [loop.attach(fl.scope(echo, name="x", key=1)) for _ in range(2)]
    shared[0].close()
    with pytest.raises(ValueError, match="used by both"):
        loop.attach(fl.on(STEP, nothing, name="x"))
