"""Signals, rollbacks and curves on two ranks."""

import math
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoint.job import Augmented
from distributed.cluster import rank, weights, wrapped
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kit import STEP, Stream, refused, reply
from models import assert_identical, batches, curves, forward_of, linear, sgd_step
from torch.utils.data import DataLoader, DistributedSampler

import fnloop as fl
from fnloop import at, every, probes, sinks
from fnloop._torch import compat


class Counted(Augmented):
    """It counts the loads of all its workers, and is slow on one rank."""

    def __init__(self, pause):
        super().__init__(pause)
        self.loads = multiprocessing.get_context("fork").Value("i", 0, lock=False)

    def __getitem__(self, index):
        self.loads.value += 1
        return super().__getitem__(index)


def with_workers(folder, signalled_at=None, skips=()):
    model, dataset = wrapped(linear(), "ddp"), Counted(0.05 * rank() * bool(signalled_at))
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    data = DataLoader(dataset, 1, sampler=DistributedSampler(dataset), **options)

    def signal_the_job(moment):
        signal.raise_signal(signal.SIGTERM)
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
        time.sleep(0.1 * (1 - rank()))
        dataset.loads.value = 0

    plans = [
        fl.checkpoint(
            folder,
            {"model": model, "optimizer": (step := sgd_step(model)).update.optimizers[0]},
            resume=True,
        )
    ]
    plans += [fl.on(STEP(at(signalled_at)), signal_the_job, commands=False)] if signalled_at else []
    with suppress(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
        patch.setattr("fnloop._distributed.coordinator._SECONDS_APART", 1e6)
        patch.setattr("fnloop._interpreter.bus.EventBus.next_command", lambda self: (99, False))
        fl.Loop(step).run(data, *plans, fl.skip_batches(*skips))
    return dataset.loads.value if signalled_at else weights(model)


@pytest.mark.parametrize("skips", [(), (18,)])
def test_a_signal_that_kills_the_workers_saves_without_reading_the_epoch_again(
    two, tmp_path, skips
):
    assert two(with_workers, tmp_path / "cut", 17, skips) == [0, 0]
    assert 17 <= fl.inspect_checkpoints(tmp_path / "cut")["progress"]["iteration"] <= 18
    resumed = two(with_workers, tmp_path / "cut", None, skips)
    assert_identical(resumed, two(with_workers, tmp_path / "whole", None, skips))


def with_best_files(folder, bad, evaluations, saves, recovers):
    model, data = wrapped(linear(), "ddp"), batches(*[8] * 60, seed=rank())
    for number in bad:
        data[number - 1][0].fill_(math.nan)
    step, scoring = sgd_step(model), fl.Loop(forward_of(model))
    state = {"model": model, "optimizer": step.update.optimizers[0]}
    scoring = scoring.using(fl.mean("loss", lambda out: out.loss))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The run went back")
        result = fl.Loop(step).run(
            data,
            fl.evaluate("val", scoring, batches(8), model=model, when=STEP(every(evaluations))),
            fl.keep_best(folder, {"model": model}, "val/loss", mode="min", keep=20),
            fl.checkpoint(folder, state, resume=True, when=STEP(every(saves))),
            fl.recover(factor=99) if recovers else fl.skip_batches(*bad),
        )
    best = {path.name: torch.load(path)["model"] for path in folder.glob("best-*")}
    return best, dict(result.history), weights(model)


@settings(max_examples=settings.default.max_examples // 50)
@given(
    bad=st.sets(st.integers(1, 30).map(lambda n: 2 * n), min_size=1, max_size=2),
    evaluations=st.integers(2, 9),
    saves=st.integers(5, 30),
)
@example(bad={19}, evaluations=5, saves=20)
@example(bad={38}, evaluations=5, saves=20)
def test_a_rollback_leaves_the_best_files_of_a_run_that_skips(two, bad, evaluations, saves):
    with tempfile.TemporaryDirectory() as root:
        rolled = two(with_best_files, Path(root, "rolled"), bad, evaluations, saves, True)
        fresh = two(with_best_files, Path(root, "fresh"), bad, evaluations, saves, False)
    assert_identical(rolled, fresh)


def logging_a_mean(folder, data, *plans):
    log = fl.log(STEP, sinks.TensorBoard(folder), probes.metrics())
    saving = fl.checkpoint(folder, {}, resume=True)
    mean = fl.mean("loss", lambda out: out + 10 * rank())
    fl.Loop(float).run(data, mean, log, saving, *plans)


@pytest.mark.parametrize("ending", ["a stream", "resumed", "stopped"])
def test_each_step_has_only_the_value_of_all_ranks(two, tmp_path, ending):
    data = [1, 3, 5, 7] if ending == "stopped" else Stream([1, 3, 5])
    for iteration in (2, 3) if ending == "resumed" else ():
        two(logging_a_mean, tmp_path, data, reply(STEP(at(iteration)), fl.Suspend()))
    two(logging_a_mean, tmp_path, data, *[reply(STEP(at(3)), fl.Stop())] * (ending == "stopped"))
    assert curves(tmp_path)["loss"] == [(1, 6), (2, 7), (3, 8)]


def on_swapped_hosts(root):
    def train(host):
        return fl.Loop(float).run([1], fl.checkpoint(root / str(host), resume=True))

    train(rank())
    with refused(FileNotFoundError, "Give rank 0 to the same host as before"):
        train(1 - rank())


def test_checkpoints_on_another_ranks_disk_are_not_passed_over(two, tmp_path):
    two(on_swapped_hosts, tmp_path)


def with_a_store_that_never_answers():
    store = mock.Mock(compare_set=lambda *given: threading.Event().wait())
    with mock.patch.object(compat, "store_of", return_value=store), refused(TypeError, "float"):
        fl.Loop(float).run([None])


def test_an_error_ends_the_run_even_if_the_store_is_out_of_reach(two):
    two(with_a_store_that_never_answers)
