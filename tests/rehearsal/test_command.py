"""`fnloop inspect` and `fnloop diff`."""

import argparse
import dataclasses
import json
import pathlib
import subprocess
import sys

import pytest
import torch
from checkpoint.job import Job
from distributed.cluster import wrapped
from kit import refused
from models import echo, linear

import fnloop as fl
from fnloop._cli.main import main


def trained(folder, epochs=2, rate=0.01):
    job = Job("loader")
    job.optimizer.param_groups[0]["eps"] = rate
    config = argparse.Namespace(rate=rate, paths={"data": pathlib.Path("a\x1b[2J")})
    job.loop.run(
        job.data,
        fl.checkpoint(folder, job.state, resume=True, config=config),
        fl.keep_best(folder, {"model": job.model}, "val/loss", mode="min"),
        fl.on(fl.Events.EPOCH_COMPLETED, lambda m: fl.Publish({"odd": torch.nan})),
        epochs=epochs,
    )
    return str(folder)


@pytest.fixture
def called(capsys):
    def call(*arguments):
        capsys.readouterr()
        return main([*map(str, arguments)]), *capsys.readouterr()

    return call


@pytest.mark.parametrize("on_a_url", [False, True])
def test_inspect(tmp_path, called, on_a_url):
    place = trained(f"memory://{tmp_path.name}" if on_a_url else tmp_path)
    status, text, errors = called("inspect", place)
    assert (status, errors, "\x1b" in text) == (0, "", False)
    for expected in (
        "finished",
        "iteration 12, epoch 2",
        "Adam",
        "val/loss",
        "paths.data",
        "best-",
    ):
        assert expected in text
    found = json.loads(called("inspect", "--json", f"{place}/iteration-00000006.pt")[1])
    assert (found["status"], found["progress"]["iteration"]) == ("under way", 6)
    assert found["objects"]["model"] == {
        "class": "Sequential",
        "tensors": 9,
        "values": 100,
        "bytes": 404,
    }
    assert (found["config"]["rate"], found["versions"]["torch"]) == (0.01, torch.__version__)
    assert found["metrics"]["odd"]["last"]["value"] == "nan"


def test_a_file_of_format_1(called):
    status, text, _ = called("inspect", pathlib.Path(__file__).parents[1] / "checkpoint/formats/1")
    assert (status, "format 1" in text, "suspended" in text) == (0, True, True)


def test_a_damaged_foreign_or_missing_file_gets_one_line(tmp_path, called):
    newest = fl.latest_checkpoint(trained(tmp_path))
    newest.write_bytes(newest.read_bytes()[:-100])
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "empty").mkdir()
    for name, cause in {
        "": "iteration-00000012.pt is damaged",
        newest.name: "is damaged",
        "notes.txt": "not a",
        "empty": "holds no checkpoint",
        "absent": "does not exist",
    }.items():
        status, _, errors = called("inspect", tmp_path / name)
        assert (status > 0, errors.count("\n"), cause in errors) == (True, 1, True), errors
    assert called("diff", tmp_path / "absent", tmp_path)[0] == 2


def test_diff(tmp_path, called):
    trained(tmp_path / "resumed", epochs=1)
    whole, resumed = trained(tmp_path / "whole"), trained(tmp_path / "resumed")
    assert called("diff", whole, resumed)[:2] == (0, "The checkpoints are equal.\n")
    status, text, _ = called("diff", whole, other := trained(tmp_path / "other", rate=0.5))
    assert (status, "config/rate: 0.01 against 0.5" in text) == (1, True)
    assert "32 of 32 values differ" in fl.diff_checkpoints(whole, other)["model/0.weight"]


def test_diff_of_fingerprints(tmp_path, called):
    for name, data in {"a": [1, 2], "b": [1, 2], "c": [1, 3]}.items():
        fl.Loop(lambda batch: 0).run(data, fl.fingerprint(tmp_path / name, {}))
    assert called("diff", tmp_path / "a", tmp_path / "b")[0] == 0
    assert called("diff", tmp_path / "a", tmp_path / "c")[:2] == (
        1,
        "The runs first differ at iteration 2, on rank 0, in:\n  batch\n",
    )


def save_linear(folder, seed):
    saving = fl.checkpoint(folder, {"model": wrapped(linear(seed), "fsdp")}, resume=True)
    fl.Loop(echo).run([1], saving)


def test_sharded_checkpoints(two, tmp_path):
    two(save_linear, tmp_path / "sharded", 0)
    for seed in (0, 1):
        save_linear(tmp_path / str(seed), seed)
    assert fl.inspect_checkpoints(tmp_path / "sharded")["objects"]["model"]["values"] == 15
    found = [[*fl.diff_checkpoints(tmp_path / "sharded", tmp_path / name)] for name in "01"]
    assert found == [[], ["model/weight", "model/bias"]]


@dataclasses.dataclass
class Own:
    value: int


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's count of memory.")
def test_a_large_file_needs_neither_memory_nor_the_users_classes(tmp_path):
    holding = fl.fold("own", fl.Events.STARTED, Own(1), lambda state, moment: state)
    state = {"model": torch.nn.Linear(5000, 5000)}
    fl.Loop(echo).run([1], holding, fl.checkpoint(tmp_path, state, resume=True))
    program = """
import sys, fnloop as fl, fnloop._interop.inspecting as module
pages = lambda: int(open("/proc/self/statm").read().split()[1])
before, describe = pages(), module._description
module._description = lambda file: print(pages() - before) or describe(file)
print(fl.inspect_checkpoints(sys.argv[1])["objects"]["model"]["bytes"])
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    pages, size = map(int, printed.split())
    assert pages * 4096 < size / 4


def test_help_and_version_do_not_load_torch():
    program = "import sys, fnloop._cli.main, fnloop._debug.rehearsal.processes\n"
    program += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    script = pathlib.Path(sys.executable).with_name("fnloop")
    assert subprocess.check_output([script, "--version"], text=True).startswith("fnloop 0.")


def test_a_resumed_run_refuses_another_config(tmp_path):
    def run(epochs, config):
        fl.Loop(echo).run(
            [1], fl.checkpoint(tmp_path, {}, resume=True, config=config), epochs=epochs
        )

    run(1, {"own": Own(1), "fn": lambda: 0, "object": object(), "tags": {"a", "b"}})
    with refused(ValueError, "own.value was 1 and is now 3; in the config, new was absent"):
        run(2, {"own": Own(3), "fn": lambda: 0, "object": object(), "tags": {"b", "a"}, "new": 1})
