"""However the data is cut, the update and the metrics are those of one large batch."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from kit import STEP, record, refused
from losses import LOSSES, by_fnloop, by_plain_torch, lengths, padded, tagger
from torch import nn
from torch.testing import assert_close
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop._data import group_outputs

BATCHES = [padded(rows, seed) for seed, rows in enumerate([[5, 4], [0], [1, 2, 1], [3]])]
WHOLE = [*map(torch.cat, zip(*BATCHES, strict=True))]


@given(st.sampled_from([*LOSSES]), st.lists(lengths, min_size=1, max_size=4))
def test_any_batches_equal_one(kind, rows):
    assume(any(map(any, rows)))
    batches = [padded(each, seed) for seed, each in enumerate(rows)]
    assert_close(by_fnloop(kind, batches), by_plain_torch(kind, batches))


def causal(library):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return library.LlamaForCausalLM(
        library.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )


def masked(library):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return library.BertForMaskedLM(library.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes))


def sequence_to_sequence(library):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "decoder_start_token_id": 0}
    return library.T5ForConditionalGeneration(library.T5Config(vocab_size=50, **sizes))


@pytest.mark.parametrize("build", [causal, masked, sequence_to_sequence])
def test_hugging_faces_models(build):
    torch.manual_seed(0)
    model = build(pytest.importorskip("transformers")).eval()
    ids = torch.randint(50, (5, 12))
    labels = ids.masked_fill(torch.arange(12) >= torch.tensor([[12], [11], [3], [2], [5]]), -100)
    whole = model(input_ids=ids, labels=labels).loss
    expected = torch.autograd.grad(whole, [*model.parameters()])
    data = [
        {"input_ids": x, "labels": y} for x, y in zip(ids.split(2), labels.split(2), strict=True)
    ]
    optimizer = torch.optim.SGD(model.parameters(), 0)
    step = fl.train_step(lambda batch: model(**batch), model, optimizer, allow_eval_mode=True)
    loss, outputs = fl.mean("loss", lambda out: out.loss), []
    result = fl.Loop(step).run(
        fl.grouped(data, 3),
        loss,
        fl.evaluate("val", fl.Loop(lambda batch: model(**batch)).using(loss), data, model=model),
        record(outputs, what=lambda moment: moment.output.loss.item()),
    )
    assert_close([p.grad for p in model.parameters()], expected)
    assert [*result.metrics.values(), *outputs] == pytest.approx([whole.item()] * 3)


@pytest.mark.parametrize("kind", ["ignored", "sum"])
def test_a_step_of_the_users_that_returns_a_number(kind):
    model = tagger()

    def step(batch):
        loss = LOSSES[kind](model(batch[0]), batch[1])
        loss.backward()
        return loss.item()

    result = fl.Loop(step).run(BATCHES, fl.mean("loss", float))
    assert result.metrics["loss"] == pytest.approx(step(WHOLE))


def test_a_loss_that_the_metrics_function_computes():
    model = tagger()
    means = [
        fl.mean(kind, lambda b, out, fn=LOSSES[kind]: fn(out, b[1]), with_batch=True)
        for kind in ("ignored", "weights")
    ]
    for kind, value in fl.Loop(lambda b: model(b[0])).run(BATCHES, *means).metrics.items():
        assert value == pytest.approx(LOSSES[kind](model(WHOLE[0]), WHOLE[1]).item())


def test_a_step_that_returns_a_part_of_the_groups_output():
    model = tagger()
    forward = fl.supervised(model, F.cross_entropy)
    inner = fl.train_step(forward, model, torch.optim.SGD(model.parameters(), 0))
    loop = fl.Loop(lambda group: inner(group).loss.item())
    result = loop.run(fl.grouped(BATCHES, 2), fl.mean("loss", float))
    assert result.metrics["loss"] == pytest.approx(forward(WHOLE).loss.item())


@pytest.mark.parametrize("where", ["step", "loop"])
def test_a_count_that_the_user_gives_wins(where):
    model, data = tagger(), [BATCHES[0], BATCHES[2]]
    forward, size = fl.supervised(model, F.cross_entropy), {where: lambda batch: 1}
    expected = sum(forward(batch).loss for batch in data) / 2
    (gradient,) = torch.autograd.grad(expected, model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    step = fl.train_step(forward, model, optimizer, size=size.get("step"))
    loop = fl.Loop(step, size=size.get("loop"))
    result = loop.run(fl.grouped(data, 2), fl.mean("loss", lambda out: out.loss))
    assert result.metrics["loss"] == pytest.approx(expected.item())
    assert_close(model.weight.grad, gradient)


def test_a_value_that_equals_the_loss_once_counts_by_its_size():
    certain = (torch.tensor([[99.0, 0]] * 3), torch.tensor([0, -100, -100]))
    unsure = (torch.tensor([[0.0, 1]]), torch.tensor([0]))
    errors = fl.mean("errors", lambda out: (out.prediction.argmax(1) != 0).float().mean())
    result = fl.Loop(fl.supervised(nn.Identity(), F.cross_entropy)).run([certain, unsure], errors)
    assert result.metrics["errors"] == 1 / 4


def test_a_mean_resumes_with_its_denominator():
    loop = fl.Loop(fl.supervised(tagger(), F.cross_entropy)).using(fl.mean("x", lambda o: o.loss))
    paused = loop.run(BATCHES, fl.on(STEP(fl.at(2)), lambda moment: fl.Suspend()))
    assert loop.run(BATCHES, start=paused).metrics == loop.run(BATCHES).metrics


def compiled(fn):
    return torch.compile(fn, backend="aot_eager", fullgraph=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", [compiled, torch.jit.script, torch.vmap])
def test_torchs_transforms_work_while_losses_are_watched(transform):
    def loss(scores: torch.Tensor, target: torch.Tensor):
        return F.cross_entropy(scores, target)

    kernel, batch = torch._C._nn.cross_entropy_loss, (torch.randn(4, 3), torch.arange(4) % 3)
    result = fl.Loop(lambda b: transform(loss)(*b)).run([batch], fl.mean("loss", lambda x: x))
    assert result.metrics["loss"] == pytest.approx(loss(*batch).item())
    assert torch._C._nn.cross_entropy_loss is kernel


class Job:
    def __init__(self, **options):
        self.model = tagger()

        def forward(batch):
            prediction = self.model(batch[0])
            return fl.Supervised(F.cross_entropy(prediction, batch[1]), prediction, batch[1])

        optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.step = fl.train_step(forward, self.model, optimizer, **options)

    def run(self, data, *plans):
        accuracy = MulticlassAccuracy(3, ignore_index=-100)
        result = fl.Loop(self.step).run(
            fl.grouped(data, 4),
            fl.mean("loss", lambda out: out.loss),
            fl.mean("scores", lambda out: out.prediction),
            fl.smoothed("top", lambda out: out.prediction.max()),
            fl.metric("accuracy", accuracy, lambda out: (out.prediction, out.target)),
            fl.collect("labels", lambda out: out.prediction.argmax(1)),
            *plans,
        )
        return dict(result.metrics), result.results["labels"]


@pytest.fixture
def large(monkeypatch):
    return lambda: monkeypatch.setattr(group_outputs, "MOST_BYTES", 100)


@pytest.mark.parametrize("skips", [False, True])
def test_large_outputs_are_freed_and_the_metrics_stay(large, skips):
    good = [each for each in BATCHES if each[1].max() >= 0] + BATCHES[:1]
    data = good + [(x / 0, y) for x, y in good] * skips + good
    expected, kept = Job(skip_non_finite=skips).run(data), []
    large()
    watch = record(kept, what=lambda moment: [part.output[1] for part in moment.parts])
    assert_close(Job(skip_non_finite=skips).run(data, watch), expected)
    assert not any(isinstance(each, torch.Tensor) for parts in kept for each in parts)
    with refused(RuntimeError, "moment.output.prediction"):
        torch.sum(kept[0][0])


def test_a_large_field_that_a_handler_names_is_kept(large):
    shapes = []
    large()
    Job().run(BATCHES, record(shapes, what=lambda moment: moment.output.prediction.shape))
    assert shapes == [(7, 3, 5)]


def test_a_changed_output_with_only_the_last_batchs_tensor_is_refused():
    model = nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters())
    inner = fl.train_step(lambda x: {"loss": model(x).sum(), "all": model(x)}, model, optimizer)
    data = fl.grouped([torch.ones(2, 4, 2), torch.ones(2, 5, 2)], 2)
    with refused(ValueError, "group.report"):
        fl.Loop(lambda group: {**inner(group)}).run(data, fl.mean("x", lambda out: out["all"]))


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_eval_mode_matters_to_llama_only_with_dropout(rate):
    model = causal(pytest.importorskip("transformers")).eval()
    model.model.layers[0].self_attn.attention_dropout = rate
    step = fl.train_step(lambda x: model(x, labels=x), model, torch.optim.SGD(model.parameters()))
    with refused(ValueError, "LlamaAttention") if rate else nullcontext():
        assert step(torch.ones(1, 3).long()).loss > 0


def test_a_batch_whose_targets_are_all_ignored_raises_no_alarm(tmp_path):
    guards = [fl.require_finite(), fl.recover(), fl.checkpoint(tmp_path, resume=True)]
    as_an_array = fl.mean("loss", lambda out: out.loss.numpy())
    result = fl.Loop(Job().step).run(BATCHES, as_an_array, *guards)
    assert (result.iteration, result.skipped, result.metrics["loss"] > 0) == (4, (), True)
