"""Whatever one rank does, none is left waiting."""

import io
import itertools
import math
import signal
from unittest import mock

import pytest
import torch
from distributed.cluster import rank, wrapped
from models import curves, forward_of, noisy, samples
from torch.utils.data import TensorDataset

import fnloop as fl
from fnloop import Events, at, every, probes, sinks
from fnloop._distributed import collectives
from fnloop.testing import FakeTimer

EACH = Events.ITERATION_COMPLETED
BATCH = samples(4)


def ddp_loop(kind="ddp", **options):
    model = wrapped(noisy(), kind)
    optimizer = torch.optim.SGD(model.parameters())
    evaluator = fl.Loop(forward_of(model)).using(fl.mean("loss", lambda out: out.loss))
    loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer), **options)
    return loop.using(fl.mean("loss", lambda out: out.loss)), evaluator, model, optimizer


def on_rank_1(when, fn):
    return fl.on(when, lambda moment: fn() if moment.rank == 1 else None)


def summary(result):
    return result.status.value, result.reason, [p.iteration for p in result.history.get("loss", ())]


def commanded(when, command, limits):
    return summary(ddp_loop()[0].run([BATCH] * 4, on_rank_1(when, lambda: command), **limits))


@pytest.mark.parametrize(
    ("when", "command", "limits", "expected"),
    [
        (EACH(at(6)), fl.Stop("mine"), {"epochs": 3}, ("stopped", "mine", [4, 6])),
        (Events.STARTED, fl.Stop("mine"), {}, ("stopped", "mine", [])),
        (EACH(at(6)), fl.Suspend("mine"), {"epochs": 3}, ("suspended", "mine", [4])),
        (EACH(at(2)), fl.EndEpoch(), {"epochs": 2}, ("finished", "epochs=2", [2, 6])),
        (EACH(at(2)), fl.EndEpoch(), {"iterations": 2}, ("finished", "iterations=2", [2])),
    ],
)
@pytest.mark.parametrize("size", ["two", "three"])
def test_one_ranks_command_holds_for_all(request, size, when, command, limits, expected):
    for status, reason, ends in request.getfixturevalue(size)(commanded, when, command, limits):
        assert (status, reason.removeprefix("reached the limit of "), ends) == expected


def shorter(sized, limits):
    class Stream:
        def __iter__(self):
            return iter([BATCH] * (5 - 2 * (rank() == 1)))

    result = ddp_loop()[0].run([*Stream()] if sized else Stream(), **limits)
    return summary(result)[2], result.samples


@pytest.mark.parametrize("sized", [True, False])
def test_an_epoch_ends_with_the_shortest_data(two, sized):
    assert two(shorter, sized, {"epochs": 2}) == [([3, 6], 48)] * 2
    assert two(shorter, sized, {"samples": 33}) == [([3, 5], 40)] * 2


def by_different_clocks():
    timer = FakeTimer()
    loop, evaluator, model, _ = ddp_loop(timer=timer)
    result = loop.run(
        itertools.repeat(BATCH),
        fl.on(EACH, lambda m: timer.advance(1 + 10 * m.rank)),
        fl.evaluate("val", evaluator, [BATCH], model=model, when=EACH(every(seconds=3))),
        fl.time_limit(7),
        fl.throughput(),
        until_stopped=True,
    )
    evaluated = [point.iteration for point in result.history["val/loss"]]
    return evaluated, result.iteration, result.metrics["throughput/samples"]


def test_time_is_rank_0s(two):
    assert two(by_different_clocks) == [([4, 7], 8, 8)] * 2


def long_run(folder):
    """Long enough for the ranks to pass most boundaries without meeting."""
    timer, meetings, exchange = FakeTimer(), [], collectives.exchange
    loop, evaluator, model, optimizer = ddp_loop(timer=timer)

    def step(batch):
        timer.advance(0.001 * (1 + rank()))
        if next(steps) == 555 + 96 and rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return loop.step(batch)

    steps, quick = itertools.count(1), fl.Loop(step, timer=timer).using(loop.plan)
    when = EACH(every(seconds=0.2))
    plans = [fl.evaluate("val", evaluator, [BATCH], model=model, when=when)]
    if rank() == 1:
        plans.append(fl.on(EACH(at(333)), lambda m: fl.EndEpoch()))
        plans.append(fl.on(EACH(at(555)), lambda m: fl.Stop()))
    with mock.patch.object(
        collectives, "exchange", lambda row: meetings.append(1) or exchange(row)
    ):
        result = quick.run([BATCH] * 1000, *plans, epochs=2)
    saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
    with pytest.raises(SystemExit):
        quick.run([BATCH] * 1000, saving)
    evaluated = [point.iteration for point in result.history["val/loss"]]
    return summary(result)[2], result.samples, evaluated, len(meetings)


def test_ranks_meet_rarely_in_a_long_run_but_on_time_for_commands(two, tmp_path):
    first, second = two(long_run, tmp_path)
    ends, samples, evaluated, meetings = first
    assert first == second
    assert (ends, samples) == ([333, 555], 555 * 8)
    assert evaluated == [pytest.approx(250, abs=50), pytest.approx(475, abs=75)]
    assert meetings < 200
    assert 96 <= torch.load(fl.latest_checkpoint(tmp_path))["__fnloop__"]["iteration"] <= 116


def one_rank_changes_its_batch():
    loop = ddp_loop()[0]
    outer = fl.Loop(lambda batch: loop.step([*batch] if rank() else batch)).using(loop.plan)
    return outer.run([BATCH] * 3).samples


def test_a_step_may_change_its_batch_on_one_rank(two):
    assert two(one_rank_changes_its_batch) == [24, 24]


def steps_that_turn_slow():
    timer = FakeTimer()
    loop = fl.Loop(lambda batch: timer.advance(int(batch >= 1000)), timer=timer)
    return loop.run(range(2000), fl.time_limit(1.5)).iteration


def test_meetings_are_never_many_steps_apart(two):
    assert all(1002 <= iteration <= 1035 for iteration in two(steps_that_turn_slow))


def failing(how):
    loop, *_ = ddp_loop()
    plans = {
        "raise": on_rank_1(EACH(at(2)), lambda: 1 / 0),
        "nan": fl.require_finite(lambda out: math.nan if rank() == 1 else out.loss),
    }
    with pytest.raises((ArithmeticError, RuntimeError)) as raised:
        loop.run([BATCH] * 4, plans[how])
    return repr(raised.value), loop.run([BATCH] * 4).iteration


@pytest.mark.parametrize(
    ("how", "error"), [("raise", "ZeroDivisionError"), ("nan", "FloatingPointError")]
)
def test_one_ranks_error_reaches_all_even_if_it_lives_on(three, how, error):
    for number, (said, later) in enumerate(three(failing, how)):
        assert said.startswith(error) if number == 1 else f"Rank 1 raised {error}" in said
        assert later == 4


def signalled(folder):
    loop, _, model, optimizer = ddp_loop()
    saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
    with pytest.raises(SystemExit) as raised:
        loop.run([BATCH] * 4, saving, on_rank_1(EACH(at(3)), lambda: signal.raise_signal(15)))
    return raised.value.code, fl.latest_checkpoint(folder).name


def test_one_ranks_signal_saves_and_ends_all(two, tmp_path):
    assert two(signalled, tmp_path) == [(143, "iteration-00000003.pt")] * 2


def evaluation_stopped_on_one_rank():
    loop, evaluator, model, _ = ddp_loop()
    evaluator = evaluator.using(on_rank_1(EACH, fl.Stop))
    result = loop.run(
        [BATCH] * 2, fl.evaluate("val", evaluator, [BATCH] * 3, model=model), epochs=2
    )
    return result.history["val/loss"]


def test_an_evaluation_that_one_rank_stops_still_joins_up(two):
    first, second = two(evaluation_stopped_on_one_rank)
    assert first == second
    assert len(first) == 2


def sharded_evaluation():
    loop, evaluator, model, _ = ddp_loop("fsdp")
    uneven = fl.evaluate("val", evaluator, [BATCH] * (2 + rank()), model=model)
    with pytest.raises(ValueError, match=r"they have \[2, 3\].*fl.loader"):
        loop.run([BATCH], uneven, fl.on(EACH, lambda m: pytest.fail("stepped")))
    even = fl.evaluate("val", evaluator, fl.loader(TensorDataset(*samples(17)), 4), model=model)
    return len(loop.run([BATCH], even, epochs=2).history["val/loss"])


def test_a_sharded_evaluation_works_or_is_refused_beforehand(two):
    assert two(sharded_evaluation) == [2, 2]


def with_output(folder):
    loop, evaluator, model, optimizer = ddp_loop()
    bar, state = io.StringIO(), {"model": model, "optimizer": optimizer}
    data = fl.loader(TensorDataset(*samples(9)), 4)
    result = loop.run(
        [BATCH] * 2,
        fl.progress(file=bar),
        fl.log(Events.EPOCH_COMPLETED, sinks.TensorBoard(folder), probes.metrics()),
        fl.checkpoint(folder, state, resume=True, keep=1),
        fl.main_only(fl.evaluate("val", evaluator, data, model=model)),
        fl.keep_best(folder, state, "val/loss", mode="min"),
    )
    alone = fl.Loop(len, distributed=False).run(data, fl.count_samples()) if rank() == 1 else None
    return bool(bar.getvalue()), [*result.metrics], alone and alone.samples


def test_output_is_rank_0s_and_a_loop_can_run_on_one_rank_alone(two, tmp_path):
    assert two(with_output, tmp_path) == [
        (True, ["loss", "val/loss"], None),
        (False, ["loss"], 9),
    ]
    assert sorted(path.name[:4] for path in tmp_path.iterdir()) == ["best", "even", "iter", "run."]
    assert {tag: len(points) for tag, points in curves(tmp_path).items()} == {
        "loss": 1,
        "val/loss": 1,
    }
