"""Real interruptions of real processes, each resumed in a new one."""

import functools
import multiprocessing
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from checkpoint import job
from models import assert_identical, curves


def launch(folder, *arguments, status=0):
    """Run the job in a new process, and return its output. Only the imports are done before."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torchmetrics", "fnloop"])
    process = context.Process(target=job.launched, args=(Path(folder), [*map(str, arguments)]))
    process.start()
    process.join(120)
    process.kill()
    output = Path(folder, "output").read_text()
    assert process.exitcode == status, output
    return output


def outcome(folder):
    best = sorted(path.name for path in Path(folder).glob("best-*"))
    return [torch.load(Path(folder, "outcome.pt")), curves(folder), best]


@functools.cache
def unbroken(data):
    with tempfile.TemporaryDirectory() as folder:
        launch(folder, "--data", data)
        return outcome(folder)


def saved_at(folder):
    return max(int(path.stem.rpartition("-")[2]) for path in folder.glob("iteration-*.pt"))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        pytest.param("plain", ["--at", 7], id="at an epoch's end"),
        pytest.param("plain", ["--at", 11, "--every", 4], id="in mid-epoch"),
        pytest.param("workers", ["--at", 11, "--every", 4], id="with augmenting workers"),
        pytest.param("stream", ["--at", 5, "--every", 3], id="on a stream without a length"),
        pytest.param("grouped", ["--at", 5, "--every", 2], id="during accumulation"),
    ],
)
def test_killed(tmp_path, data, options):
    launch(tmp_path, "--data", data, *options, status=-signal.SIGKILL)
    launch(tmp_path, "--data", data)
    assert_identical(outcome(tmp_path), unbroken(data))


@pytest.mark.parametrize(
    ("data", "options", "status", "saved"),
    [
        ("plain", ["--signal", "SIGTERM", "--at", 9], 143, [9]),
        ("plain", ["--signal", "SIGUSR1", "--at", 6], 128 + signal.SIGUSR1, [6]),
        ("workers", ["--signal", "SIGTERM", "--at", 9, "--group"], 143, [9]),
        ("workers", ["--signal", "SIGINT", "--at", 9, "--group"], 1, [9]),
        (
            "slow workers",
            ["--signal", "SIGTERM", "--at", 8, "--group", "--where", "fetch"],
            143,
            [8, 9],
        ),
        ("slow workers", ["--signal", "SIGTERM", "--at", 1, "--group", "--where", "val"], 143, [6]),
    ],
)
def test_signalled(tmp_path, data, options, status, saved):
    output = launch(tmp_path, "--data", data, *options, status=status)
    assert "closed" in output.splitlines()
    assert output.endswith("KeyboardInterrupt\n") == ("SIGINT" in options)
    assert saved_at(tmp_path) in saved
    launch(tmp_path, "--data", data)
    assert_identical(outcome(tmp_path), unbroken(data))


def test_a_signal_in_mid_fetch_keeps_the_loaders_place(tmp_path):
    options = ["--signal", "SIGTERM", "--at", 8, "--group", "--where", "fetch"]
    launch(tmp_path, "--data", "slow loader", *options, status=143)
    assert "Finding the place" not in launch(tmp_path, "--data", "slow loader")
    assert_identical(outcome(tmp_path), unbroken("slow loader"))


@pytest.mark.parametrize(
    ("signals", "hang_up", "status", "saved"),
    [
        pytest.param(None, signal.SIG_DFL, 129, [3], id="the terminal is closed"),
        pytest.param(None, signal.SIG_IGN, 0, [9], id="under nohup"),
        ([signal.SIGTERM, signal.SIGTERM, signal.SIGHUP], signal.SIG_DFL, 143, [3]),
        ([signal.SIGTERM, signal.SIGINT], signal.SIG_DFL, 143, [3]),
        ([signal.SIGINT, signal.SIGTERM], signal.SIG_DFL, 1, [3]),
        ([signal.SIGINT, signal.SIGINT], signal.SIG_DFL, 1, []),
    ],
)
def test_only_a_second_ctrl_c_cuts_the_save_short(tmp_path, signals, hang_up, status, saved):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torchmetrics", "fnloop"])
    process = context.Process(
        target=job.printing_until_signalled, args=(tmp_path, signals, hang_up)
    )
    process.start()
    process.join(120)
    assert process.exitcode == status
    assert [int(path.stem[-8:]) for path in tmp_path.glob("*.pt")] == saved
