"""`fl.loader` with samplers and batch samplers; and data that needs a word of advice."""

import itertools
import random
import weakref
from unittest import mock

import pytest
import torch
from checkpoint.pausing import pause
from kit import refused, run
from models import echo
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

import fnloop as fl


class Buckets:
    """Batches of different sizes in a random order, as for samples of similar lengths."""

    def __init__(self, in_place=False):
        self.batches, self.in_place = [[0], [1, 2], [3, 4, 5], [6, 7], [8], [9, 10, 11]], in_place

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        batches = self.batches if self.in_place else [*self.batches]
        random.shuffle(batches)
        return iter(batches)


class Counting(list):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return index + random.random()


OPTIONS = {
    "weighted": lambda: {"batch_size": 2, "sampler": WeightedRandomSampler([0] + [1] * 11, 12)},
    "own generator": lambda: {
        "batch_size": 2,
        "sampler": RandomSampler(range(12), generator=torch.Generator()),
    },
    "buckets": lambda: {"batch_sampler": Buckets()},
}


def batches_of(data, *plans, epochs=2):
    seen = []
    fl.Loop(lambda batch: seen.append(batch.tolist())).run(data, *plans, epochs=epochs)
    return seen


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_run_resumes_without_loading_what_it_skips(tmp_path, kind):
    def train(*plans, **options):
        torch.seed(), random.seed()
        dataset = Counting(range(12))
        return batches_of(
            fl.loader(dataset, **OPTIONS[kind](), **{"seed": 0} | options), *plans
        ), dataset.loads

    whole, _ = train()
    assert whole[:6] != whole[6:]
    assert whole == train(num_workers=1)[0] != train(seed=1)[0]
    assert (kind == "weighted") == all(value >= 1 for batch in whole for value in batch)
    saving = fl.checkpoint(tmp_path, {}, resume=True)
    train(saving, pause(9))
    # The list of batches is restored. So is the dataset's count, but not this one.
    with mock.patch.object(
        Counting, "__getitem__", autospec=True, side_effect=Counting.__getitem__
    ) as load:
        assert train(saving)[0] == whole
    assert load.call_count == sum(map(len, whole[9:]))


def on_ranks(kind):
    options = OPTIONS[kind]() if kind in OPTIONS else {"sampler": DistributedSampler(range(12))}
    return batches_of(fl.loader(Counting(range(12)), seed=0, **options), epochs=1)


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_ranks_share_the_samplers_indices(two, kind):
    shared = [value for rank in two(on_ranks, kind) for batch in rank for value in batch]
    assert sorted(shared) == sorted(value for batch in on_ranks(kind) for value in batch)


def test_a_distributed_sampler_is_not_sharded_again(two):
    assert sorted(int(x) for rank in two(on_ranks, "distributed") for (x,) in rank) == [*range(12)]


@pytest.mark.parametrize("iteration", [6, 9, 12])
def test_a_sampler_whose_order_depends_on_earlier_passes(tmp_path, iteration):
    def train(*plans):
        data = fl.loader(range(12), batch_sampler=Buckets(in_place=True), seed=0)
        return batches_of(data, *plans, epochs=3)

    train(saving := fl.checkpoint(tmp_path, {}, resume=True), pause(iteration))
    assert train(saving) == train()


def test_such_a_sampler_is_refused_if_it_is_left_out(tmp_path):
    def train(*plans):
        saving = fl.checkpoint(tmp_path, {}, resume=True, unsaved=[buckets := Buckets(True)])
        batches_of(fl.loader(range(12), batch_sampler=buckets), saving, *plans)

    train(pause(9))
    with refused(ValueError, "the sampler gave another order than before"):
        train()


def test_bad_samplers():
    class Endless:
        def __iter__(self):
            return itertools.cycle(range(3))

    with refused(ValueError, "Endless does not seem to end"):
        batches_of(fl.loader(range(3), sampler=Endless()))
    with refused(ValueError, "Drop shuffle=True"):
        fl.loader(range(3), sampler=[0], shuffle=True)
    with refused(ValueError, "The batch sampler decides"):
        fl.loader(range(3), 2, batch_sampler=[[0]])
    with refused(TypeError, "read anew in each epoch"):
        fl.loader(range(3), sampler=iter([0]))


@pytest.mark.parametrize("kind", [dict, list])
def test_several_loaders_as_the_data(kind):
    loaders = {name: DataLoader(range(6), 2) for name in "ab"}
    with pytest.raises(TypeError) as caught:
        fl.Loop(lambda batch: batch["a"]).run(loaders if kind is dict else [*loaders.values()])
    assert "fl.epochwise(lambda epoch: zip(a, b))" in caught.value.__notes__[-1]


def test_a_list_of_images_is_not_taken_for_its_channels():
    images = [torch.zeros(3, 5 + n, 5) for n in range(4)]
    with refused(ValueError, "size="):
        run([(images, ["cat"] * 4)], fl.count_samples())
    with refused(ValueError, "size="):
        run([images], fl.count_samples())
    views = [torch.zeros(3, 5, 5)] * 2
    assert run([(views, torch.zeros(3)), [torch.zeros(3, 2)] * 4], fl.count_samples()).samples == 6


@pytest.mark.parametrize("grouped", [False, True])
def test_the_previous_batch_is_released_before_the_next_is_fetched(grouped):
    made = []

    def collate(samples):
        assert sum(each() is not None for each in made) <= grouped * (len(made) % 2)
        made.append(weakref.ref(batch := torch.tensor(samples)))
        return batch

    data = fl.loader(range(8), 2, collate_fn=collate)
    fl.Loop(len).run(fl.grouped(data, 2) if grouped else data, fl.mean("size", echo))
    assert len(made) == 4


def test_an_epoch_that_is_set_on_the_sampler_counts():
    sampler = DistributedSampler(range(12), 1, 0)
    batches = BatchSampler(sampler, 4, drop_last=False)
    for data in (
        fl.loader(range(12), 4, sampler=sampler),
        fl.loader(range(12), batch_sampler=batches),
    ):
        for epoch in (5, 2):
            (data.sampler if data.batch_size else data.batch_sampler.sampler).set_epoch(epoch)
            expected = [*sampler]
            assert torch.cat([*data]).tolist() == expected
