"""What a folder says of its run, and comparing runs."""

import collections
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from kit import EPOCH, STEP, raising, refused, reply, run, warned
from models import batches, linear, scripted, sgd_step
from PIL import Image

import fnloop as fl
from fnloop import at, probes, sinks
from fnloop._cli.main import main

FORMATS = Path(__file__).parents[1] / "checkpoint" / "formats"
SECRET = "hunter2hunter2"
Pair = collections.namedtuple("Pair", "a b")


def saving(folder, **options):
    return fl.checkpoint(folder, resume=True, **options)


def record_in(folder):
    return json.loads((folder / "run.json").read_text())


def status_of(place):
    found = fl.inspect_checkpoints(place)
    assert fl.compare_runs(place)[0]["status"] == found["status"]
    return found["status"]


def test_each_start_and_its_end_are_recorded(tmp_path, capsys):
    seen = []
    run(3, saving(tmp_path), reply(STEP(at(2)), fl.Suspend("a pause")), epochs=3)
    assert (status_of(tmp_path), capsys.readouterr().err) == ("suspended", "")
    with pytest.raises(KeyError):
        run(3, saving(tmp_path), fl.on(STEP(at(5)), raising(KeyError("x"))), epochs=3)
    name = tmp_path / "iteration-00000002.pt"
    assert capsys.readouterr().err == f"Resuming from {name}, after iteration 2.\n"
    assert (main(["inspect", str(tmp_path)]), status_of(tmp_path)) == (0, "failed")
    assert "failed (KeyError: 'x')" in capsys.readouterr().out
    run(
        3,
        saving(tmp_path),
        fl.on(STEP(at(7)), lambda m: seen.append(status_of(tmp_path))),
        epochs=3,
    )
    assert (seen, status_of(tmp_path)) == (["running"], "finished")
    with warned("No step was taken"):
        run(3, saving(tmp_path), epochs=3)
    starts = [
        (e["iteration"], e["end"]["iteration"], e["end"]["status"])
        for e in record_in(tmp_path)["starts"]
    ]
    assert starts == [(0, 2, "suspended"), (2, 5, "failed"), (3, 9, "finished")]
    own = torch.load(fl.latest_checkpoint(tmp_path))["__fnloop__"]["record"]
    assert own["starts"][:2] == record_in(tmp_path)["starts"][:2]


def test_a_rollback_is_no_new_start(tmp_path):
    back = fl.on(STEP(at(2)), lambda m: None if m.rollbacks else fl.Rollback())
    with warned("went back"):
        run(3, saving(tmp_path), back)
    assert [each["end"]["status"] for each in record_in(tmp_path)["starts"]] == ["finished"]


KILLED = """
import os, torch, fnloop as fl
torch.manual_seed(7)
die = fl.on(fl.Events.ITERATION_COMPLETED(fl.at(2)), lambda m: os.kill(os.getpid(), 9))
fl.Loop(abs).run(range(3), fl.checkpoint("out", resume=True, config={"api_key": "%s"}), die)
"""


def test_a_killed_script_with_its_command_and_commit_but_no_secret(tmp_path):
    (tmp_path / "train.py").write_text("")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in ("init -q", "add .", "commit -qm first"):
        subprocess.run([*git, *words.split()], cwd=tmp_path, check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    (tmp_path / "train.py").write_text(KILLED % SECRET)
    given = ["train.py", "--lr", "0.1", "--password", SECRET, f"--hf-token={SECRET}"]
    subprocess.run([sys.executable, *given], cwd=tmp_path)
    record = record_in(tmp_path / "out")
    assert record["command"] == [*given[:4], "***", "--hf-token=***"]
    assert (record["git"], record["seed"]) == ({"commit": commit, "changed": True}, 7)
    assert (SECRET in str(record), status_of(tmp_path / "out")) == (False, "killed")
    run(3, saving(tmp_path / "out"))
    assert [e["end"]["status"] for e in record_in(tmp_path / "out")["starts"]] == [
        "killed",
        "finished",
    ]


@pytest.mark.parametrize(
    ("updated", "status"), [(None, "running"), ("2020-01-01T00:00:00+00:00", "killed")]
)
def test_on_another_host_the_records_age_tells(tmp_path, updated, status):
    copying = fl.on(STEP, lambda m: shutil.copytree(tmp_path / "a", tmp_path / "b") and None)
    run(1, saving(tmp_path / "a"), copying)
    record = record_in(tmp_path / "b")
    record["starts"][-1]["host"], record["updated"] = "another", updated or record["updated"]
    (tmp_path / "b" / "run.json").write_text(json.dumps(record))
    assert status_of(tmp_path / "b") == status


def test_a_record_that_cannot_be_written_does_not_stop_training(tmp_path):
    (tmp_path / ".run.json.partial").mkdir()
    with warned("run.json could not be written"):
        assert run(3, saving(tmp_path)).iteration == 3
    assert status_of(tmp_path) == "finished"


def test_a_scripts_own_file_of_that_name_is_left_alone(tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    run(3, saving(tmp_path))
    assert (record_in(tmp_path), status_of(tmp_path)) == ({"mine": 1}, "finished")


def test_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    with pytest.raises(KeyError):
        run(2, saving(url), fl.mean("loss"), fl.on(STEP(at(3)), raising(KeyError())), epochs=2)
    assert (status_of(url), fl.load_result(url).metrics) == ("failed", {"loss": 1.5})


def test_every_reader_works_while_the_run_writes(tmp_path):
    done, model = threading.Event(), linear()
    plans = [
        saving(tmp_path, when=STEP, keep=1),
        fl.mean("loss", per=STEP),
        fl.keep_best(tmp_path, metric="loss", mode="min"),
    ]
    stop = fl.on(STEP, lambda m: fl.Stop("done") if done.is_set() else None)
    loop = fl.Loop(sgd_step(model, 1e-3)).using(*plans)
    first = loop.run(batches(4))
    thread = threading.Thread(target=lambda: loop.run(batches(4), stop, until_stopped=True))
    thread.start()
    try:
        for _ in range(25):
            assert not any(each["problem"] for each in fl.inspect_checkpoints(tmp_path)["files"])
            assert fl.compare_runs(tmp_path)[0]["progress"]
            fl.diff_checkpoints(tmp_path, tmp_path), fl.best_checkpoint(tmp_path)
            fl.load_checkpoint(tmp_path, linear())
            latest = fl.load_result(tmp_path)
    finally:
        done.set()
        thread.join()
    assert latest.iteration > first.iteration


def test_load_result_needs_no_class_of_the_scripts(tmp_path):
    total = fl.fold("total", STEP, Pair(0, 0), lambda pair, m: Pair(pair.a + 1, 0))
    plans = [scripted("loss", 3, 1, 2), fl.collect("all", float), total]
    result = run(2, saving(tmp_path), *plans, epochs=3)
    for place in (tmp_path, fl.latest_checkpoint(tmp_path)):
        loaded = fl.load_result(place)
        for name in ("status", "reason", "clock", "metrics", "history", "results"):
            assert getattr(loaded, name) == getattr(result, name)
    assert loaded.best("loss", mode="min").epoch == 2
    assert len(loaded.plot().axes) == 1
    with refused(ValueError, "pass the checkpoint's path"):
        run(2, start=loaded)


def sweep(folder):
    for lr, scores in {0.1: (0.5, 0.9, 0.7), 0.2: (0.4, 0.3, 0.2)}.items():
        own = folder / f"lr-{lr}"
        config = {"optim": {"lr": lr, "wd": 0}, "out": str(own), "note": f"\x1b[31m{lr}" * 20}
        plans = [scripted("val/score", *scores), fl.mean("loss"), saving(own, config=config)]
        run(2, *plans, fl.keep_best(own, metric="val/score", mode="max"), epochs=3)
    return sorted(folder.iterdir())


def test_compare_gives_only_the_settings_that_differ_and_the_best_values(tmp_path):
    rows = fl.compare_runs(*sweep(tmp_path))
    assert [{*row["settings"]} for row in rows] == [{"optim.lr", "note"}] * 2
    assert [row["metrics"]["val/score"]["best"]["value"] for row in rows] == [0.9, 0.4]
    assert rows[0]["metrics"]["val/score"]["last"] == {"value": 0.7, "iteration": 6, "epoch": 3}


def test_the_table_fits_the_terminal_and_has_a_row_for_anything(tmp_path, capsys, monkeypatch):
    first, _ = sweep(runs := tmp_path / "runs")
    (runs / "empty").mkdir()
    (runs / "notes.txt").write_text("a note")
    for number in "12":
        shutil.copytree(FORMATS / number, runs / f"format-{number}")
    for path in shutil.copytree(first, runs / "cut").glob("iteration-*"):
        path.write_bytes(path.read_bytes()[:500])
    places = sorted(map(str, runs.iterdir()))
    monkeypatch.setenv("COLUMNS", "60")
    assert main(["compare", "--plot", str(tmp_path / "a.png"), *places]) == 1
    shown = capsys.readouterr().out
    assert (max(map(len, shown.splitlines())) <= 60, "\x1b" in shown) == (True, False)
    assert Image.open(tmp_path / "a.png").format == "PNG"
    main(["compare", "--json", *places])
    statuses = [row["status"] for row in json.loads(capsys.readouterr().out)]
    assert statuses == ["damaged", "no run", *["suspended"] * 2, *["finished"] * 2, "no run"]
    assert main(["compare", str(runs / "absent")]) == 2
    assert "absent does not exist" in capsys.readouterr().err


def test_without_a_config_the_command_lines_are_compared(tmp_path, monkeypatch):
    for name, words in {
        "a": "--lr 0.1 --wd=0 depth=2",
        "b": "--lr -3 --wd=0 depth=4 --amp",
    }.items():
        monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
        run(1, saving(tmp_path / name))
    assert [row["settings"] for row in fl.compare_runs(tmp_path / "a", tmp_path / "b")] == [
        {"lr": "0.1", "depth": "2"},
        {"lr": "-3", "depth": "4", "amp": True},
    ]


def test_comparing_reads_no_weights(tmp_path):
    run(1, fl.checkpoint(tmp_path, {"large": torch.ones(2**20)}, resume=True), fl.mean("loss"))
    (tmp_path / "run.json").unlink()
    path = fl.latest_checkpoint(tmp_path)
    path.write_bytes(path.read_bytes().replace(torch.ones(64).numpy().tobytes(), bytes(256), 1))
    assert fl.load_result(tmp_path).metrics == {"loss": 1.0}
    assert fl.compare_runs(tmp_path)[0]["status"] == "finished"
    with refused(ValueError, "damaged"):
        fl.inspect_checkpoints(tmp_path)


def test_tensorboards_hparams_table_has_each_run_once(tmp_path):
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    for lr in (0.1, 0.2):
        for epochs in (1, 2, 3):
            board = sinks.TensorBoard(own := tmp_path / str(lr))
            named = fl.log(fl.Events.STARTED, board, probes.hyperparameters({"amp": True}))
            keeping = saving(own, config={"optim": {"lr": lr}, "name": "a", "token": SECRET})
            run(2, scripted("loss", 3, 2, lr), fl.log(EPOCH, board), named, keeping, epochs=epochs)
    events = plugin_event_multiplexer.EventMultiplexer()
    events.AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(tmp_path))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=9, allowed_statuses=api_pb2.Status.values()
    )
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    assert groups.total_size == 2
    for group, lr in zip(groups.session_groups, (0.1, 0.2), strict=True):
        values = {k: getattr(v, v.WhichOneof("kind")) for k, v in group.hparams.items()}
        assert values == {"optim/lr": lr, "name": "a", "token": "***", "amp": True}
        (metric,) = group.metric_values
        assert (len(group.sessions), metric.name.tag, metric.value) == (
            1,
            "loss",
            pytest.approx(lr),
        )


def test_the_result_of_a_failed_run_says_so(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(3, saving(tmp_path, when=STEP), fl.on(STEP(at(3)), lambda moment: 1 / 0))
    assert fl.load_result(tmp_path).reason == "failed: ZeroDivisionError: division by zero"
