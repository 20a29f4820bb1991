import dataclasses
import itertools
import sys
from collections.abc import MutableMapping
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from models import (
    assert_identical,
    batches,
    echo,
    forward_of,
    linear,
    noisy,
    sgd_step,
    state_of,
)
from torch import nn
from torch.amp import GradScaler
from torch.distributions import Normal
from torch.optim import SGD, Adam, lr_scheduler
from torch.testing import assert_close
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import Events


def weights_after(data, **options):
    model = linear()
    fl.Loop(sgd_step(model, **options)).run(data)
    return model.state_dict()


def whole(*parts):
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def test_a_step_equals_the_hand_written_one_and_leaves_the_gradients():
    data, ours, theirs = batches(8, 8, 5), noisy(), noisy()
    optimizer = SGD(theirs.parameters(), lr=0.1)
    torch.manual_seed(1)
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(x), y).backward()
        optimizer.step()
    torch.manual_seed(1)
    outputs = fl.Loop(sgd_step(ours)).run(data, fl.collect("all", echo)).results["all"]
    assert_identical(state_of(ours), state_of(theirs))
    assert_identical([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    assert isinstance(outputs[0], fl.Supervised)
    assert not any(field.requires_grad for field in sgd_step(ours)(data[0]))


def test_unequal_batches_accumulate_to_the_one_large_batch():
    data = batches(2, 8)
    assert_close(weights_after(fl.grouped(data, 2)), weights_after([whole(*data)]))


def test_a_short_last_group_is_a_plain_step():
    data = batches(3, 3, 3, 3, 3)
    assert len(fl.grouped(data, 4)) == 2
    assert_close(weights_after(fl.grouped(data, 4)), weights_after([whole(*data[:4]), data[4]]))


@pytest.mark.parametrize("size_on", ["step", "loop"])
def test_token_counts_weigh_a_group_and_drive_the_samples_clock(size_on):
    data = batches(4, 4, 4)
    data[0][1][1:] = -100
    data[2][1][:] = -100
    size = {"size": lambda batch: (batch[1] != -100).sum()}
    model = linear()
    loop = (
        fl.Loop(sgd_step(model, **size)) if size_on == "step" else fl.Loop(sgd_step(model), **size)
    )
    result = loop.run(fl.grouped(data, 3), fl.mean("loss", lambda out: out.loss))
    assert_close(model.state_dict(), weights_after([whole(*data)]))
    assert result.samples == 5
    assert result.metrics["loss"] == pytest.approx(forward_of(linear())(whole(*data)).loss.item())


def test_metrics_are_the_same_with_and_without_grouping():
    scores = fl.plan(
        fl.mean("loss", lambda out: out.loss),
        fl.mean("worst", lambda out: out.prediction.max()),
        fl.mean("input", lambda batch, out: batch[0].sum(), with_batch=True),
        fl.smoothed("smooth", lambda out: out.loss),
        fl.metric("acc", MulticlassAccuracy(3), lambda out: (out.prediction, out.target)),
        fl.collect("targets", lambda out: out.target),
    )
    data, loop = batches(5, 2, 7, 1, 4), fl.Loop(sgd_step(linear(), lr=0)).using(scores)
    plain, grouped = loop.run(data), loop.run(fl.grouped(data, 3))
    assert dict(grouped.metrics) == dict(plain.metrics)
    assert_identical(grouped.results["targets"], plain.results["targets"])


def test_a_groups_output_is_that_of_the_large_batch():
    data = batches(2, 8)
    output = sgd_step(linear())(fl.Group(data))
    assert_close(output, sgd_step(linear())(whole(*data)))


def test_metrics_see_the_output_of_a_step_that_wraps_train_step():
    inner, data = sgd_step(linear(), lr=0), batches(2, 8)
    loop = fl.Loop(lambda group: {"twice": 2 * inner(group).loss})
    result = loop.run(fl.grouped(data, 2), fl.mean("x", lambda out: out["twice"]))
    assert result.metrics["x"] == pytest.approx(2 * inner(whole(*data)).loss.item())


def test_the_steps_own_size_weighs_the_loss_however_the_loop_counts():
    data, model = batches(4, 4), linear()
    data[0][1][1:] = -100
    step = sgd_step(model, size=lambda batch: (batch[1] != -100).sum())
    fl.Loop(lambda group: step(group)).run(fl.grouped(data, 2), fl.count_samples())
    assert_close(model.state_dict(), weights_after([whole(*data)]))


def test_a_batch_of_size_0_does_not_spoil_a_smoothed_value():
    loop = fl.Loop(torch.mean, size=len).using(fl.smoothed("x", echo))
    assert loop.run([torch.ones(0), torch.ones(2), torch.ones(0)]).metrics["x"] == 1


def test_counts_add_up_and_names_join_over_a_group():
    def forward(batch):
        loss = forward_of(MODEL)(batch).loss
        return {"loss": loss, "n": len(batch[1]), "ones": (batch[1] >= 0).sum(), "ids": ["a"]}

    output = step_with(forward)(fl.Group(batches(2, 8)))
    assert (output["n"], output["ones"], output["ids"]) == (10, 10, ["a", "a"])


def test_objects_of_other_kinds_are_moved_and_detached_without_being_changed():
    class Wrapping(MutableMapping):
        def __init__(self, inner):
            self.inner = inner

        def __getitem__(self, key):
            return self.inner[key]

        def __setitem__(self, key, value):
            self.inner[key] = value

        def __iter__(self):
            return iter(self.inner)

        __delitem__ = __len__ = None

    x = torch.ones(2)
    batch = Wrapping({"x": x}), SimpleNamespace(x=[x]), nn.utils.rnn.pack_sequence([x])
    wrapping, namespace, packed = fl.on_device(echo, "meta")(batch)
    assert [t.is_meta for t in (wrapping["x"], namespace.x[0], packed.data)] == [True] * 3
    assert [t.is_cpu for t in (batch[0]["x"], batch[1].x[0], packed.batch_sizes)] == [True] * 3

    output = step_with(lambda b: (MODEL(b).sum(), Normal(MODEL(b), 1)))(torch.ones(4))
    assert not output[1].loc.requires_grad


def scaled(gradient, *, fused=False, **options):
    """A one-weight model whose true gradient is the batch."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = SGD(model.parameters(), lr=1, fused=fused)
    scheduler = lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    scaler = GradScaler("cpu", init_scale=1024)
    step = fl.train_step(
        lambda x: model(x).sum(), model, optimizer, scheduler=scheduler, scaler=scaler, **options
    )
    step(torch.tensor([gradient]))
    return model.weight, scheduler, scaler


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_leaves_weights_and_schedule_unchanged(fused):
    weight, scheduler, scaler = scaled(1e38, fused=fused)
    assert (weight.item(), scheduler.last_epoch, scaler.get_scale()) == (0, 0, 512)
    weight, scheduler, scaler = scaled(2.0, fused=fused)
    assert (weight.item(), scheduler.last_epoch, scaler.get_scale()) == (-2, 1, 1024)


@pytest.mark.parametrize(("gradient", "applied"), [(0.5, 0.5), (4.0, 1.0)])
def test_clipping_comes_after_unscaling(gradient, applied):
    weight, _, _ = scaled(gradient, clip_norm=1)
    assert (-weight.item(), weight.grad.item()) == pytest.approx((applied, applied), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_trains_on_the_models_device(device, dtype):
    model = linear()
    forward = forward_of(model, autocast=dtype)
    model.to(device)
    scaler = GradScaler(device, enabled=dtype is torch.float16)
    step = fl.train_step(forward, model, Adam(model.parameters(), lr=0.1), scaler=scaler)
    result = fl.Loop(step).run(batches(20, 20), fl.mean("loss", lambda out: out.loss), epochs=15)
    assert result.history["loss"][-1].value < result.history["loss"][0].value / 2
    prediction = step(batches(4)[0]).prediction
    assert (prediction.dtype, prediction.device.type) == (dtype, device)


def test_a_compiled_model_trains_like_the_plain_one():
    data, model = batches(4, 4, 4), linear()
    fl.Loop(sgd_step(torch.compile(model, backend="aot_eager"))).run(fl.grouped(data, 2))
    assert_close(model.state_dict(), weights_after(fl.grouped(data, 2)))


class Named(NamedTuple):
    loss: torch.Tensor
    other: object


@dataclasses.dataclass(frozen=True)
class Data:
    loss: torch.Tensor
    other: object


def encoding(loss, other):
    from transformers import BatchEncoding

    return BatchEncoding({"loss": loss, "other": other})


def model_output(loss, other):
    from transformers.modeling_outputs import CausalLMOutput

    return CausalLMOutput(loss=loss, logits=other)


def fields(value):
    if isinstance(value, Data):
        return value.loss, value.other
    return tuple(value.values() if hasattr(value, "values") else value)


@pytest.mark.parametrize(
    "pack",
    [lambda *both: both, lambda a, b: {"loss": a, "other": b}, Named, Data, encoding, model_output],
)
def test_batches_and_outputs_keep_their_type(pack):
    data, model = batches(2, 8), linear()
    moved = fl.on_device(echo, "meta")(pack(*data[0]))
    assert type(moved) is type(pack(*data[0]))
    assert all(tensor.is_meta for tensor in fields(moved))

    def forward(batch):
        x, y = fields(batch)
        logits = model(x)
        return pack(nn.functional.cross_entropy(logits, y), logits)

    step = fl.train_step(fl.on_device(forward, "cpu"), model, SGD(model.parameters(), lr=0.1))
    output = step(fl.Group(pack(*batch) for batch in data))
    assert type(output) is type(moved)
    assert_close(fields(output), forward_of(linear())(whole(*data))[:2])
    assert not any(tensor.requires_grad for tensor in fields(output))
    assert_close(model.state_dict(), weights_after([whole(*data)]))


def test_epochwise_changes_the_data_and_its_length():
    seen = []
    note = fl.on(Events.ITERATION_STARTED, lambda m: seen.append((*m.batch, m.epoch_length)))
    data = fl.grouped(fl.epochwise(lambda epoch: [epoch] * (2 * epoch - 1)), 2)
    fl.Loop(echo).run(data, note, epochs=2)
    assert seen == [(1, 1), (2, 2, 2), (2, 2)]


def test_a_loop_needs_no_data():
    stop = fl.on(Events.ITERATION_COMPLETED, lambda m: fl.Stop() if m.output >= 9 else None)
    result = fl.Loop(lambda i: i * i).run(itertools.count(1), stop, until_stopped=True)
    assert result.iteration == 3


def test_a_grouped_generator_is_still_one_shot():
    with pytest.raises(ValueError, match="read only once"):
        fl.Loop(pytest.fail).run(fl.grouped(iter(range(9)), 2), epochs=2)


MODEL = linear()
OPTIMIZER = SGD(MODEL.parameters(), lr=0.1)


def step_with(forward=echo, optimizer=OPTIMIZER, **options):
    return fl.train_step(forward, MODEL, optimizer, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: step_with(optimizer=lr_scheduler.StepLR(OPTIMIZER, 1)), "a torch optimizer"),
        (lambda: step_with(optimizer=SGD(linear().parameters())), "none of the model's"),
        (lambda: step_with(optimizer=torch.optim.LBFGS(MODEL.parameters())), "closure"),
        (lambda: step_with(scheduler=lr_scheduler.ReduceLROnPlateau(OPTIMIZER)), "fl.schedule"),
        (lambda: step_with(scheduler=lr_scheduler.StepLR(SGD(MODEL.parameters()), 1)), "another"),
        (lambda: step_with(clip_norm=0), "above 0"),
        (lambda: step_with(scaler=True), "a GradScaler"),
        (lambda: step_with()({"cost": 1}), "must have a loss"),
        (lambda: step_with()(0.5), r"Drop the .item\(\)"),
        (lambda: step_with()(torch.ones(3)), r"\.mean\(\)"),
        (lambda: step_with()(torch.ones(())), "no gradient"),
        (lambda: fl.supervised(MODEL, nn.MSELoss), r"MSELoss\(\)"),
        (lambda: forward_of(MODEL, autocast=True), "torch.bfloat16"),
        (lambda: forward_of(MODEL)({"x": 1, "y": 2}), "on_device"),
        (lambda: fl.on_device(echo, "gpu"), "cannot be used here"),
        (lambda: fl.grouped([1], 0), "at least 1"),
        (lambda: fl.grouped(4, [1]), "iterable of batches"),
        (lambda: fl.epochwise([1]), r"function of \(epoch\)"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_group_of_size_zero_changes_nothing_under_a_scaler():
    data, options = fl.grouped(batches(4, 4), 2), {"size": lambda batch: 0}
    assert_identical(
        weights_after(data, scaler=GradScaler("cpu"), **options), linear().state_dict()
    )


class Replayed(torch.autograd.Function):
    """Like a CUDA graph, it gives the same memory on each call, and overwrites it in the next."""

    @staticmethod
    def forward(context, weight, x, memory):
        context.x, context.memory = x, memory
        memory[1].fill_(torch.nan)
        return torch.from_numpy(memory[0].copy_(weight * x).numpy())

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(context.memory[1].copy_(gradient * context.x).numpy()), None, None


def test_a_group_survives_a_forward_pass_that_reuses_its_memory(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", None)
    model, memory = nn.ParameterList([torch.ones(1)]), (torch.empty(1), torch.empty(1))

    def forward(x):
        prediction = Replayed.apply(model[0], x, memory)
        return {"loss": prediction.sum(), "prediction": prediction}

    step = fl.train_step(forward, model, SGD(model.parameters(), lr=1))
    output = step(fl.Group([torch.tensor([2.0]), torch.tensor([6.0])]))
    assert (output["prediction"].tolist(), model[0].item()) == ([2, 6], 1 - 4)
