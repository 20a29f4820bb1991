"""A value stays on its device until it is read, and one transfer serves all that are."""

import pytest
import torch
from models import batches, forward_of, linear
from torch.utils._pytree import tree_map

import fnloop as fl
from fnloop import Events, every, probes, sinks

EACH = Events.ITERATION_COMPLETED


class Remote(torch.Tensor):
    """A tensor that says it is not on the CPU, and counts how often a value is read from it."""

    reads = 0
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function.__name__ in ("item", "tolist", "numpy", "cpu", "__float__", "__bool__"):
            cls.reads += 1
        return super().__torch_function__(function, types, arguments, keywords or {})


def measured(memory):
    return fl.plan(
        fl.mean("mean", lambda out: out.loss),
        fl.mean("hits", lambda out: out.prediction.argmax(1) == out.target),
        fl.smoothed("smooth", lambda out: out.loss),
        fl.on(EACH, lambda m: fl.Publish({"row": m.output.prediction[0]}), publishes="row"),
        fl.log(EACH(every(5)), memory, probes.metrics("mean", "hits", "smooth")),
    )


def test_conversions_happen_only_where_a_value_is_read_and_then_once():
    forward, memory, reads = forward_of(linear()), sinks.Memory(), []
    Remote.reads = 0
    result = fl.Loop(lambda b: tree_map(lambda t: t.as_subclass(Remote), forward(b))).run(
        batches(*[4] * 11),
        measured(memory),
        fl.on(Events.ITERATION_STARTED, lambda moment: reads.append(Remote.reads)),
    )
    assert reads == [0] * 5 + [1] * 5 + [2]
    assert [step for step, _ in memory.curve("hits")] == [5, 10, 11]
    plain = fl.Loop(forward).run(batches(*[4] * 11), measured(sinks.Memory()))
    assert dict(result.metrics) == pytest.approx(dict(plain.metrics))


@pytest.mark.gpu
def test_the_host_does_not_wait_for_a_gpu_where_nothing_is_read():
    model, memory = linear().cuda(), sinks.Memory()
    step = fl.train_step(forward_of(model), model, torch.optim.SGD(model.parameters()), clip_norm=1)
    data = [(x.cuda(), y.cuda()) for x, y in batches(*[4] * 5)]
    try:
        fl.Loop(step).run(
            data,
            measured(memory),
            fl.on(Events.ITERATION_STARTED(fl.at(2)), lambda m: torch.cuda.set_sync_debug_mode(2)),
            fl.on(Events.ITERATION_STARTED(fl.at(5)), lambda m: torch.cuda.set_sync_debug_mode(0)),
        )
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert len(memory.curve("mean")) == 1
