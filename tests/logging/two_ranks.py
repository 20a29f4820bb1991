"""One of two ranks: the probes on DDP and FSDP2 models agree with those on a plain one."""

import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fnloop as fl
from fnloop import Events, probes, sinks


def logged(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)))
    optimizer = torch.optim.SGD(model.parameters())
    memory = sinks.Memory()

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()

    kinds = probes.weights, probes.grads, probes.weight_histograms, probes.grad_histograms
    chosen = [*(probe(model) for probe in kinds), probes.grads(model, torch.max)]
    fl.Loop(step).run(
        [torch.randn(3, 4)],
        fl.log(Events.ITERATION_COMPLETED, memory, *chosen),
        fl.log_grad_histograms(fl.always, memory, model, prefix="hooked"),
    )
    return {record.tag: record[1] for _, record in memory.records}, memory.outcomes


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    expected, _ = logged(lambda model: model)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for wrap in nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh):
        found, outcomes = logged(wrap)
        if rank == 0:
            assert found == {tag: pytest.approx(value, abs=1e-5) for tag, value in expected.items()}
        else:
            assert (found, outcomes) == ({}, [])
    distributed.barrier()
    distributed.destroy_process_group()
