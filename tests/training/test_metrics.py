import math

import pytest
import torch
from models import batches, curves, echo, forward_of, linear
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassConfusionMatrix,
    MulticlassF1Score,
)

import fnloop as fl
from fnloop import Events, probes, sinks


def pair(out):
    return out.prediction, out.target


def test_a_mean_weighs_batches_by_size():
    data = [torch.full((4,), 1.0), torch.full((1,), 6.0)]
    assert fl.Loop(torch.mean).run(data, fl.mean("loss", echo)).metrics["loss"] == 2.0


def test_a_mean_runs_within_an_epoch_and_starts_anew_in_the_next():
    seen = []
    result = fl.Loop.with_clock(lambda batch, clock: batch * clock.epoch).run(
        [1.0, 3.0],
        fl.mean("x", echo),
        fl.on(Events.ITERATION_COMPLETED, lambda m: seen.append(m.running["x"])),
        epochs=2,
    )
    assert seen == [1, 2, 2, 4]
    assert result.history["x"] == ((2, 2, 1), (4, 4, 2))


def test_a_misspelt_running_value_lists_the_known_ones():
    typo = fl.on(Events.ITERATION_COMPLETED, lambda m: m.running["lss"])
    with pytest.raises(KeyError, match=r"There are: \['loss'\]"):
        fl.Loop(echo).run([1.0], fl.mean("loss", echo), typo)


def test_a_mean_of_bfloat16_does_not_saturate():
    ones = [torch.ones((), dtype=torch.bfloat16)] * 1000
    assert fl.Loop(echo).run(ones, fl.mean("x", echo)).metrics["x"] == 1


def test_an_empty_batch_does_not_spoil_a_mean():
    data = [torch.ones(2), torch.ones(0)]
    assert fl.Loop(torch.mean).run(data, fl.mean("x", echo)).metrics["x"] == 1


def test_smoothing_starts_at_the_first_value_and_crosses_epochs():
    result = fl.Loop(echo).run([4.0, 0.0], fl.smoothed("x", echo, decay=0.5), epochs=2)
    assert [point.value for point in result.history["x"]] == [2, 1.5]


def test_a_window_averages_the_latest_batches_whether_grouped_or_resumed():
    seen, windowed = [], fl.smoothed("x", echo, window=3)
    watch = fl.on(Events.ITERATION_COMPLETED, lambda moment: seen.append(moment.metrics["x"]))
    loop = fl.Loop(echo).using(windowed, watch)
    loop.run([3.0, 6.0, 0.0, 9.0], epochs=2, start=loop.run([3.0, 6.0, 0.0, 9.0], iterations=2))
    assert seen == [3, 4.5, 3, 5, 4, 6, 3, 5]

    def step(group):
        group.report([*group], total := sum(group))
        return total

    assert fl.Loop(step).run(fl.grouped([3.0, 6.0, 0.0, 9.0], 2), windowed).metrics["x"] == 5
    with pytest.raises(TypeError, match="Drop one of them"):
        fl.smoothed("x", echo, decay=0.9, window=3)


def test_a_derived_metric_follows_each_final_value_and_can_stop_the_run():
    evaluator = fl.Loop(echo).using(fl.derived("double", "x", lambda x: 2 * x), fl.mean("x", echo))
    result = fl.Loop(echo).run(
        [0.0],
        fl.early_stop("val/double", mode="min", patience=1),
        fl.evaluate("val", evaluator, [1.0, 2.0], model=linear()),
        epochs=5,
    )
    assert [(point.value, point.epoch) for point in result.history["val/double"]] == [
        (3, 1),
        (3, 2),
    ]


def test_a_run_can_be_carried_on_with_the_other_kind_of_smoothing():
    windowed, decaying = fl.smoothed("x", echo, window=2), fl.smoothed("x", echo, decay=0.5)
    loop, data = fl.Loop(echo), [2.0, 4.0, 9.0]
    for first, second in ((windowed, decaying), (decaying, windowed)):
        assert loop.run(data, second, start=loop.run(data, first, iterations=2)).metrics["x"] == 6


def test_a_derived_metric_is_no_misspelling_of_its_source():
    undeclared = fl.on(Events.EPOCH_COMPLETED, lambda moment: fl.Publish({"mse": 9.0}))
    result = fl.Loop(echo).run([1], undeclared, fl.derived("rmse", "mse", math.sqrt))
    assert result.metrics["rmse"] == 3


def test_a_derived_metric_needs_another_that_exists():
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        fl.Loop(echo).check(fl.mean("loss", echo), fl.derived("perplexity", "los", math.exp))
    with pytest.raises(ValueError, match="Name the new metric first"):
        fl.derived("loss", "loss", math.exp)


def test_each_metric_has_a_form_that_sees_the_batch():
    def difference(batch, out):
        return out - batch

    result = fl.Loop(lambda batch: 3 * batch).run(
        [1.0, 3.0],
        fl.mean("mean", difference, with_batch=True),
        fl.smoothed("smooth", difference, decay=0.75, with_batch=True),
        fl.metric("object", MeanMetric(), lambda b, out: (out - b,), with_batch=True),
    )
    assert dict(result.metrics) == {"mean": 4, "smooth": 3, "object": 4}


def test_a_torchmetrics_object_gives_its_own_value_in_each_epoch_and_run():
    data, forward = batches(7, 7, 3), forward_of(linear())
    expected = MulticlassF1Score(3)
    for batch in data:
        expected.update(*pair(forward(batch)))
    prototype = MulticlassF1Score(3)
    prototype.update(torch.tensor([0]), torch.tensor([1]))
    loop = fl.Loop(forward).using(fl.metric("f1", prototype, pair))
    for _ in range(2):
        history = loop.run(data, epochs=2).history["f1"]
        assert [point.value for point in history] == [expected.compute().item()] * 2
    assert prototype.update_count == 1


def test_dicts_and_vectors_flatten_and_a_matrix_stays_whole():
    result = fl.Loop(forward_of(linear())).run(
        batches(8, 8),
        fl.metric("all", MetricCollection({"acc": MulticlassAccuracy(3)}), pair),
        fl.metric("f1", MulticlassF1Score(3, average=None), pair),
        fl.metric("confusion", MulticlassConfusionMatrix(3), pair),
    )
    assert [*result.metrics] == ["all/acc", "f1/0", "f1/1", "f1/2"]
    assert result.results["confusion"].sum() == 16


def test_an_epoch_that_is_cut_short_gives_final_values():
    plans = fl.mean("mean", echo), fl.metric("object", MeanMetric(), lambda out: (out,))
    result = fl.Loop(echo).run([1.0, 3.0, 8.0], *plans, iterations=2)
    assert dict(result.history) == {"mean": ((2, 2, 1),), "object": ((2, 2, 1),)}


def test_a_logger_listed_before_the_metric_logs_this_epochs_value(tmp_path):
    fl.Loop.with_clock(lambda batch, clock: float(clock.epoch)).run(
        range(2),
        fl.log(Events.EPOCH_COMPLETED, sinks.TensorBoard(tmp_path), probes.metrics()),
        fl.mean("x", echo),
        epochs=2,
    )
    assert curves(tmp_path) == {"x": [(2, 1), (4, 2)]}


def test_a_metric_that_returns_a_dict_is_logged_under_its_keys(tmp_path):
    class PerClass:
        def update(self, value): ...
        def reset(self): ...
        def compute(self):
            return {"cat": 0.5}

    log = fl.log(Events.EPOCH_COMPLETED, sinks.TensorBoard(tmp_path), probes.metrics())
    fl.Loop(echo).run([1], fl.metric("f1", PerClass(), lambda out: (out,)), log)
    assert curves(tmp_path) == {"f1/cat": [(1, 0.5)]}


def test_collecting_keeps_detached_copies_of_one_epoch():
    buffer = torch.zeros(1, requires_grad=True)

    def step(batch):
        buffer.data.fill_(batch)
        return {"y": buffer}

    result = fl.Loop(step).run([1, 2], fl.collect("kept", echo), epochs=2)
    kept = [item["y"] for item in result.results["kept"]]
    assert torch.cat(kept).tolist() == [1, 2]
    assert not any(tensor.requires_grad for tensor in kept)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.mean(echo, echo), "name must be a non-empty string"),
        (lambda: fl.mean("x", lambda batch, out: 1), "with_batch=True"),
        (lambda: fl.smoothed("x", echo, decay=1), "below 1"),
        (lambda: fl.metric("x", MeanMetric, echo), "needs an object with update"),
        (lambda: fl.metric("x", 3, echo), "needs an object with update"),
        (lambda: fl.Loop(str).run([1], fl.mean("x", echo)), "must return a number"),
        (lambda: fl.Loop(echo).run([1], fl.metric("x", MeanMetric(), echo)), "return a tuple"),
        (lambda: fl.Loop(len).run([["a", "b"]], fl.mean("x", echo)), "size="),
    ],
)
def test_bad_input_is_refused_with_a_remedy(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
