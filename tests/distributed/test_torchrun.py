import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from distributed.test_resuming import train
from models import assert_identical, curves

TESTS = Path(__file__).parents[1]
RAISING = """
import torch, fnloop as fl
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
def step(batch):
    if torch.distributed.get_rank() == 1:
        raise LookupError("the cause")
    model(batch).sum().backward()
fl.Loop(step).run([torch.ones(1)])
"""
ENDING = """
import atexit, pathlib
def count_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(f"<{sum('gloo' in name for name in names)} threads>")
atexit.register(count_threads)
import torch, fnloop as fl
torch.distributed.init_process_group("gloo")
fl.Loop(str).run([1])
torch.distributed.destroy_process_group()
"""


def torchrun(*arguments, status=0, ranks=2):
    command = [
        sys.executable,
        "-m",
        "fnloop._debug.rehearsal.torchrun",
        f"--nproc-per-node={ranks}",
        *map(str, arguments),
    ]
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        try:
            output = launcher.communicate(timeout=150)[0]
        finally:
            launcher.terminate()  # It then ends its ranks.
    assert launcher.returncode == status, output
    return output


def test_the_demo(tmp_path):
    output = torchrun("-m", "fnloop.demo", "--out", tmp_path, "--epochs", 4)
    assert output.count("Validation accuracy") == 1
    assert output.count("val/accuracy") == 4
    assert curves(tmp_path)["val/accuracy"][-1] == (4 * 23, pytest.approx(0.985, abs=0.015))


@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_a_killed_rank_is_restarted_and_the_run_resumes_bit_for_bit(two, tmp_path, kind):
    output = torchrun("--max-restarts=1", "-m", "distributed.test_resuming", tmp_path, kind)
    assert "exitcode: -9" in output or "exitcode: 1" in output
    outcomes = [pickle.loads((tmp_path / f"rank {rank}").read_bytes()) for rank in range(2)]
    assert_identical(outcomes, two(train, tmp_path / "whole", kind))


def test_a_rank_that_raises_ends_the_job_with_its_error(tmp_path):
    (script := tmp_path / "script.py").write_text(RAISING)
    assert "LookupError: the cause" in torchrun(script, status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_no_gloo_thread_is_left_to_abort_the_process_as_python_shuts_down(tmp_path):
    (script := tmp_path / "script.py").write_text(ENDING)
    assert torchrun(script).count("<0 threads>") == 2
