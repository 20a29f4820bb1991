import html
import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import wandb
from trackers.common import HALVES, ROOT, TABLE, at_step, curve, logging, pixels, train

import fnloop as fl
from fnloop import probes, sinks, testing
from fnloop.probes import Histogram, Image, Parameter, Scalar, Text
from fnloop.sinks import _wandb_compat as compat

SETTINGS = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "disable_git": True,
    "disable_code": True,
    "console": "off",
    # The default is a cloud-metadata address.
    "x_stats_coreweave_metadata_base_url": os.environ["WANDB_BASE_URL"],
}
OUTCOMES = {0: "finished", 1: "failed", 255: "interrupted"}


def offline(name, **options):
    return sinks.WandB("tests", name, dir=os.path.abspath(name), settings=SETTINGS, **options)


def folders(name):
    return sorted(Path(name).glob("wandb/offline-run-*"), key=lambda path: path.stat().st_mtime)


def inspect(folder, kind):
    # Older clients lack this command, so their files are read with the newest.
    command = [
        ROOT / ".venv-trackers/bin/python",
        "-m",
        "wandb",
        "leet",
        "inspect",
        "--json",
        folder,
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [row[kind] for row in map(json.loads, lines) if row["type"] == kind]


def read(name):
    for folder in folders(name):
        for row in (history["item"] for history in inspect(folder, "history")):
            yield from ((row["global_step"], record) for record in records(row, folder / "files"))
        for config in inspect(folder, "config"):
            yield from ((0, Parameter(*item)) for item in config["update"].items())


def records(row, files):
    media = {key.removesuffix("._type"): row[key] for key in row if key.endswith("._type")}
    for tag, kind in media.items():
        if kind == "histogram":
            yield Histogram(tag, row[f"{tag}.bins"], row[f"{tag}.values"], 0, 0)
        elif kind == "image-file":
            yield Image(tag, pixels(files / row[f"{tag}.path"]))
        else:
            page = (files / row[f"{tag}.path"]).read_text()
            yield Text(tag, html.unescape(re.search("<pre>([^<]*)</pre>", page)[1]))
    for key, value in row.items():
        if key.partition(".")[0] not in media:
            yield Scalar(key, float(value))


def test_contract():
    testing.check_sink(
        offline,
        lambda sink: read(sink.name),
        outcome=lambda sink: OUTCOMES[inspect(folders(sink.name)[-1], "exit")[-1]["exit_code"]],
        repeats=True,
    )
    ids = [inspect(folder, "run")[0]["run_id"] for folder in folders("resumption")]
    assert ids == ids[:1] * 3


def test_options_axis_and_a_changed_parameter():
    sink = offline("run", tags=["a"])
    changes = [logging(sink, Parameter("lr", step / 10), step=step) for step in (1, 2)]
    _, run_id = train(sink, *changes)
    [folder] = folders("run")
    [run] = inspect(folder, "run")
    assert (run["project"], run["run_id"], run["tags"]) == ("tests", run_id, ["a"])
    assert {m["name"]: m["step_metric"] for m in inspect(folder, "metric")} == {
        "loss": "global_step"
    }
    assert inspect(folder, "config")[-1]["update"] == {"lr": 0.2}


@pytest.mark.parametrize("named", [True, False])
def test_the_callers_run_is_left_running(named):
    with wandb.init(project="tests", dir=os.path.abspath("mine"), settings=SETTINGS) as mine:
        assert train(sinks.WandB(run=mine) if named else sinks.WandB())[0] is mine
        mine.log({"afterwards": 1.0, "global_step": 7})
    stored = list(read("mine"))
    assert curve(stored) == HALVES
    assert curve(stored, "afterwards") == [(7, 1.0)]


def test_wandbs_step_is_read_without_asking_its_service():
    with wandb.init(project="tests", dir=os.path.abspath("mine"), settings=SETTINGS) as mine:
        step = compat.step_reader(mine)
        mine.log({"a": 1}, step=5)
        mine.log({"b": 1})
        assert step() == mine.step == 6
        with mock.patch.dict(vars(mine), _interface=None):
            assert step() == 6


def test_the_callers_run_may_be_disabled():
    with wandb.init(mode="disabled", settings=SETTINGS) as mine:
        assert train(sinks.WandB(run=mine))[0] is mine


def test_a_wrong_option_fails_before_the_first_step():
    with pytest.raises(TypeError, match="entitty"):
        train(offline("run", entitty="me"), at_step(1, pytest.fail))


@pytest.mark.parametrize("stage", [fl.Stage.REACT, fl.Stage.REPORT], ids=["before", "after"])
@pytest.mark.parametrize("period", [1, 4])
def test_the_callers_own_steps_are_kept(stage, period):
    def own(moment):
        link.flush(moment)  # As if the steps were slow.
        mine.log({"mine": moment.iteration}, step=moment.iteration)

    with wandb.init(project="tests", dir=os.path.abspath("mine"), settings=SETTINGS) as mine:
        link = sinks.connect(sink := sinks.WandB())
        step = fl.Events.ITERATION_COMPLETED
        logs = [fl.log(step, sink, probes.output(float), prefix=prefix) for prefix in "ab"]
        loop = fl.Loop(float).using(link, *logs, fl.on(step(fl.every(period)), own, stage=stage))
        loop.run(range(4), start=loop.run(range(4)), epochs=2)
        mine.log({"last": 1}, step=8)
    rows = [history["item"] for history in inspect(folders("mine")[0], "history")]
    assert [row["mine"] for row in rows if "mine" in row] == [*range(period, 9, period)]
    assert rows[-1]["last"] == 1
    for tag in ("a/output", "b/output"):
        points = [(row["global_step"], row[tag]) for row in rows if tag in row]
        assert points == [(n + 1, n % 4) for n in range(8)]


def test_a_table():
    sink = offline("table")
    train(sink, logging(sink, TABLE))
    (path,) = folders("table")[0].glob("files/media/table/samples_*.json")
    stored = json.loads(path.read_text())
    assert (stored["columns"], stored["data"]) == ([*TABLE.columns], [*map(list, TABLE.rows)])


def test_a_resumed_run_whose_id_is_refused_goes_on_in_a_new_one(tmp_path):
    """Offline, the client accepts any id, so the service's refusal is put in by hand."""
    real, ids = wandb.init, []

    def refusing(**options):
        if "id" in options:
            raise wandb.errors.CommError("run was previously created and deleted")
        ids.append((run := real(**options)).id)
        return run

    log = fl.log(fl.Events.ITERATION_COMPLETED, offline("deleted"), probes.clock("epoch"))
    loop = fl.Loop(float).using(log, fl.checkpoint(tmp_path / "run", resume=True))
    with mock.patch.object(wandb, "init", refusing):
        loop.run([1])
        with pytest.warns(fl.LoopWarning, match="cannot continue its run"):
            assert loop.run([1], epochs=2).iteration == 2
    assert len({*ids}) == 2
