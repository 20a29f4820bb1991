"""Programs as they are written for CUDA. `make test-gpu` runs them."""

import copy
import subprocess
import sys

import pytest
import torch
from devices.usual_job import pause, train
from models import assert_identical
from torch import nn

import fnloop as fl

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    """The last GPU, which is not the current one if there are several."""
    torch.use_deterministic_algorithms(True)
    yield f"cuda:{torch.cuda.device_count() - 1}"
    torch.use_deterministic_algorithms(False)


def broken_and_whole(root, device, options):
    train(root / "broken", device, pause(8), **options)
    return train(root / "broken", device, **options), train(root / "whole", device, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pin_memory": True, "num_workers": 2, "persistent_workers": True},
        {"fused": True},
        {"precision": torch.bfloat16, "group": 2},
        {"precision": torch.float16},
        {"precision": torch.float16, "fused": True},
        {"compiled": "default"},
    ],
    ids=str,
)
def test_the_usual_job_resumes_bit_for_bit(tmp_path, device, options):
    assert_identical(*broken_and_whole(tmp_path, device, options))


def test_a_default_device_changes_nothing(tmp_path, device):
    torch.set_default_device(device)
    try:
        resumed, _ = broken_and_whole(tmp_path, device, {})
    finally:
        torch.set_default_device(None)
    assert_identical(resumed, train(tmp_path / "plain", device))


def test_a_run_from_a_gpu_resumes_on_the_cpu(tmp_path, device):
    train(tmp_path, device, pause(8))
    assert len(train(tmp_path, "cpu")[3]["val/loss"]) == 3


def with_device_ids(root):
    torch.use_deterministic_algorithms(True)
    try:
        return broken_and_whole(root, torch.cuda.current_device(), {"pin_memory": True})
    finally:
        torch.use_deterministic_algorithms(False)


def test_ddp_with_device_ids_resumes_bit_for_bit(gpus, tmp_path):
    for resumed, whole in gpus(with_device_ids, tmp_path):
        assert_identical(resumed, whole)


def accumulated(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).cuda()
    data = [(torch.randn(4, 4), torch.randint(3, [4])) for _ in range(12)]
    forward = fl.supervised(wrap(model), nn.functional.cross_entropy)
    step = fl.train_step(forward, model, torch.optim.SGD(model.parameters(), lr=0.1))
    result = fl.Loop(step).run(fl.grouped(data, 3), fl.collect("logits", lambda o: o.prediction))
    return model.state_dict(), result.results["logits"]


def test_accumulation_under_cuda_graphs_equals_eager():
    graphed = accumulated(lambda model: torch.compile(model, mode="reduce-overhead"))
    torch.testing.assert_close(graphed, accumulated(lambda model: model), rtol=1e-3, atol=1e-4)


def extra_memory(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def test_resuming_and_averaging_hold_no_second_copy(tmp_path):
    model = nn.Linear(2048, 2048, device="cuda", dtype=torch.bfloat16)
    saving = fl.checkpoint(tmp_path, {"model": model}, resume=True)
    averaging = fl.ema(model, copy.deepcopy(model).float())
    fl.Loop(str).run([0], saving)
    resuming = extra_memory(lambda: fl.Loop(str).run([0], saving, epochs=2))
    updating = extra_memory(lambda: fl.Loop(str).run([0], averaging))
    assert max(resuming, updating) < model.weight.nbytes / 4


def test_cudnn_dropout_gets_a_warning(tmp_path):
    saving = fl.checkpoint(tmp_path, {"rnn": nn.LSTM(2, 2, 2, dropout=0.5).cuda()}, resume=True)
    with pytest.warns(fl.LoopWarning, match="cuDNN keeps the dropout state of the LSTM"):
        fl.Loop(str).run([0], saving)


def test_the_demo_picks_the_gpu(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("google_crc32c")
    command = [sys.executable, "-m", "fnloop.demo", "--out", tmp_path, "--epochs", "2"]
    assert "on cuda:0" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
