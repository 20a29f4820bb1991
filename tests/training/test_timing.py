import json

import pytest
import torch

import fnloop as fl
from fnloop import Events, at, between
from fnloop.testing import FakeTimer, trace


def test_throughput_is_counted_within_each_epoch():
    timer = FakeTimer()
    loop = fl.Loop.with_clock(lambda batch, clock: timer.advance(clock.epoch / 4), timer=timer)
    pause = fl.on(Events.EPOCH_COMPLETED, lambda moment: timer.advance(100))
    history = loop.run([torch.ones(6), torch.ones(2)], fl.throughput(), pause, epochs=2).history
    assert [point.value for point in history["throughput/iterations"]] == [4, 2]
    assert [point.value for point in history["throughput/samples"]] == [16, 8]


def test_throughput_can_do_without_sizes():
    result = trace(fl.throughput(samples=False), ["a", "b"], seconds_per_step=0.5).result
    assert dict(result.metrics) == {"throughput/iterations": 2}


def test_a_profile_splits_the_run_into_data_step_and_handlers():
    timer, profile = FakeTimer(), fl.profile()
    data = (timer.advance(1) for _ in range(4))
    result = fl.Loop(lambda batch: timer.advance(2), timer=timer).run(
        data,
        profile,
        fl.on(Events.ITERATION_COMPLETED(at(2)), lambda m: timer.advance(5), name="slow"),
        fl.on(Events.ITERATION_STARTED, lambda m: timer.advance(0.75), name="step"),
    )
    report = result.resource(profile)
    assert [*report.seconds.items()] == [
        ("step", 8),
        ("slow", 5),
        ("data", 4),
        ("step (handler)", 3),
        ("other", 0),
    ]
    assert str(report).splitlines()[2].split() == ["step", "8.000", "40.0%", "4"]


def marked(batch):
    with torch.profiler.record_function(f"batch {batch}"):
        return torch.ones(2).sum()


def test_torchs_profiler_covers_just_the_chosen_iterations(tmp_path):
    fl.Loop(marked).run(range(1, 9), fl.torch_profile(between(2, 3) | between(7, 99), tmp_path))
    found = {
        path.name: sorted(
            event["name"]
            for event in json.loads(path.read_text())["traceEvents"]
            if event["name"].startswith("batch")
        )
        for path in tmp_path.iterdir()
    }
    assert found == {
        "iterations_2-3.json": ["batch 2", "batch 3"],
        "iterations_7-8.json": ["batch 7", "batch 8"],
    }


def test_torchs_profiler_can_go_to_a_function_on_any_filter():
    profilers = []
    fl.Loop(marked).run([1, 2], fl.torch_profile(fl.per_epoch(at(2)), profilers.append), epochs=2)
    names = [[e.name for e in each.events() if "batch" in e.name] for each in profilers]
    assert names == [["batch 2"], ["batch 2"]]
    with pytest.raises(TypeError, match="with a filter or an iteration event"):
        fl.torch_profile(10, "traces")


@pytest.mark.filterwarnings("error::fnloop.LoopWarning")
@pytest.mark.parametrize("when", [fl.after(7), fl.Events.ITERATION_STARTED(fl.after(7))])
def test_a_trace_may_last_until_the_end_of_the_run(when, tmp_path):
    fl.Loop(marked).run(range(1, 10), fl.torch_profile(when, tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["iterations_8-9.json"]


def test_throughput_refuses_a_run_that_has_not_counted_its_samples():
    loop, data = fl.Loop(str), [torch.ones(2)]
    with pytest.raises(ValueError, match=r"count_samples\(\).*samples=False"):
        loop.run(data, fl.throughput(), epochs=2, start=loop.run(data))
