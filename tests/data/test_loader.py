import random

import pytest
import torch
from checkpoint.job import Augmented, X, Y
from models import assert_identical, echo
from torch.utils.data import DataLoader, TensorDataset

import fnloop as fl


def seen(data, epochs=2):
    batches = []
    fl.Loop(batches.append).run(data, epochs=epochs)
    return batches


def inputs(data, **options):
    return torch.cat([x for x, _ in seen(data, **options)])


def test_it_is_a_dataloader_that_batches_like_torchs():
    for dataset in (TensorDataset(X, Y), [*zip(X, Y, strict=True)]):
        for drop_last in (False, True):
            ours = fl.loader(dataset, 8, drop_last=drop_last)
            theirs = DataLoader(dataset, 8, drop_last=drop_last)
            assert_identical([*ours], [*theirs])
            assert (len(ours), len(ours.dataset), ours.batch_size) == (len(theirs), 46, 8)
    assert isinstance(ours, DataLoader)


def test_each_epoch_and_seed_has_its_own_order_of_all_samples():
    first, second = torch.cat(seen(fl.loader(range(50), 7, shuffle=True))).view(2, 50).tolist()
    other = torch.cat(seen(fl.loader(range(50), 7, shuffle=True, seed=1), epochs=1)).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert len({tuple(first), tuple(second), tuple(other)}) == 3


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 5}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}],
)
def test_randomness_depends_on_seed_epoch_and_position_alone(options):
    expected = inputs(fl.loader(Augmented(), 8, shuffle=True))
    torch.seed()
    before = torch.get_rng_state(), random.getstate()
    actual = inputs(fl.loader(Augmented(), **{"batch_size": 8, "shuffle": True, **options}))
    assert_identical(actual, expected)
    assert_identical((torch.get_rng_state(), random.getstate()), before)


def test_augmentation_differs_between_samples_and_epochs():
    noise = inputs(fl.loader(Augmented(), 8)) - X.repeat(2, 1)
    assert len(noise.unique(dim=0)) == 92


def test_persistent_workers_hear_of_the_epoch():
    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [epoch]

    data = fl.loader(Epochs([9]), 1, num_workers=1, persistent_workers=True)
    assert torch.cat(seen(data, epochs=3)).tolist() == [0, 1, 2]


def test_a_handler_that_peeks_into_the_loader_does_not_move_the_place(tmp_path):
    data, batches, each = fl.loader(range(12), 2), [], fl.Events.ITERATION_COMPLETED
    plans = fl.checkpoint(tmp_path, {}, resume=True), fl.on(each, lambda m: next(iter(data)))
    for _ in range(2):
        fl.Loop(batches.append).run(data, *plans, fl.on(each(fl.at(4)), lambda m: fl.Suspend()))
    assert torch.cat(batches).tolist() == list(range(12))


def test_another_seed_is_a_change_of_data(tmp_path):
    saving = fl.checkpoint(tmp_path, {}, resume=True)
    fl.Loop(echo).run(fl.loader(range(9), 2, seed=1), saving)
    with pytest.raises(ValueError, match="seed was 1 and is now 2"):
        fl.Loop(echo).run(fl.loader(range(9), 2, seed=2), saving, epochs=2)


def test_another_batch_size_goes_on_from_the_same_sample(tmp_path):
    saving, batches = (
        fl.checkpoint(tmp_path, {}, resume=True, changes="apply", when=fl.Events.COMPLETED),
        [],
    )
    fl.Loop(batches.append).run(fl.loader(range(11), 2), saving, iterations=2)
    fl.Loop(batches.append).run(fl.loader(range(11), 5), saving)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5, 6, 7, 8], [9, 10]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((iter([1]), 1), "length and an index"), (([], 1), "no batches"), (([1], 0), "at least 1")],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.loader(*arguments)
