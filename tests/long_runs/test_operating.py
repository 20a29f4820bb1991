"""Keeping good files, hangs, signals, stopped runs and forks."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from distributed.cluster import Cluster, rank, wrapped
from kit import EPOCH, STEP, record, refused, run, warned
from models import echo, linear, scripted

import fnloop as fl
from fnloop import at, every, probes, sinks


def saved(folder):
    return sorted(int(path.stem.rpartition("-")[2]) for path in folder.glob("iteration-*.pt"))


def scaling(folder, factors, kind=None, **options):
    model = wrapped(linear(), kind) if kind else linear()
    saving = fl.checkpoint(folder, {"model": model}, resume=True, when=STEP, **options)
    own = getattr(model.weight.data, "to_local", lambda: model.weight.data)()
    fl.Loop(own.mul_).run(factors[rank()] if kind else factors, saving)
    return model


def one_bad_shard(folder):
    with pytest.raises((FloatingPointError, RuntimeError), match="model/weight is not finite"):
        scaling(folder, [[1] * 4, [1, math.inf, 1, 1]], "fsdp", keep=1)


def test_a_shard_that_is_not_finite(tmp_path):
    with closing(Cluster(2)) as two:
        two(one_bad_shard, tmp_path)
    assert [path.name[:21] for path in tmp_path.glob("it*")] == ["iteration-00000001.pt"] * 2


def test_keeping_all_files_or_milestones(tmp_path):
    scaling(tmp_path / "all", [1] * 4, keep=None)
    scaling(tmp_path / "some", [1] * 8, keep=1, also_keep=every(3))
    assert (saved(tmp_path / "all"), saved(tmp_path / "some")) == ([1, 2, 3, 4], [3, 6, 8])
    with refused(ValueError, "also_keep=every(1000)"):
        scaling(tmp_path, [1], also_keep=every(seconds=60))


HANGING = """
import time, fnloop as fl
def stuck(batch):
    time.sleep(0.1 if batch < 12 else 99)
inner = fl.on(fl.Events.EPOCH_COMPLETED, lambda m: fl.Loop(stuck).run(range(13), parent=m))
slow = fl.before_save(lambda state, clock: time.sleep(1))
saving = fl.checkpoint("a", {}, resume=True, when=fl.Events.ITERATION_COMPLETED(fl.at(1)))
fl.Loop(stuck).run(range(10), fl.watchdog(0.6), saving, slow, inner)
"""


def test_the_watchdog_ends_a_hang_and_counts_evaluations_and_saves_as_progress(tmp_path):
    command = [sys.executable, "-c", HANGING]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 124, done.stderr
    assert "at iteration 10 (epoch 1), in an inner run at iteration 13" in done.stderr
    assert "in stuck" in done.stderr


def test_the_watchdog_ends_with_its_run():
    run(3, fl.watchdog(60))
    assert "fnloop-watchdog" not in [each.name for each in threading.enumerate()]


def sending(number, iteration, on_rank=0):
    def send(moment):
        if moment.rank == on_rank:
            os.kill(os.getpid(), number)

    return fl.on(STEP(at(iteration)), send)


def test_the_first_signal_prints_one_line(tmp_path, capfd):
    with pytest.raises(SystemExit):
        run(3, sending(signal.SIGTERM, 1), fl.checkpoint(tmp_path, {}, resume=True))
    (line,) = capfd.readouterr().err.strip().splitlines()
    assert "saves after this iteration" in line
    assert "a second Ctrl-C stops it at once" in line


def asked_to_save(folder, on_rank):
    fired, asked = [], fl.on_signal(signal.SIGUSR1)
    saving = fl.checkpoint(folder, {}, resume=True, when=asked)
    result = run(5, sending(signal.SIGUSR1, 2, on_rank), record(fired, asked), saving)
    return fired, result.iteration, signal.getsignal(signal.SIGUSR1)


def test_a_signal_as_a_trigger(two, tmp_path):
    expected = ([2], 5, signal.SIG_DFL)
    assert asked_to_save(tmp_path / "one", 0) == expected
    assert two(asked_to_save, tmp_path / "two", 1) == [expected] * 2
    assert saved(tmp_path / "one") == saved(tmp_path / "two") == [2, 5]
    with refused(ValueError, "SIGTERM makes fl.checkpoint save and exit"):
        run(1, fl.checkpoint(tmp_path, {}, resume=True, when=fl.on_signal(signal.SIGTERM)))


def test_a_stopped_run_can_be_continued_on_purpose(tmp_path):
    plans = scripted("loss", 1, 2, 2, 2, 2, 2, 2), fl.early_stop("loss", mode="min", patience=2)
    plans += (fl.checkpoint(tmp_path, {}, resume=True),)
    assert run(1, *plans, epochs=7).epoch == 3
    with warned("pass continue_stopped=True"):
        assert run(1, *plans, epochs=7).epoch == 3
    result = run(1, *plans, epochs=7, continue_stopped=True)
    assert (result.epoch, result.status) == (5, fl.Status.STOPPED)


def test_a_fork_leaves_its_parents_curves(tmp_path):
    def train(name, **options):
        fl.Loop(echo).run(
            [1],
            scripted("loss", 1, 2, 3, 4, 5),
            fl.log(EPOCH, sinks.JsonLines(tmp_path / "log"), probes.metrics()),
            fl.keep_best(tmp_path / name, {}, "loss", mode="min"),
            fl.checkpoint(tmp_path / name, {}, resume=True, keep=None),
            **options,
        )
        runs = {}
        for row in map(json.loads, (tmp_path / "log").read_text().splitlines()):
            runs.setdefault(row["run"], []).append(row["step"])
        return [*runs.values()]

    train("parent", epochs=4)
    curves = train("fork", epochs=3, start=tmp_path / "parent/iteration-00000002.pt")
    assert curves == [[1, 2, 3, 4], [3]]
    curves = train("longer", epochs=5, start=fl.latest_checkpoint(tmp_path / "parent"))
    assert curves == [[1, 2, 3, 4, 5], [3]]
