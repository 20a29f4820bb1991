import json
import os
import random
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from clearml import Task
from matplotlib import pyplot
from torch import nn
from trackers.common import HALVES, TABLE, at_step, curve, logging, pixels, python, train

import fnloop as fl
from fnloop import Events, probes, sinks, testing
from fnloop.probes import Histogram, Image, Parameter, Scalar, Text
from fnloop.sinks import _clearml_compat as compat


@pytest.fixture
def offline(clearml_options):
    return lambda name="run", **more: sinks.ClearML(
        "tests", name, mode="offline", **clearml_options, **more
    )


@pytest.fixture
def own_task(clearml_options):
    Task.set_offline(True)
    task = Task.init("tests", "mine", auto_connect_streams=False, **clearml_options)
    yield task
    task.close()


def events(folder, name="metrics.jsonl"):
    lines = (folder / name).read_text().splitlines() if (folder / name).exists() else []
    return [event for line in lines for event in json.loads(line)]


def details(folder):
    return json.loads((folder / "task.json").read_text())


def folders(sink):
    """Each opening is a task of its own, as an offline one cannot be continued."""
    tasks = sorted(Path.home().glob("clearml/offline/*/task.json"), key=lambda p: p.stat().st_mtime)
    return [path.parent for path in tasks if details(path.parent)["name"] == sink.name]


def read(folder):
    for event in events(folder):
        title, series, step = event["metric"], event["variant"], event["iter"]
        tag = title if title == series else f"{title} | {series}"
        if event["type"] == "training_stats_scalar":
            yield step, Scalar(tag, event["value"])
        elif event["type"] == "plot":
            yield step, Histogram(tag, (), json.loads(event["plot_str"])["data"][0]["y"], 0, 0)
        else:
            [path] = folder.glob(f"data/**/{title}_{series}_*")
            yield step, Image(tag, pixels(path))
    for event in events(folder, "log.jsonl"):
        if found := re.search(r"(?s)(\w+) at step (\d+): (.*)", event["msg"]):
            yield int(found[2]), Text(found[1], found[3])
    for name, item in details(folder).get("hyperparams", {}).get("General", {}).items():
        yield 0, Parameter(name, item["value"])


def test_contract(offline):
    testing.check_sink(
        offline,
        lambda sink: [item for folder in folders(sink) for item in read(folder)],
        outcome=lambda sink: [*details(folders(sink)[-1]).get("tags", []), "finished"][0],
        repeats=True,
    )


def test_project_name_and_type(offline):
    task, run_id = train(offline("typed", task_type="testing", tags=["a"]))
    saved = details(task.get_offline_mode_folder())
    assert (saved["project_name"], saved["name"], saved["type"]) == ("tests", "typed", "testing")
    assert (saved["id"], saved["tags"]) == (run_id, ["a"])


def test_titles_and_series_are_ignites(offline):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(1, 1, bias=False))})
    sink = offline()
    log = fl.log(
        Events.COMPLETED,
        sink,
        probes.weights(model),
        probes.weight_histograms(model),
        probes.optimizer(torch.optim.SGD(model.parameters())),
        lambda moment: [Scalar("accuracy", 1.0), Scalar("f1/cat/big", 1.0)],
        prefix="train",
    )
    task, _ = train(sink, log)
    assert {(e["metric"], e["variant"]) for e in events(task.get_offline_mode_folder())} == {
        ("loss", "loss"),
        ("train", "accuracy"),
        ("train/f1", "cat/big"),
        ("train/lr", "0"),
        ("train/weights_norm/body", "0.weight"),
        ("train/weights_body", "0.weight"),
    }


def test_nothing_is_captured_a_second_time(offline):
    def figure(moment):
        return pyplot.figure(figsize=(1, 1))

    every_sink = [offline(), sinks.TensorBoard("board", flush_secs=1), sinks.Console()]
    scalar = probes.output(lambda out: {"loss": out})
    task, _ = train(
        every_sink[0],
        fl.log(Events.ITERATION_COMPLETED, every_sink, scalar),
        fl.log(Events.COMPLETED, every_sink, probes.figure("plot", figure)),
        at_step(1, lambda: torch.save({}, "weights.pt")),
    )
    folder = task.get_offline_mode_folder()
    assert sorted(event["metric"] for event in events(folder)) == ["loss"] * 6 + ["plot"]
    assert not [event for event in events(folder, "log.jsonl") if "loss" in event["msg"]]
    assert details(folder)["offline_output_models"] == []


def test_handlers_and_random_state_are_left_alone(offline):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, sys.excepthook, sys.exit, torch.initial_seed(), random.getstate()

    torch.manual_seed(5)
    seen = [state()]
    train(offline(), at_step(1, lambda: seen.append(state())))
    assert seen == [state()] * 2


def test_the_running_task_can_be_reached(offline):
    seen = []
    task, _ = train(offline(), at_step(1, lambda: seen.append(Task.current_task())))
    assert seen == [task]
    assert Task.current_task() is None


@pytest.mark.parametrize("named", [True, False])
def test_the_callers_task_is_left_open(own_task, named):
    assert train(sinks.ClearML(task=own_task) if named else sinks.ClearML())[0] is own_task
    assert Task.current_task() is own_task
    assert curve(read(own_task.get_offline_mode_folder())) == HALVES


def test_another_running_task_is_not_used_by_mistake(own_task):
    with pytest.raises(ValueError, match="'mine' is running already"):
        train(sinks.ClearML("tests", "another"))


def test_without_a_server_it_fails_and_does_not_go_offline(clearml_options, monkeypatch):
    # In a process of its own, as the other tests have taken this one offline.
    script = f"""
import clearml, pytest
from trackers.common import at_step, sinks, train
with pytest.raises(ConnectionError, match="No ClearML server answers"):
    train(sinks.ClearML("tests", "online", **{clearml_options}), at_step(1, pytest.fail))
assert not clearml.Task.is_offline()
train(sinks.ClearML("tests", "offline", mode="offline", **{clearml_options}))
with pytest.raises(ValueError, match="took ClearML offline"):
    train(sinks.ClearML("tests", "online", **{clearml_options}))
"""
    for name in list(os.environ):
        if name.endswith(("_OFFLINE_MODE", "_PROC_MASTER_ID")):
            monkeypatch.delenv(name)
    assert "Offline session stored" in python(script)


def test_a_stub_in_place_of_a_task_is_refused(offline, monkeypatch):
    monkeypatch.setenv("CLEARML_PROC_MASTER_ID", "1:")
    with pytest.raises(RuntimeError, match="stub that drops everything"):
        train(offline())


def test_the_private_names_in_use_still_exist(own_task):
    own_task.upload_artifact("notes", {"a": 1}, wait_on_upload=True)
    compat.forget_upload(own_task, "notes")
    assert own_task._artifacts_manager._task_artifact_list == []
    seed = Task._random_seed
    with compat.no_seeding():
        assert Task._random_seed is None
    assert Task._random_seed == seed
    with compat.diverted(own_task, collected := []):
        own_task.get_logger().report_image("a", "b", 1, image=np.zeros((2, 2, 3), np.uint8))
    assert len(collected) == 1
    assert compat.send(own_task, collected, 0xABCDE) == []
    [event] = events(own_task.get_offline_mode_folder())
    assert "a_b_abcde" in event["url"]


def test_a_table(clearml_options):
    sink = sinks.ClearML("tests", "table", mode="offline", **clearml_options)
    train(sink, logging(sink, TABLE))
    (plot,) = [event for event in events(folders(sink)[0]) if event["type"] == "plot"]
    (table,) = json.loads(plot["plot_str"])["data"]
    assert table["cells"]["values"] == [["&lt;b&gt;a&lt;/b&gt;", "b"], ["0.5", ""]]
