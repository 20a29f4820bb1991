"""Each private name of another library's that fnloop uses still does what fnloop needs of it."""

import datetime
import importlib
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from fnloop._data import sources
from fnloop._state.objects import torchmetrics_compat
from fnloop._torch import compat


def test_an_allocation_that_fails_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert compat.is_out_of_memory(caught.value)
    assert not compat.is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_tensors():
    tensor = torch.full([4], 2.0, dtype=torch.bfloat16)
    before = compat.version_of(tensor)
    assert compat.version_of(tensor.add_(1)) == before + 1
    (norm,) = compat.norms([tensor], torch.float32)
    assert (norm.item(), norm.dtype) == (6, torch.float32)
    assert compat.gradient_dtype(nn.Parameter(tensor)) is torch.bfloat16


def test_the_module_of_cuda_graphs_exists():
    assert importlib.util.find_spec("torch._inductor.cudagraph_trees")


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 1


def test_modules():
    norm = nn.BatchNorm1d(1, track_running_stats=False)
    assert compat.buffers_of(norm)["running_mean"] is None
    assert {*compat.MODULE_MEMBERS} <= vars(norm).keys()
    assert compat.module_versions(norm.state_dict()) == {"": {"version": 2}}
    assert [*WithExtraState().state_dict()] == [compat.EXTRA_STATE]


def test_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrappers = (torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU()))
    names = [name for wrapper in wrappers for name, _ in wrapper.named_children()]
    assert names[0] == compat.COMPILED
    assert {*names[1:], FSDP_WRAPPED_MODULE} == compat.WRAPPED - compat.HOLDERS


def test_the_bytes_of_numpys_state():
    state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002 - the global one
    assert compat.numpy_state_bytes() == state["key"].tobytes() + np.intc(state["pos"]).tobytes()


def test_optimizers_schedulers_and_scalers():
    optimizer = SGD([nn.Parameter(torch.ones(1))])
    assert compat.takes_step_hooks(optimizer)
    assert compat.SCALER_STAGES in vars(torch.amp.GradScaler("cpu"))
    assert not compat.takes_step_hooks(SimpleNamespace())
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ConstantLR(optimizer)]
    for outer in (
        lr_scheduler.ChainedScheduler(inner),
        lr_scheduler.SequentialLR(optimizer, inner, [1]),
    ):
        assert [*compat.chained_schedulers(outer)] == inner


def test_submodules_and_non_persistent_buffers():
    model = nn.Sequential(inner := nn.ReLU())
    model.register_buffer("kept", torch.ones(1))
    model.register_buffer("left_out", torch.ones(1), persistent=False)
    assert vars(model)[compat.SUBMODULES] == {"0": inner}
    assert compat.non_persistent_buffers(model) == {"left_out"}


def test_the_keys_of_schedulers_states():
    optimizer = SGD([nn.Parameter(torch.ones(1))], 0.5, 0.9)
    inner = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.StepLR(optimizer, 2)]
    assert inner[0].state_dict()[compat.LAST_RATES] == [0.5]
    state = lr_scheduler.SequentialLR(optimizer, inner, [7]).state_dict()
    assert [each["step_size"] for each in state[compat.CHAINED_SCHEDULERS]] == [1, 2]
    assert state[compat.MILESTONES] == [7]
    phases = lr_scheduler.OneCycleLR(optimizer, 1, 10).state_dict()[compat.ONE_CYCLE_PHASES]
    assert [each["end_step"] for each in phases] == [2, 9]


def test_torchmetrics():
    from torchmetrics import SumMetric

    metric = SumMetric()
    metric.update(2)
    assert (torchmetrics_compat.is_metric(metric), metric.compute()) == (True, 2)
    assert [*torchmetrics_compat.reductions_of(metric)] == ["sum_value"]
    assert dict(torchmetrics_compat.fields_of(metric)) == {"sum_value": 2, "_update_count": 1}
    metric.sum_value = torch.tensor(5.0)
    torchmetrics_compat.forget_result(metric)
    assert (metric.compute(), metric._to_sync) == (5, True)


def test_the_shuffle_buffer_of_a_hugging_face_stream():
    import datasets

    stream = datasets.Dataset.from_dict({"n": [1, 2]}).to_iterable_dataset()
    assert [*map(sources.is_replayed, (stream, stream.shuffle().map(dict)))] == [False, True]


def test_persistent_workers():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert not compat.has_live_workers(loader)
    first = iter(loader)
    assert compat.has_live_workers(loader)
    compat.drop_workers(loader)
    assert iter(loader) is not first


def test_the_names_in_a_shard_index_exist():
    for module, names in compat.SHARD_INDEX_NAMES.items():
        assert names <= set(vars(importlib.import_module(module)))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", datetime.timedelta(seconds=7), 1, 0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_process_groups(one_rank):
    assert set(compat.timeouts_of(one_rank)) == {datetime.timedelta(seconds=7)}
    compat.store_of(one_rank).set("key", "value")
    assert compat.store_of(one_rank).get("key") == b"value"


def test_ddp(one_rank):
    wrapper = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    compat.forward_in_place_of_module(wrapper, wrapper.module.weight.sum).backward()
    assert (wrapper.module.weight.grad.item(), compat.has_rebuilt_buckets(wrapper)) == (1, False)
    assert wrapper(torch.ones(2, 1)).shape == (2, 1)
    assert compat.has_rebuilt_buckets(wrapper)


@pytest.mark.parametrize("loss", [nn.functional.cross_entropy, nn.functional.nll_loss])
def test_the_losses_look_their_kernels_up_on_each_call(loss):
    calls, scores, target = [], torch.ones(1, 2), torch.tensor([0])

    def wrap(kernel):
        return lambda *given: calls.append(given[2:5]) or kernel(*given)

    with compat.class_losses_wrapped(wrap):
        assert compat.is_an_ordinary_result(loss(scores, target, ignore_index=7))
        loss(scores, target, reduction="none")
    loss(scores, target)
    assert calls == [(None, compat.MEAN_REDUCTION, 7), (None, 0, -100)]
