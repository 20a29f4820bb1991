"""The probes of DDP and FSDP2 models agree with those of a plain one."""

import pytest
import torch
from distributed.cluster import wrapped
from torch import nn

import fnloop as fl
from fnloop import Events, probes, sinks


def logged(kind):
    torch.manual_seed(0)
    model = wrapped(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)), kind)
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


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_log_what_one_process_would(two, kind):
    (expected, _), ((found, _), other) = logged(kind), two(logged, kind)
    assert found == {tag: pytest.approx(value, abs=1e-5) for tag, value in expected.items()}
    assert other == ({}, [])
