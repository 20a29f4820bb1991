"""Getting at what a run measured."""

import copy
import pickle
import signal

import pytest
import torch
from checkpoint.pausing import pause
from kit import EPOCH, STEP, raising, refused, run, warned
from models import echo, scripted

import fnloop as fl
from fnloop import at, every, probes, sinks


def measured():
    return run(2, fl.mean("loss", echo), scripted("val/<b>$loss", 5, 3), epochs=2)


def test_records_and_the_html_form():
    assert measured().records() == [
        {"iteration": 2, "epoch": 1, "loss": 1.5, "val/<b>$loss": 5},
        {"iteration": 4, "epoch": 2, "loss": 1.5, "val/<b>$loss": 3},
    ]
    page = measured()._repr_html_()
    assert all(
        text in page for text in ("Finished at iteration 4", "&lt;b&gt;", "3 at 4", "5 at 2")
    )


def test_the_plot_has_a_panel_for_each_kind_of_metric(tmp_path):
    result = run(
        2, fl.mean("loss", echo), scripted("val/loss", 5, 3), scripted("_$^$", 1, 2), epochs=2
    )
    losses, other = (figure := result.plot()).axes
    assert [line.get_xydata().tolist() for line in losses.lines][1] == [[2, 5], [4, 3]]
    assert (len(losses.lines), other.get_title()) == (2, "_$^$")
    figure.savefig(tmp_path / "a.png")
    assert len(result.plot("val").axes) == 1
    with refused(KeyError, "No metric 'los'"):
        result.plot("los")


def test_a_pickled_result_has_its_values_and_resumes():
    total = fl.fold("total", STEP, 0, lambda n, m: n + m.output)
    plans = total, fl.mean("loss", echo), fl.collect("all", echo)
    result = run(3, *plans, pause(4), epochs=2)
    back = pickle.loads(pickle.dumps(result))
    assert (back.metrics, back.results, back.history) == (
        result.metrics,
        result.results,
        result.history,
    )
    assert (back.state(total), back.status, copy.copy(result)) == (7, result.status, result)
    assert run(3, *plans, start=back, epochs=2).state(total) == 12


def test_the_history_outlives_an_interrupt():
    loop = fl.Loop(echo).using(fl.mean("loss", echo))
    with pytest.raises(KeyboardInterrupt) as caught:
        loop.run([1, 2], fl.on(STEP(at(5)), raising(KeyboardInterrupt())), epochs=9)
    assert "loop.unfinished" in caught.value.__notes__[-1]
    assert [row["iteration"] for row in loop.unfinished.records()] == [2, 4]
    with refused(ValueError, "cannot resume from loop.unfinished"):
        loop.run([1], start=loop.unfinished)
    loop.run([1])
    assert loop.unfinished is None


def test_a_mean_for_each_period_ignores_epochs_and_resumes():
    average, memory = fl.mean("loss", echo, per=STEP(every(4))), sinks.Memory()
    plans = average, fl.log(STEP(every(2)), memory, probes.metrics())
    result = run(3, *plans, start=run(3, *plans, pause(5), epochs=3), epochs=3)
    assert [point[:2] for point in result.history["loss"]] == [(1.75, 4), (2, 8)]
    assert memory.curve("loss") == [(2, 1.5), (4, 1.75), (6, 2.5), (8, 2)]


def joined_means():
    values = [1 + 10 * torch.distributed.get_rank()] * 4
    return run(values, fl.mean("loss", echo, per=STEP(every(2)))).records()


def test_a_mean_for_each_period_joins_the_ranks(two):
    assert [[row["loss"] for row in rows] for rows in two(joined_means)] == [[6, 6]] * 2


def test_a_list_of_numbers_is_logged_once_and_stays_a_result():
    memory, values = sinks.Memory(), [0.5, torch.tensor(1.0)]
    inner = fl.Loop(echo).using(scripted("recall", values), fl.collect("all", echo))
    scoring = fl.evaluate("val", inner, [1, 2], model=torch.nn.Identity())
    result = run(1, scoring, fl.log(EPOCH, memory, probes.metrics()))
    assert {name: len(points) for name, points in result.history.items()} == {
        "val/recall/0": 1,
        "val/recall/1": 1,
    }
    assert memory.curve("val/recall/1") == [(1, 1)]
    assert dict(result.results) == {"val/recall": values, "val/all": [1, 2]}


def test_a_named_metric_that_cannot_be_shown():
    with warned("cannot show 'confusion', a Tensor"):
        run(
            1,
            scripted("confusion", torch.eye(2)),
            fl.log(EPOCH, sinks.Memory(), probes.metrics("confusion")),
        )


def test_a_list_that_gets_shorter_leaves_nothing_behind():
    assert dict(run(1, scripted("a", [4, 7, 9], [8]), epochs=2).metrics) == {"a/0": 8}


def test_the_history_outlives_ctrl_c_with_a_checkpoint_plan_too(tmp_path):
    loop = fl.Loop(echo).using(fl.mean("loss", echo), fl.checkpoint(tmp_path, {}, resume=True))
    with pytest.raises(KeyboardInterrupt):
        loop.run([1], fl.on(STEP(at(3)), lambda m: signal.raise_signal(signal.SIGINT)), epochs=9)
    assert len(loop.unfinished.records()) >= 2
