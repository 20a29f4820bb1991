"""Tensor parallelism, HSDP and their mix; and state that each rank has for itself."""

import argparse
import functools
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint.job import X, Y
from checkpoint.pausing import pause
from distributed.cluster import rank, weights, wrapped
from distributed.test_torchrun import torchrun
from kit import EPOCH, STEP, refused, run, warned
from models import assert_identical, echo, forward_of, linear
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import SumMetric

import fnloop as fl
from fnloop import probes, sinks

SHAPES = {"tp": (1, 4), "hsdp": (2, 2), "fsdp over tp": (2, 2), "fsdp": (4, 1)}
pytestmark = pytest.mark.timeout(240)
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU there")


def device():
    return "cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu"


@functools.cache
def mesh_of(shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device(), shape, mesh_dim_names=("dp", "tp"))


def split(kind):
    """The model, and the mesh that the data is split over."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 3)).to(device())
    if kind is None:
        return model, None
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    mesh = mesh_of(SHAPES[kind])
    if "tp" in kind:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    data_parallel = mesh if kind == "hsdp" else mesh["dp"]
    return model if kind == "tp" else fully_shard(model, mesh=data_parallel), data_parallel


def train(folder, kind, *plans, **options):
    model, mesh = split(kind)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    forward, size = fl.on_device(forward_of(model), device()), 8 // (mesh.size() if mesh else 1)
    step = fl.train_step(forward, model, optimizer, clip_norm=0.1, **options)
    scores = fl.plan(
        fl.mean("loss", lambda out: out.loss),
        fl.metric("seen", SumMetric(), lambda out: (len(out.target),)),
        fl.collect("targets", lambda out: out.target),
    )
    data = TensorDataset(X, Y)
    result = fl.Loop(step, data_parallel=mesh).run(
        fl.grouped(fl.loader(data, size, shuffle=True), 2),
        scores,
        fl.step_metrics(),
        fl.evaluate("val", fl.Loop(forward).using(scores), fl.loader(data, size), model=model),
        fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True),
        *plans,
        epochs=3,
    )
    collected = sum(map(len, result.results.get("val/targets", ())))
    return weights(model), dict(result.metrics), result.samples, collected


def cut_and_whole(folder, kind):
    train(folder / "cut", kind, pause(4))
    return train(folder / "cut", kind), train(folder / "whole", kind)


@needs_fsdp
@pytest.mark.parametrize("kind", ["tp", "hsdp", "fsdp over tp"])
def test_a_mesh_equals_one_process_and_resumes_bit_for_bit(four, tmp_path, kind):
    alone = train(tmp_path / "alone", None)
    assert alone[2:] == (3 * 46, 46)
    for resumed, whole in four(cut_and_whole, tmp_path, kind):
        assert_identical(resumed, whole)
        torch.testing.assert_close(whole, alone, rtol=1e-3, atol=1e-4)


def on_another_mesh(folder, before, after):
    train(folder, before, pause(4))
    with warned("split as before") if rank() == 0 else nullcontext():
        return train(folder, after)


@needs_fsdp
@pytest.mark.parametrize("kinds", [("fsdp over tp", "fsdp"), ("hsdp", "tp")])
def test_resuming_on_another_mesh(four, tmp_path, kinds):
    alone = train(tmp_path / "alone", None)
    for found in four(on_another_mesh, tmp_path / "mesh", *kinds):
        torch.testing.assert_close(found, alone, rtol=1e-3, atol=1e-4)


def undeclared(kind):
    model, mesh = split(kind)
    step = fl.train_step(
        fl.on_device(forward_of(model), device()),
        model,
        torch.optim.SGD(model.parameters(), foreach=False),
    )
    alike, differing = [(X, Y)], [(X + rank(), Y)]
    with refused(ValueError, 'data_parallel=mesh["dp"]'):
        fl.Loop(step).run(alike)
    with refused(ValueError, "layer have different batches"):
        fl.Loop(step, data_parallel=mesh.get_group()).run(differing)
    with refused(ValueError, "among ranks that share a tensor-parallel layer"):
        fl.Loop(step, data_parallel=mesh_of(SHAPES[kind])).run(alike)
    measured, loop = fl.loader(TensorDataset(X, Y), 4), fl.Loop(step, data_parallel=mesh)
    scheduler = torch.optim.lr_scheduler.StepLR(step.update.optimizers[0], len(measured))
    with refused(ValueError, "len() was taken before the run"):
        loop.run(measured, fl.schedule(scheduler, STEP))
    return loop.run(measured).status


@needs_fsdp
@pytest.mark.parametrize("kind", ["tp", "fsdp over tp"])
def test_tensor_parallel_ranks_never_get_different_batches_in_silence(four, kind):
    assert four(undeclared, kind) == [fl.Status.FINISHED] * 4


def gradients_within_a_group(shard_gradients):
    model, held = wrapped(nn.Sequential(linear()), "fsdp"), []
    forward = fl.on_device(forward_of(model), device())
    weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), 0.1)

    def looking(batch):
        held.append(weight.grad is not None)
        return forward(batch)

    step = fl.train_step(looking, model, optimizer, shard_gradients=shard_gradients)
    fl.Loop(step).run(fl.grouped(fl.loader(TensorDataset(X, Y), 4), 2), iterations=1)
    return held, weights(model)


def test_gradients_stay_sharded_within_a_group(cluster):
    sharded, whole = (cluster(gradients_within_a_group, choice)[0] for choice in (True, False))
    assert (sharded[0], whole[0]) == ([False, True], [False, False])
    torch.testing.assert_close(sharded[1], whole[1])


def logged(has_a_length):
    memory, values = sinks.Memory(), [1 + 10 * rank()] * 3
    data = values if has_a_length else fl.epochwise(lambda epoch: iter(values))
    run(data, fl.mean("loss", echo), fl.log(STEP, memory, probes.metrics()), epochs=2)
    return memory.curve("loss") if rank() == 0 else None


@pytest.mark.parametrize("has_a_length", [True, False])
def test_each_step_has_one_value_of_all_ranks(two, has_a_length):
    curve = two(logged, has_a_length)[0]
    assert dict(curve) == dict.fromkeys(range(1, 7), 6)
    assert len(curve) == 6


def acting_on_own_values():
    optimizer = torch.optim.SGD(linear().parameters(), 1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    own = fl.on(
        EPOCH, lambda m: fl.Publish({"x": m.epoch * (rank() - 0.5)}), stage=fl.Stage.MEASURE
    )
    plans = fl.schedule(plateau, EPOCH, metric="x"), fl.early_stop("x", mode="min", patience=1)
    return run(2, own, *plans, epochs=4).epoch, optimizer.param_groups[0]["lr"]


def test_plans_act_on_rank_zeros_value(two):
    assert two(acting_on_own_values) == [(4, 1)] * 2


def with_own_state(folder, kind, *plans, start=None):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrapped(nn.Sequential(linear()), "fsdp" if kind == "own layer beside fsdp" else "ddp")
    if kind.startswith("own layer"):
        torch.manual_seed(rank())
        model = nn.Sequential(model, nn.Linear(3, 3).to(device()))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    forward = fl.on_device(forward_of(model), device())
    fl.Loop(fl.train_step(forward, model, optimizer, scheduler=scheduler, clip_norm=0.1)).run(
        fl.loader(TensorDataset(X, Y), 4, shuffle=True),
        fl.checkpoint(folder, state, resume=True),
        *plans,
        epochs=2,
        start=start,
    )
    return weights(model)


def own_state_resumed(folder, kind):
    with_own_state(folder / "cut", kind, pause(3))
    return with_own_state(folder / "cut", kind), with_own_state(folder / "whole", kind)


@pytest.mark.parametrize("kind", ["zero", "own layer", "own layer beside fsdp"])
def test_each_ranks_own_state_resumes(cluster, tmp_path, kind):
    results = cluster(own_state_resumed, tmp_path, kind)
    for resumed, whole in results:
        assert_identical(resumed, whole)
    first, second = ([*whole.values()][-1] for _, whole in results[:2])
    assert torch.equal(first, second) == (kind == "zero")
    assert torch.equal(*(next(iter(whole.values())) for _, whole in results[:2]))
    assert len(torch.load(fl.latest_checkpoint(tmp_path / "cut"))["optimizer"]["state"]) >= 2


def on_separate_disks(folder):
    own = folder / str(rank())
    with refused(ValueError, "name a folder that all share"):
        with_own_state(own / "sharded", "own layer beside fsdp")
    with_own_state(own / "cut", "ddp", pause(3))
    start = own / "cut" / "iteration-00000003.pt"
    forked = with_own_state(own / "fork", "ddp", start=start)
    return forked, with_own_state(own / "cut", "ddp"), with_own_state(own / "whole", "ddp")


def test_folders_that_the_ranks_do_not_share(two, tmp_path):
    for forked, resumed, whole in two(on_separate_disks, tmp_path):
        assert_identical([forked, resumed], [whole, whole])
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert [*(tmp_path / "0" / "sharded").iterdir()] == []


def on_rank_zero_alone(when):
    alone = fl.on(when, lambda m: None if m.rank else run(3, fl.mean("b", echo)) and None)
    with refused(RuntimeError, "fl.main_only"):
        run(3, fl.mean("a", echo), alone, epochs=2)
    return run(3, fl.main_only(alone), epochs=2).iteration


@pytest.mark.parametrize("when", [STEP, EPOCH])
def test_a_loop_that_one_rank_runs_alone(two, when):
    assert two(on_rank_zero_alone, when) == [6, 6]


MESH_EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "mesh_transformer.py"


def mesh_example(out):
    args = argparse.Namespace(out=out, iterations=9, save_every=2, kill_at=None)
    return runpy.run_path(str(MESH_EXAMPLE))["train"](args, device()).iteration


@needs_fsdp
@pytest.mark.slow
def test_the_mesh_example_is_killed_and_resumes_bit_for_bit(four, tmp_path):
    cut, whole = tmp_path / "cut", tmp_path / "whole"
    torchrun(MESH_EXAMPLE, "--out", cut, "--save-every=2", "--kill-at=7", status=1, ranks=4)
    assert fl.inspect_checkpoints(cut)["progress"]["iteration"] in (4, 6)
    assert four(mesh_example, cut) == four(mesh_example, whole) == [9] * 4
    assert fl.diff_checkpoints(cut, whole) == {}
