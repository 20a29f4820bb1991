"""`micro_batch=`: the update and the output of the whole batch, from pieces that fit."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from distributed.cluster import rank, weights, wrapped
from kit import STEP, refused, warned
from models import assert_identical, batches, linear, noisy, sgd_step
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop._torch import rows


def with_ignored(*sizes, seed=0):
    return [(x, y.where(x[:, 2] < 0.3, -100)) for x, y in batches(*sizes, seed=seed)]


def observed(data, **options):
    model, outputs = linear(), []
    result = fl.Loop(sgd_step(model, **options)).run(
        data,
        fl.mean("loss", lambda out: out.loss),
        fl.smoothed("smooth", lambda out: out.loss),
        fl.metric("accuracy", MulticlassAccuracy(3, ignore_index=-100), lambda out: out[1:]),
        fl.collect("logits", lambda out: out.prediction),
        fl.on(STEP, lambda m: outputs.append(m.output)),
    )
    return model.state_dict(), outputs, dict(result.metrics), result.results["logits"]


@pytest.mark.parametrize("size", [1, 3, 4, 100, "auto"])
@pytest.mark.parametrize("wrap", [list, lambda data: fl.grouped(data, 2)])
def test_the_update_the_metrics_and_the_output_are_the_whole_batchs(size, wrap):
    data = wrap(with_ignored(9, 12, 5))
    torch.testing.assert_close(observed(data, micro_batch=size), observed(data))


def test_a_given_size_weighs_the_pieces():
    def trained(in_the_loop, **options):
        model = linear()

        def forward(batch):
            return model(batch[0])[batch[1] >= 0].square().sum() / max(count(batch), 1)

        def count(batch):
            return int((batch[1] >= 0).sum())

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = fl.train_step(
            forward, model, optimizer, size=None if in_the_loop else count, **options
        )
        fl.Loop(step, size=count if in_the_loop else None).run(with_ignored(9, 12))
        return model.state_dict()

    for in_the_loop in (False, True):
        torch.testing.assert_close(trained(in_the_loop, micro_batch=2), trained(in_the_loop))


@dataclasses.dataclass
class Record:
    x: object
    scale: float


X = torch.arange(4)


@pytest.mark.parametrize(
    ("batch", "second"),
    [
        (X, X[2:]),
        ([X, ("a", "b", "c", "d")], [X[2:], ("c", "d")]),
        (
            {"x": [X, X], "id": [*"abcd"], "task": "a"},
            {"x": [X[2:]] * 2, "id": [*"cd"], "task": "a"},
        ),
        (([X[:n] for n in range(4)], [{"y": X}] * 4), ([X[:2], X[:3]], [{"y": X}] * 2)),
        (((X, X[:1], X[:2], X[:3]), ({"y": X},) * 4), ((X[:2], X[:3]), ({"y": X},) * 2)),
        ([*"abcd"], [*"cd"]),
        ([{"text": "a"}] * 4, [{"text": "a"}] * 2),
        ([X] * 4, [X[2:]] * 4),
    ],
)
def test_what_is_split(batch, second):
    assert_identical(rows.split(batch, 2)[1:], [(second, 2)])


def test_three_images_of_three_channels_are_split_by_image():
    images, targets = rows.split((tuple(torch.ones(3, 3, 2, 2)), ({"y": X},) * 3), 1)[0][0]
    assert ([each.shape for each in images], len(targets)) == ([(3, 2, 2)], 1)


def test_a_weighted_sum_of_cross_entropies_counts_by_their_targets():
    def trained(**options):
        model, loss = linear(), nn.functional.cross_entropy
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def forward(batch):
            return loss(model(batch[0]), batch[1]) + 0.5 * loss(model(-batch[0]), batch[1]) / 3

        step = fl.train_step(forward, model, optimizer, **options)
        return [*map(step, with_ignored(9, 12))], model.state_dict()

    torch.testing.assert_close(trained(micro_batch=4), trained())


def test_records_arrays_and_a_tokenizers_batch_are_split():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    (_, (record, _)) = rows.split(Record(np.arange(4), 0.5), 2)
    assert (record.x.tolist(), record.scale) == ([2, 3], 0.5)
    words = Tokenizer(models.WordLevel({"_": 0, "a": 1}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    (_, (piece, _)) = rows.split(tokenizer(["a a", "a"], padding=True, return_tensors="pt"), 1)
    assert (piece.input_ids.tolist(), piece.word_ids(0)) == ([[1, 0]], [0, None])


@pytest.mark.parametrize(
    "batch",
    [
        (X, X[:3]),
        {"x": X, "names": ["a", "b"]},
        nn.utils.rnn.pack_sequence([X, X[:1]]),
        3,
        object(),
    ],
)
def test_a_batch_that_cannot_be_split_is_refused(batch):
    with refused(ValueError, "fl.grouped(loader, n)"):
        sgd_step(linear(), micro_batch=2)(batch)


def test_outputs_that_cannot_be_joined_do_not_pass_for_the_whole_batchs():
    model = linear()

    def forward(x):
        logits = model(x)
        return {"loss": logits.mean(), "pairs": logits @ logits.T, "rows": [{"x": e} for e in x]}

    output = fl.train_step(forward, model, torch.optim.SGD(model.parameters()), micro_batch=3)(
        torch.ones(5, 4)
    )
    assert len(output["rows"]) == 5
    with refused(RuntimeError, "[(3, 3), (2, 2)], which cannot be joined"):
        output["pairs"].sum()


def test_large_outputs_are_freed_unless_something_reads_them(monkeypatch):
    monkeypatch.setattr("fnloop._data.group_outputs.MOST_BYTES", 64)
    step, seen = sgd_step(linear(), micro_batch=4), []
    fl.Loop(step).run(batches(8), fl.mean("loss", lambda out: seen.append(out) or out.loss))
    assert repr(seen[-1].prediction) == "<absent tensor>"
    result = fl.Loop(step).run(batches(8), fl.collect("all", lambda out: out))
    assert result.results["all"][0].prediction.shape == (8, 3)


class Limited(nn.Module):
    """Asks the real allocator for too much, if it gets more samples than fit."""

    def __init__(self, most, backward=False):
        super().__init__()
        self.most, self.in_backward = most, backward

    def forward(self, x):
        if len(x) > self.most and self.in_backward:
            x.register_hook(lambda gradient: torch.empty(2**60, dtype=torch.uint8))
        elif len(x) > self.most:
            torch.empty(2**60, dtype=torch.uint8)
        return x


def limited(most, backward=False):
    return noisy().insert(4, Limited(most, backward))


@pytest.mark.parametrize("backward", [False, True])
def test_auto_halves_and_repeats_from_clean_gradients_buffers_and_generators(backward):
    def trained(size):
        model = limited(5, backward)
        result = fl.Loop(sgd_step(model, micro_batch=size)).run(
            batches(4, 16, 12), fl.step_metrics()
        )
        return model.state_dict(), torch.get_rng_state(), result.metrics["micro_batch"]

    with warned("Memory ran out") as caught:
        found = trained("auto")
    assert_identical(found, trained(4))
    assert (found[2], len(caught)) == (4, 2)


def test_the_size_is_saved(tmp_path):
    def trained(folder, epochs):
        model = limited(5)
        saving = fl.checkpoint(tmp_path / folder, resume=True)
        fl.Loop(sgd_step(model, micro_batch="auto")).run(batches(5, 8), saving, epochs=epochs)
        return model.state_dict()

    with warned("micro-batches of 4"):
        whole, _ = trained("whole", 2), trained("cut", 1)
    assert_identical(trained("cut", 2), whole)


@pytest.mark.filterwarnings("ignore:Memory ran out")
def test_what_halving_cannot_mend_is_raised():
    with refused(torch.OutOfMemoryError, "even with one sample at a time"):
        sgd_step(nn.Sequential(linear(), Limited(0)), micro_batch="auto")(batches(4)[0])
    with refused(RuntimeError, "cannot be multiplied"):
        sgd_step(nn.Linear(2, 2), micro_batch="auto")(batches(4)[0])
    model = limited(2)
    optimizer = torch.optim.SGD(model.parameters())
    with refused(RuntimeError, "x = x / 255"):
        fl.train_step(lambda x: model(x.div_(2)).mean(), model, optimizer, micro_batch="auto")(
            torch.ones(4, 4)
        )
    with refused((TypeError, ValueError), 'micro_batch="auto"'):
        sgd_step(model, micro_batch="yes")


def on_ranks(kind, size, most, backward):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.Tanh(), Limited(most if rank() else 100, backward), nn.Linear(8, 3)
    model = wrapped(nn.Sequential(*layers), kind)
    shares = [with_ignored(3, 8, 6, seed=1), with_ignored(2, 12, 3, seed=2)]
    together = [[*map(torch.cat, zip(*pair, strict=True))] for pair in zip(*shares, strict=True)]
    data = shares[rank()] if torch.distributed.is_initialized() else together
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Memory ran out")
        try:
            step = sgd_step(model, micro_batch=size)
            result = fl.Loop(step).run(data, fl.mean("loss", lambda out: out.loss))
        except torch.OutOfMemoryError as error:
            return str(error)
    return weights(model), result.metrics["loss"]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(("size", "backward"), [(2, False), ("auto", False), ("auto", True)])
def test_one_rank_runs_out_of_memory_and_all_go_on(two, kind, size, backward):
    if (kind, size, torch.__version__ < "2.13") == ("fsdp", "auto", True):
        pytest.skip("FSDP2 needs a recent torch for this.")
    for each in two(on_ranks, kind, size, 3, backward):
        torch.testing.assert_close(each, on_ranks(kind, None, 100, False))


def test_if_one_sample_does_not_fit_every_rank_says_so(two):
    assert all("even with one sample" in each for each in two(on_ranks, "ddp", "auto", 0, True))


def with_sync_norm():
    with refused(ValueError, "Pass a number"):
        sgd_step(nn.SyncBatchNorm(4), micro_batch="auto")


def test_collectives_inside_the_model_are_refused(two):
    two(with_sync_norm)
