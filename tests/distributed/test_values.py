"""Several ranks measure and learn what one process does."""

import copy
from unittest import mock

import pytest
import torch
from distributed.cluster import rank, weights, wrapped
from models import forward_of, linear, noisy, samples
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset, default_collate
from torchmetrics import MetricCollection, PearsonCorrCoef
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassConfusionMatrix,
    MulticlassF1Score,
)

import fnloop as fl
from fnloop import Events, probes, sinks
from fnloop._distributed import collectives


def pair(out):
    return out.prediction.softmax(1), out.target


def measured(count, standalone):
    model = wrapped(noisy(), "ddp")
    both = MetricCollection({"accuracy": MulticlassAccuracy(3), "f1": MulticlassF1Score(3)})
    pearson = fl.metric("r", PearsonCorrCoef(), lambda o: (o.prediction[:, 0], o.target * 1.0))
    evaluator = fl.Loop(forward_of(model)).using(
        fl.mean("loss", lambda out: out.loss),
        fl.metric("both", both, pair),
        fl.metric("auroc", MulticlassAUROC(3), pair),
        fl.metric("confusion", MulticlassConfusionMatrix(3), pair),
        fl.collect("targets", lambda out: out.target),
    )
    if count > 9:  # torchmetrics cannot join the variances of single samples.
        evaluator = evaluator.using(pearson)
    data = fl.loader(TensorDataset(*samples(count)), 32)
    if standalone:
        result = evaluator.run(data, fl.eval_mode(model))
    else:
        result = fl.Loop(str).run(
            [0, 0], fl.evaluate("val", evaluator, data, model=model), epochs=2
        )
    confusion, targets = result.results.values()
    return dict(result.metrics), confusion.cpu(), torch.cat(targets).sort().values


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("count", "standalone"), [(389, False), (65, True), (2, False), (1, True)])
def test_metrics_equal_those_of_one_process(cluster, count, standalone):
    for each in cluster(measured, count, standalone):
        assert_close(each, measured(count, standalone), rtol=1e-4, atol=1e-5, equal_nan=True)


def running_and_final():
    running = []
    result = fl.Loop(torch.mean).run(
        [torch.full((1 + 2 * rank(),), 4.0 * rank())] * 2,
        fl.mean("x", lambda out: out),
        fl.on(Events.ITERATION_COMPLETED, lambda m: m.rank or running.append(m.metrics["x"])),
    )
    return running, result.metrics["x"], result.samples


def test_running_values_are_a_ranks_own_and_final_ones_are_joined(two):
    assert two(running_and_final) == [([0, 0], 3, 8), ([], 3, 8)]


def on_a_loader(count, collate_fn, longer_by=0):
    model = wrapped(linear(), "ddp")
    step = fl.train_step(forward_of(model), model, torch.optim.SGD(model.parameters(), lr=0.5))
    dataset = TensorDataset(*samples(count + longer_by * rank()))
    data, seen = fl.loader(dataset, 4, collate_fn=collate_fn), []
    watch = fl.on(Events.ITERATION_STARTED, lambda moment: seen.append(moment.samples))
    with mock.patch.object(
        collectives, "exchange_sizes", wraps=collectives.exchange_sizes
    ) as exchange:
        fl.Loop(step).run(data, fl.count_samples(), watch, epochs=2)
    return exchange.call_count, seen, weights(model)


def collated(items):
    return default_collate(items)


@pytest.mark.parametrize("count", [25, 29])
def test_the_loader_knows_the_sizes_that_the_ranks_would_exchange(cluster, count):
    known, exchanged = (cluster(on_a_loader, count, each) for each in (default_collate, collated))
    for (none, *ours), (many, *theirs) in zip(known, exchanged, strict=True):
        assert (none, many, ours[0][-1]) == (0, len(ours[0]), 2 * count)
        assert_close(ours, theirs, rtol=0, atol=0)


def test_ranks_whose_data_sets_differ_exchange_their_sizes(two):
    for exchanges, seen, _ in two(on_a_loader, 12, default_collate, 2):
        assert (exchanges, seen) == (4, [8, 13, 21, 26])


def trained(kind, sizes, group):
    """`sizes` has, for each rank, those of its batches. One process takes each update whole."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    average, model = wrapped(copy.deepcopy(plain), kind), wrapped(plain, kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    shards = [[samples(n, 10 * r + i) for i, n in enumerate(own)] for r, own in enumerate(sizes)]
    if torch.distributed.is_initialized():
        data = fl.grouped(shards[rank()], group) if group > 1 else shards[rank()]
    else:
        updates = zip(*(fl.grouped(shard, group) for shard in shards), strict=True)
        batches = [[batch for each in groups for batch in each] for groups in updates]
        data = [[*map(torch.cat, zip(*update, strict=True))] for update in batches]
    memory = sinks.Memory()
    result = fl.Loop(fl.train_step(forward_of(model), model, optimizer, clip_norm=0.3)).run(
        data,
        fl.mean("loss", lambda out: out.loss),
        fl.ema(model, average, decay=0.5),
        fl.log(Events.ITERATION_COMPLETED, memory, probes.weights(model), probes.grads(model)),
        epochs=2,
    )
    logged = {(step, record.tag): record.value for step, record in memory.records}
    return weights(model), weights(average), result.metrics["loss"], logged


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("group", [1, 2])
def test_ranks_equal_one_process_on_the_joined_batch(cluster, kind, group):
    sizes = [(2, 5, 1), (8, 3, 4), (1, 1, 6)][: cluster.size]
    expected, (first, *others) = trained(kind, sizes, group), cluster(trained, kind, sizes, group)
    assert_close(first, expected, rtol=1e-4, atol=1e-5)
    for each in others:
        assert_close(each, (*expected[:3], {}), rtol=1e-4, atol=1e-5)


def synchronisations():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model, calls = wrapped(noisy(), "ddp"), []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    step = fl.train_step(forward_of(model), model.module, torch.optim.SGD(model.parameters()))
    fl.Loop(step).run(fl.grouped([samples(4)] * (7 + rank()), 4))
    return len(calls)


def test_accumulation_synchronises_once_for_a_group(two):
    assert two(synchronisations) == [2, 2]


def shards_of(count, size):
    data = fl.loader(range(count), size, shuffle=True)
    batches = [batch.tolist() for batch in data]
    assert len(batches) == len(data)
    return batches


@pytest.mark.parametrize(("count", "size"), [(13, 2), (14, 2), (12, 2), (7, 1), (2, 4), (25, 4)])
def test_the_loader_shards_without_padding(three, count, size):
    shards = three(shards_of, count, size)
    assert sorted(n for shard in shards for batch in shard for n in batch) == list(range(count))
    assert max(len(batch) for shard in shards for batch in shard) <= size
    if size > 3 and count >= 6:  # Batch norm needs two.
        assert min(len(batch) for shard in shards for batch in shard) >= 2
    if size > 1 and count >= 3:
        assert len({len(shard) for shard in shards}) == 1
