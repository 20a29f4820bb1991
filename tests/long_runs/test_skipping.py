"""Skipping batches and updates, and finding what is not finite."""

import math

import pytest
import torch
from checkpoint.pausing import pause
from distributed.cluster import rank, weights, wrapped
from kit import EPOCH, STEP, record, refused, run
from models import assert_identical, batches, echo, forward_of, linear, noisy, sgd_step, state_of
from torch import nn

import fnloop as fl
from fnloop import at


def test_a_skipped_batch_is_no_iteration():
    seen, ends = [], []
    skipping = fl.skip_batches(1, range(7, 9), where=lambda batch: batch is None)
    plans = record(seen, what=lambda m: (m.iteration, m.batch)), record(ends, EPOCH)
    result = run([1, 2, None, 4], skipping, *plans, fl.mean("mean", echo), iterations=5)
    assert seen == [(1, 2), (2, 4), (3, 1), (4, 2), (5, 1)]
    assert (ends, result.skipped, result.samples) == ([2, 4], (1, 3, 7, 8), 5)


def test_an_epoch_may_be_skipped_whole_and_a_limit_may_end_one():
    assert run([0], fl.skip_batches(1, 3), epochs=4).iteration == 2
    ends = []
    run(3, fl.skip_batches(2), record(ends, EPOCH), iterations=2)
    run(3, fl.skip_batches(2), record(ends, EPOCH), epochs=2, epoch_length=2)
    assert ends == [2, 2, 4]


def test_one_broken_batch_skips_its_group():
    skipping = fl.skip_batches(where=lambda batch: batch is None)
    assert fl.Loop(sum).run(fl.grouped([1, 2, None, 4, 5], 2), skipping).skipped == (2,)


@pytest.mark.parametrize("data", [range(6), fl.loader(range(6), 1, collate_fn=sum)])
def test_it_resumes(tmp_path, data):
    seen = []
    for plans in ([pause(2)], [pause(6)], []):
        skipping = fl.skip_batches(2, where=lambda batch: batch == 4)
        saving = fl.checkpoint(tmp_path, {}, resume=True)
        result = fl.Loop(seen.append).run(data, skipping, saving, *plans, epochs=2)
    assert (seen, result.skipped) == ([0, 2, 3, 5, 0, 1, 2, 3, 5], (2, 5, 11))
    with refused(ValueError, "Batch 3 is to be skipped, but the run resumes after it"):
        fl.Loop(echo).run(data, fl.skip_batches(2, 3), saving, epochs=3)


def test_a_predicate_that_always_holds():
    with refused(ValueError, "true for the batches to skip"):
        run(3, fl.skip_batches(where=bool), iterations=1)


def uneven():
    seen, data = [], [None if (rank(), n) == (1, 1) else n for n in range(4 + rank())]
    skipping = fl.skip_batches(5, where=lambda batch: batch is None)
    return fl.Loop(seen.append).run(data, skipping, epochs=2).skipped, seen


def test_ranks_skip_together(two):
    assert two(uneven) == [((2, 5, 6), [0, 2, 3, 2, 3])] * 2


def trained(data, kind=None, scaler=None, **options):
    model = noisy()
    model[3].p = 0
    model = wrapped(model, kind) if kind else model
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options |= {"scheduler": scheduler, "scaler": scaler, "clip_norm": 0.1}
    step = fl.train_step(forward_of(model), model, optimizer, **options)
    metrics = fl.mean("loss", lambda out: out.loss), fl.smoothed("smooth", lambda out: out.loss)
    result = fl.Loop(lambda batch: step(batch)).run(data, *metrics, fl.step_metrics())
    return weights(model), scheduler.last_epoch, dict(result.metrics)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_an_update_that_is_not_finite_leaves_no_trace(size, scales):
    good = batches(4, 4, 4, 4)
    bad = [(good[0][0] * math.nan, good[0][1]), good[1]][:size]

    def outcome(data):
        scaler = torch.amp.GradScaler("cpu", 4.0) if scales else None
        return trained(fl.grouped(data, size), scaler=scaler, skip_non_finite=True)

    *state, metrics = outcome(good[:2] + bad + good[2:])
    *expected, clean = outcome(good)
    assert_identical(state, expected)
    assert metrics == clean | {"skipped_updates": 1} | ({"loss_scale": 2} if scales else {})


def with_one_bad_batch(kind, bad):
    data = batches(4, 4, 4, seed=rank())
    data[1] = (data[1][0] * (math.nan if rank() == 1 else 1), data[1][1])
    found = trained(data if bad else data[::2], kind, skip_non_finite=True)
    return found[:2], found[2]["loss"]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_all_ranks_skip_an_update(cluster, kind):
    assert_identical(*(cluster(with_one_bad_batch, kind, bad) for bad in (True, False)))


def test_the_gradient_norm_is_from_before_clipping():
    model, (batch,) = linear(), batches(8)
    forward_of(model)(batch).loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
    for options in ({}, {"clip_norm": norm / 10}):
        result = fl.Loop(sgd_step(linear(), **options)).run([batch], fl.step_metrics())
        assert dict(result.metrics) == {"grad_norm": pytest.approx(norm), "skipped_updates": 0}
    with refused(TypeError, "needs a step with one fl.train_step"):
        run(1, fl.step_metrics())


def masked(masks, kind=None):
    model = wrapped(linear(), kind) if kind else linear()
    optimizer = torch.optim.AdamW(model.parameters())

    def forward(mask):
        return (model(torch.ones(2, 4)).sum(1) * mask).sum() / mask.sum()

    step = fl.train_step(forward, model, optimizer, size=lambda mask: int(mask.sum()))
    fl.Loop(step).run(masks[rank()] if kind else masks)
    return weights(model)


def test_a_batch_of_size_zero_makes_no_update():
    some, none = torch.ones(2), torch.zeros(2)
    for data in ([some, none, some], fl.grouped([some, none, none, none, some], 2)):
        assert_identical(masked(data), masked([some, some]))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_batch_of_size_zero_on_one_rank(two, kind):
    some, none = torch.ones(2), torch.zeros(2)
    for found in two(masked, [[some, none, none], [none, none, some]], kind):
        torch.testing.assert_close(found, masked([some, some]))


@pytest.mark.parametrize("options", [{}, {"window": 2}])
def test_a_running_average_shows_a_nan_and_recovers(options):
    seen = []
    average = fl.smoothed("loss", echo, **options)
    run([3.0, math.nan, 1.0, 1.0], average, record(seen, what=lambda m: m.metrics["loss"]))
    assert (seen[0], math.isnan(seen[1]), seen[3]) == (3, True, 1)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (math.nan, "The input of the model (Sequential)"),
        (-1.0, "The output of the module '1.1' (Root)"),
        (0.0, "The gradient that the module '1.1' (Root) passes back"),
    ],
)
def test_the_first_module_that_is_not_finite_is_named(value, message):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sequential(nn.Identity(), Root()))
    nn.init.ones_(model[0].weight)
    step = fl.train_step(lambda x: model(x).sum(), model, torch.optim.SGD(model.parameters()))
    data = torch.tensor([[1.0], [2.0], [value]])
    with refused(FloatingPointError, f"{message} is not finite in iteration 3"):
        fl.Loop(step).run(data, fl.find_non_finite(model, fl.after(1)))
    assert model[0].weight.isfinite().all()
    assert not any(module._forward_hooks for module in model.modules())


def test_require_finite_shows_the_line_that_finds_the_cause():
    model = linear()
    spoil = fl.on(STEP(at(1)), lambda m: model.bias.data.fill_(math.inf))
    with refused(FloatingPointError, "fl.find_non_finite(model, when=fl.at(2))"):
        fl.Loop(sgd_step(model)).run(batches(4, 4), spoil, fl.require_finite())
    model = linear()
    with refused(FloatingPointError, "The bias of the model (Linear) is not finite"):
        fl.Loop(sgd_step(model)).run(batches(4, 4), spoil, fl.find_non_finite(model, at(2)))


def test_an_attention_mask_raises_no_alarm():
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    before, mask = state_of(layer), nn.Transformer.generate_square_subsequent_mask(3)
    optimizer = torch.optim.SGD(layer.parameters())
    step = fl.train_step(lambda x: layer(x, mask)[0, 0], layer, optimizer)
    fl.Loop(step).run([torch.randn(3, 4)], fl.find_non_finite(layer))
    assert not torch.equal(before[0]["linear2.bias"], layer.linear2.bias)
