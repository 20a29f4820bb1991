import random

import numpy as np
import pytest
import torch
from data import resuming
from data.resuming import STEP, Counting
from distributed.cluster import wrapped
from kit import refused
from models import linear, sgd_step

import fnloop as fl


def drawn():
    return [torch.randint(10**9, ()), random.randrange(10**9), np.random.randint(10**9)]  # noqa: NPY002 - the global one


def test_it_resumes_and_every_batch_is_another(tmp_path):
    seen = resuming.assert_resumes(tmp_path, lambda: fl.draws(drawn, 8), 8)
    assert len({n for rows in seen for n in rows}) == 3 * 24


def test_passes_that_end_early_rollbacks_and_skips(tmp_path):
    resuming.assert_leaves_passes_and_rolls_back(tmp_path, lambda: fl.draws(drawn, 7))
    whole = resuming.attempt(tmp_path / "all", lambda: fl.draws(drawn), iterations=4)
    rest = resuming.attempt(
        tmp_path / "rest", lambda: fl.draws(drawn), fl.skip_batches(2), iterations=3
    )
    assert [rows for rows, _ in rest] == [whole[n][0] for n in (0, 2, 3)]


def test_it_resumes_without_a_call(tmp_path):
    resuming.assert_loads_little(tmp_path, lambda c: fl.draws(lambda: Counting(c)([0])), 200, 2)


class Reader:
    def __init__(self):
        self.position, self.generator = 0, np.random.default_rng(0)

    def __call__(self):
        self.position += 1
        return [self.position, self.generator.integers(10**9)]


@pytest.mark.parametrize("epoch_length", [None, 4])
def test_the_functions_own_state_is_restored(tmp_path, epoch_length):
    limits = {"iterations": 12, "epoch_length": epoch_length}
    whole = resuming.attempt(tmp_path / "whole", lambda: fl.draws(Reader()), **limits)
    cut = resuming.cut_at(tmp_path / "cut", lambda: fl.draws(Reader()), STEP(fl.at(3, 8)), **limits)
    assert cut == whole


def batches_under(seed):
    torch.manual_seed(seed)
    return (
        fl.Loop(lambda b: int(b[0])).run(fl.draws(drawn, 3), fl.collect("all", int)).results["all"]
    )


def test_the_draws_follow_the_seed():
    assert batches_under(0) == batches_under(0) != batches_under(1)


def test_ranks_that_are_seeded_alike_get_other_batches(two):
    assert len({*two(batches_under, 0)[0]}) == 6


def with_a_generator_of_its_own():
    generator = torch.Generator().manual_seed(0)
    data = fl.draws(lambda: (torch.randn(2, 4, generator=generator), torch.arange(2)), 2)
    with refused(ValueError, "which fl.draws seeds for each rank"):
        fl.Loop(sgd_step(wrapped(linear(), "ddp"))).run(data)


def test_the_same_batch_on_every_rank_is_refused(two):
    two(with_a_generator_of_its_own)


def test_recover_gets_past_a_bad_draw(tmp_path):
    def batch():
        x = torch.randn(4, 4)
        return x * (float("nan") if x[0, 0] > 1.5 else 1), torch.arange(4) % 3

    model = linear()
    plans = fl.checkpoint(tmp_path, resume=True), fl.recover()
    with pytest.warns(fl.LoopWarning, match="went back"):
        result = fl.Loop(sgd_step(model)).run(fl.draws(batch), *plans, iterations=40)
    assert result.skipped
    assert model.weight.isfinite().all()


def test_an_epoch_that_would_never_end_is_refused():
    with refused(ValueError, "fl.draws(fn, length=200)"):
        fl.Loop(len).run(fl.draws(drawn), epochs=2)
    with refused(TypeError, 'fl.draws(lambda: get_batch("train"))'):
        fl.draws(lambda split: split)
