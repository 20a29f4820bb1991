"""A loader without `seed=` follows `torch.manual_seed`, as a `DataLoader` does."""

import pytest
import torch
from kit import EPOCH, STEP, echo, record

import fnloop as fl


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


def shuffled(**options):
    return fl.loader(Noisy(), 4, shuffle=True, **options)


def seen_in(data, *plans, **limits):
    seen = []
    noting = record(
        seen,
        what=lambda moment: torch.cat(
            [*moment.batch] if type(moment.batch) is tuple else [moment.batch]
        ).tolist(),
    )
    fl.Loop(echo).run(data, noting, *plans, **limits)
    return seen


@pytest.mark.parametrize("read", [seen_in, lambda data: [each.tolist() for each in data]])
def test_the_order_and_the_noise_follow_the_global_seed(read):
    def seeded(number, **options):
        torch.manual_seed(number)
        return read(shuffled(**options))

    assert seeded(1) == seeded(1) != seeded(2)
    assert seeded(1, seed=7) == seeded(2, seed=7)


def test_two_runs_over_one_loader_differ():
    data = shuffled()
    assert seen_in(data) != seen_in(data)


def test_two_loaders_in_one_run_are_not_paired():
    a, b = shuffled(), shuffled()
    assert all(
        row[:4] != row[4:] for row in seen_in(fl.epochwise(lambda e: zip(a, b, strict=True)))
    )


def test_each_evaluation_has_the_same_noise():
    scoring = fl.evaluate("val", fl.Loop(echo).using(fl.mean("x", echo)), shuffled(), model=[])
    result = fl.Loop(torch.rand).run([1], scoring, epochs=2)
    first, second = (point.value for point in result.history["val/x"])
    assert first == second


def one(a, b):
    return a


def paired(a, b):
    return fl.epochwise(lambda epoch: zip(a, b, strict=True))


def mixed(a, b):
    return fl.epochwise(lambda epoch: a if epoch % 2 else zip(a, shuffled(), strict=True))


@pytest.mark.parametrize("arrange", [one, paired, mixed])
@pytest.mark.parametrize("when", [STEP(fl.at(2)), STEP(fl.at(4)), EPOCH(fl.at(1))])
def test_a_checkpoint_has_the_seed(tmp_path, arrange, when):
    def train(seed, folder, *plans):
        torch.manual_seed(seed)
        saving = fl.checkpoint(tmp_path / folder, resume=True)
        return seen_in(arrange(shuffled(), shuffled()), saving, *plans, epochs=3)

    train(0, "cut", fl.on(when, lambda moment: fl.Suspend()))
    assert train(1, "cut") == train(0, "whole")


def test_the_loaders_own_state_has_the_seed():
    first, second = shuffled(), shuffled()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close([*second], [*batches])
