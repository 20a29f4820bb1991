"""Ranks give the numbers of one process with one batch, or refuse."""

import pytest
import torch
import torch.distributed as dist
from distributed.cluster import rank, wrapped
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kit import STEP, echo, refused
from losses import LOSSES, by_fnloop, by_plain_torch, lengths, padded, tagger
from models import forward_of, linear, samples, sgd_step
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import fnloop as fl
from fnloop import Events, probes, sinks


def shares_of(rows):
    return [[padded(each, 9 * r + n) for n, each in enumerate(own)] for r, own in enumerate(rows)]


def on_a_rank(kind, rows, wrapper):
    return by_fnloop(kind, shares_of(rows)[rank()], lambda model: wrapped(model, wrapper))


@settings(max_examples=30)
@given(data=st.data(), kind=st.sampled_from([*LOSSES]), wrapper=st.sampled_from(["ddp", "fsdp"]))
def test_any_batches_groups_and_ranks_equal_one_batch(two, three, data, kind, wrapper):
    cluster, fixed = data.draw(st.sampled_from([two, three])), data.draw(st.integers(1, 3))
    # FSDP needs as many batches on every rank.
    group = st.lists(lengths, min_size=fixed if wrapper == "fsdp" else 1, max_size=fixed)
    rows = [data.draw(group) for _ in range(cluster.size)]
    assume(any(any(batch) for own in rows for batch in own))
    expected = by_plain_torch(kind, [batch for own in shares_of(rows) for batch in own])
    for each in cluster(on_a_rank, kind, rows, wrapper):
        assert_close(each, expected)


def ungrouped(kind, rows):
    model = wrapped(tagger(), "ddp")
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    fl.Loop(fl.train_step(fl.supervised(model, LOSSES[kind]), model, optimizer)).run(
        shares_of(rows)[rank()]
    )
    return model.module.weight.detach()


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("rows", [[[[5, 5]], [[0]], [[1, 2, 1]]], [[[1, 1]], [[4]], [[0, 2, 1]]]])
def test_ranks_with_unequal_padding_and_no_groups(three, kind, rows):
    expected = by_plain_torch(kind, [own[0] for own in shares_of(rows)])[0]
    assert_close(three(ungrouped, kind, rows), [expected] * 3)


def logged(folder, pause=None):
    """Only rank 0 has the log plan."""
    memory, values = sinks.Memory(), torch.arange(80.0).square()
    data = fl.loader(values, 4 // (dist.get_world_size() if dist.is_initialized() else 1))
    plans = [
        fl.mean("x", echo),
        fl.mean("stretch", echo, per=STEP(fl.every(7))),
        fl.smoothed("smooth", echo),
        fl.checkpoint(folder, resume=True, when=STEP(fl.every(9))),
        *[fl.on(STEP(fl.at(pause or 1)), lambda moment: fl.Suspend())] * bool(pause),
    ]
    when = STEP | Events.COMPLETED
    plans += [fl.log(when, memory, probes.metrics(), probes.clock("epoch"))] * (rank() == 0)
    fl.Loop(echo).run(data, *plans, epochs=2)
    return {tag: memory.curve(tag) for tag in ("x", "stretch", "smooth", "epoch") if not rank()}


def test_a_logged_mean_is_that_of_all_ranks(two, tmp_path):
    expected = logged(tmp_path / "one")
    assert_close(two(logged, tmp_path / "whole")[0], expected)
    first, second = two(logged, tmp_path / "cut", 13)[0], two(logged, tmp_path / "cut")[0]
    assert_close({tag: first[tag] + second[tag] for tag in first}, expected)


def evaluated(kind, count, shape):
    rows = torch.arange(float(count))
    sampler = DistributedSampler(rows, shuffle=False, drop_last=kind == "dropping")
    data = {
        "fl.loader": lambda: fl.loader(rows, 3),
        "batch sampler": lambda: fl.loader(
            rows, batch_sampler=BatchSampler(range(count), 3, False)
        ),
    }.get(kind, lambda: DataLoader(rows, 3, sampler=sampler))()
    item = {
        "tensor": echo,
        "dict": lambda out: {"rows": out, "names": [str(n) for n in out], "loss": out.mean()},
        "ragged": lambda out: out[:, None].expand(-1, 1 + rank()),
        "list": lambda out: out.tolist(),
    }[shape]
    before = len(sampler)
    result = fl.Loop(echo).run(data, fl.eval_mode(), fl.mean("x", echo), fl.collect("all", item))
    assert len(sampler) == before
    items = [each["rows"] if shape == "dict" else each for each in result.results["all"]]
    found = [float(torch.as_tensor(row).flatten()[0]) for each in items for row in each]
    return found, result.metrics["x"], result.samples


@pytest.mark.parametrize("kind", ["fl.loader", "batch sampler", "padding", "dropping"])
@pytest.mark.parametrize("shape", ["tensor", "dict", "ragged", "list"])
def test_an_evaluation_has_each_sample_once_and_in_order(three, kind, shape):
    for count in (4 if kind == "dropping" else 2, 10, 23):
        assert (
            three(evaluated, kind, count, shape) == [([*range(count)], (count - 1) / 2, count)] * 3
        )


def on_the_same_batches(sharded, meant):
    model, dataset = wrapped(linear(), "ddp"), TensorDataset(*samples(8))
    data = DataLoader(dataset, 4, sampler=DistributedSampler(dataset) if sharded else None)
    loop = fl.Loop(sgd_step(model), data_parallel=dist.group.WORLD if meant else None)
    if sharded or meant:
        return loop.run(data).iteration
    with refused(ValueError, "DistributedSampler"):
        loop.run(data)
    return None


def test_the_same_batches_on_every_rank_are_refused_unless_meant(two):
    assert two(on_the_same_batches, False, False) == [None, None]
    assert two(on_the_same_batches, False, True) == [2, 2]
    assert two(on_the_same_batches, True, False) == [1, 1]


class Total:
    def __init__(self, joins):
        self.joins = joins

    def reset(self):
        self.total = torch.zeros(())

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        if self.joins:
            dist.all_reduce(self.total)
        return self.total


def with_a_plain_metric():
    def run(joins):
        total = fl.metric("total", Total(joins), lambda out: (out,))
        return fl.Loop(echo).run(fl.loader(range(9), 2), total, fl.eval_mode())

    joined = run(joins=True).metrics["total"]
    with refused(ValueError, "another value on each rank"):
        run(joins=False)
    return joined


def test_a_metric_that_cannot_be_merged_must_agree(two):
    assert two(with_a_plain_metric) == [36, 36]


def with_gradients_on():
    loop = fl.Loop(forward_of(linear())).using(fl.mean("loss", lambda out: out.loss))
    dataset = TensorDataset(*samples(7))
    for data in (
        fl.loader(dataset, 1),
        DataLoader(dataset, 2, sampler=DistributedSampler(dataset)),
    ):
        with refused(ValueError, "fl.eval_mode(model)"):
            loop.run(data)


def test_an_evaluation_that_would_be_cut_like_a_training_is_refused(two):
    two(with_gradients_on)


def order_of_a_run(seed):
    torch.manual_seed(seed + rank())
    other, seen = fl.cycle(fl.loader(range(12), 6, shuffle=True)), []
    loop = fl.Loop(lambda batch: seen.extend([batch.tolist(), next(other).tolist()]))
    loop.run(fl.loader(range(12), 6, shuffle=True))
    return seen


def test_ranks_with_different_seeds_agree_on_the_order(two):
    (own, second), (others, others_second) = two(order_of_a_run, 0)
    assert sorted(own + others) == sorted(second + others_second) == [*range(12)]
    assert second != own != two(order_of_a_run, 5)[0][0]


class Padding:
    """A sampler of another library's."""

    def __init__(self, dataset):
        self.dataset, self.num_replicas, self.total_size = dataset, 2, len(dataset) + 1

    def __iter__(self):
        return iter([*range(len(self.dataset)), 0][rank() :: 2])


def with_other_libraries_padding():
    from accelerate.data_loader import prepare_data_loader

    def prepared(count, **options):
        return prepare_data_loader(
            DataLoader(range(count), 2), num_processes=2, process_index=rank(), **options
        )

    def mean_of(data):
        return fl.Loop(echo).run(data, fl.eval_mode(), fl.mean("x", echo)).metrics["x"]

    for data in (DataLoader(range(5), 2, sampler=Padding(range(5))), prepared(5)):
        with refused(ValueError, "skew the metrics"):
            mean_of(data)
    return mean_of(prepared(8)), mean_of(prepared(5, even_batches=False))


def test_other_libraries_padding_is_refused(two):
    pytest.importorskip("accelerate")
    assert two(with_other_libraries_padding) == [(3.5, 2)] * 2
    two.close()  # Accelerate has now fixed its view of the processes, which later tests set up.


def sharded_after(count):
    torch.manual_seed(0)
    model = wrapped(linear(), "fsdp")
    fl.Loop(sgd_step(model)).run(fl.grouped([samples(4)] * (1 + count * rank()), 2))
    return [each.full_tensor() for each in model.parameters()]


def test_a_sharded_model_takes_groups_of_unequal_length(two):
    torch.testing.assert_close(two(sharded_after, 1), two(sharded_after, 0))
