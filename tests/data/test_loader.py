import pickle
import random

import numpy as np
import pytest
import torch
from checkpoint.job import Augmented, X, Y
from models import assert_identical, echo
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    get_worker_info,
    random_split,
)

import fnloop as fl
from fnloop import testing
from fnloop._torch.randomness import RandomState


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
    expected = inputs(fl.loader(Augmented(), 8, shuffle=True, seed=0))
    torch.seed()
    before = torch.get_rng_state(), random.getstate()
    actual = inputs(fl.loader(Augmented(), seed=0, **{"batch_size": 8, "shuffle": True, **options}))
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


def test_a_pass_that_was_not_announced_is_the_next_epoch():
    data = fl.loader(Augmented(), 8, shuffle=True, seed=0)
    expected = inputs(data, epochs=3)
    data = fl.loader(Augmented(), 8, shuffle=True, seed=0)
    assert_identical(torch.cat([x for _ in range(3) for x, _ in data]), expected)

    batches, peek = [], fl.on(fl.Events.EPOCH_STARTED, lambda m: [*data] and None)
    fl.Loop(batches.append).run(data, peek, epochs=3)
    assert_identical(torch.cat([x for x, _ in batches]), expected)


def test_its_state_resumes_a_loop_written_by_hand():
    data, again = (fl.loader(range(8), 2, shuffle=True) for _ in range(2))
    list(data)
    batches = iter(data)
    next(batches)
    again.load_state_dict(data.state_dict())
    assert_identical([*again, *again], [*batches, *data])


def test_zipped_loaders_change_by_epoch_and_resume():
    def train(folder):
        a, b = (fl.loader(range(12), 2, shuffle=True, seed=seed) for seed in (0, 1))
        saving = fl.checkpoint(folder, {}, resume=True)
        fl.Loop(sum).run(fl.epochwise(lambda epoch: zip(a, b, strict=True)), saving, epochs=3)

    testing.check_resume(train)


class Offset(Dataset):
    offset = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.offset


def offset_by_a_hundred(worker):
    get_worker_info().dataset.offset = 100


def test_its_dataset_stands_for_the_users():
    own = Offset()
    data = fl.loader(own, 4)
    data.dataset.offset = 10
    assert (own.offset, data.dataset.dataset, data.dataset[1]) == (10, own, 11)
    assert isinstance(data.dataset, Offset)
    borrowed = DataLoader(data.dataset, 4, collate_fn=data.collate_fn)
    for each in (data, borrowed, fl.loader(pickle.loads(pickle.dumps(data.dataset)), 4)):
        assert next(iter(each)).tolist() == [10, 11, 12, 13]
    data.collate_fn = tuple
    assert [*data] == [(10, 11, 12, 13)]
    in_a_worker = fl.loader(own, 4, num_workers=1, worker_init_fn=offset_by_a_hundred)
    assert next(iter(in_a_worker)).tolist() == [100, 101, 102, 103]


def test_a_dataset_that_reads_batches_is_never_asked_for_a_sample():
    class Remote(Offset):
        def __getitem__(self, index):
            raise AssertionError

        def __getitems__(self, indices):
            return [2 * index for index in indices]

    assert torch.cat([*fl.loader(Subset(Remote(), [3, 1, 0]), 2)]).tolist() == [6, 2, 0]


DRAWS = {
    "torch": lambda: torch.rand(1).item(),
    "python": random.random,
    "numpy": np.random.rand,
    "normal": np.random.randn,
    "seed": lambda: float(torch.initial_seed()),
}


@pytest.mark.parametrize("spare_normal", [False, True])
@pytest.mark.parametrize("kind", DRAWS)
def test_a_rare_draw_has_the_value_that_it_would_have_if_all_samples_drew(kind, spare_normal):
    class Drawing(list):
        def __getitem__(self, index):
            return draw() if super().__getitem__(index) else 0.0

    draw = DRAWS[kind]
    np.random.seed(0)  # noqa: NPY002 - the global one
    np.random.randn(1 + (not spare_normal))  # noqa: NPY002 - the global one
    before = RandomState.capture()
    rare = torch.cat([*fl.loader(Drawing(n == 9 for n in range(12)), 4, seed=0)])
    after = [each() for each in DRAWS.values()]
    before.restore()
    assert after == [each() for each in DRAWS.values()]
    assert rare[9] == torch.cat([*fl.loader(Drawing([True] * 12), 4, seed=0)])[9] != 0


def test_subsets_of_tensors_batch_like_torchs():
    part = random_split(random_split(TensorDataset(X, Y), [40, 6])[0], [30, 10])[0]
    assert_identical([*fl.loader(part, 8)], [*DataLoader(part, 8)])


def test_unshuffled_it_holds_nothing_for_each_sample():
    assert next(iter(fl.loader(range(10**15), 2))).tolist() == [0, 1]


@pytest.mark.parametrize("usual", DRAWS)
@pytest.mark.parametrize("rare", DRAWS)
def test_a_second_generator_is_seeded_from_its_first_draw_on(usual, rare):
    class Drawing(list):
        def __getitem__(self, index):
            return DRAWS[usual]() + (DRAWS[rare]() if super().__getitem__(index) else 0.0)

    def loaded(uses_both):
        return torch.cat([*fl.loader(Drawing(map(uses_both, range(12))), 4, seed=0)])

    before = RandomState.capture()
    once = loaded(lambda n: n == 9)
    after = [each() for each in DRAWS.values()]
    before.restore()
    assert after == [each() for each in DRAWS.values()]
    assert (once[9], once[10]) == (loaded(lambda n: True)[9], loaded(lambda n: False)[10])
