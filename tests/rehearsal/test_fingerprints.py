"""Fingerprints say where two runs part, and check each resumption."""

import random

import pytest
import torch
from checkpoint.job import Job
from distributed.cluster import rank, wrapped
from hypothesis import given
from hypothesis import strategies as st
from kit import STEP, raising, refused, warned
from models import batches, echo, linear, noisy, sgd_step

import fnloop as fl
from fnloop import at, every
from fnloop._torch.digests import digests_of_tensors


def train(folder, *plans, data=None, when=STEP):
    random.seed()  # It is not used, so it must not count.
    model = noisy()
    recording = fl.fingerprint(folder, {"model": model}, when)
    plans = [plan(model) for plan in plans]
    fl.Loop(sgd_step(model)).run(data or batches(*[4] * 6), recording, *plans)
    return folder


def test_equal_runs_have_no_difference(tmp_path):
    assert fl.first_difference(train(tmp_path / "a"), train(tmp_path / "b", when=every(2))) is None


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        (lambda model: model[4].bias.data.copy_(model[4].bias.flip(0)), ("model/4.bias",)),
        (lambda model: torch.rand(1), ("random/torch",)),
    ],
)
def test_the_first_difference_is_named(tmp_path, change, parts):
    other = train(tmp_path / "b", lambda model: fl.on(STEP(at(4)), lambda m: change(model)))
    assert fl.first_difference(train(tmp_path / "a"), other) == fl.Difference(4, 0, parts)


def test_a_permuted_batch_comes_first(tmp_path):
    data = batches(*[4] * 6)
    data[2] = tuple(each.flip(0) for each in data[2])
    found = fl.first_difference(train(tmp_path / "a"), train(tmp_path / "b", data=data))
    assert (found.iteration, found.parts[0]) == (3, "batch")


@given(st.data(), st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int8]))
def test_a_digest_notices_a_swap_or_a_flipped_sign_and_ignores_the_layout(data, dtype):
    size = data.draw(st.sampled_from([2, 100, 70_001]))
    tensor = (torch.arange(size + 1) % 113 + 1).to(dtype)[1:]  # This view is not aligned.
    one, other = (data.draw(st.integers(0, size - 1)) for _ in range(2))
    swapped = tensor.clone()
    swapped[[one, other]] = tensor[[other, one]]
    strided = tensor.repeat_interleave(2)[::2]
    own, *others = digests_of_tensors([tensor, strided, swapped, -tensor, tensor[None]])
    assert [own == each for each in others] == [True, torch.equal(tensor, swapped), False, False]


def test_a_record_that_a_kill_cut_short_is_read_and_continued(tmp_path):
    whole, (path,) = train(tmp_path / "a"), train(tmp_path / "b").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert fl.first_difference(whole, tmp_path / "b") is None
    train(tmp_path / "b", data=batches(4, seed=1))
    assert fl.first_difference(whole, tmp_path / "b").iteration == 1


def resumable(folder, *plans, leaks=False):
    job, calls = Job("loader"), []

    def leak(moment):
        calls.append(moment)
        job.model[4].bias.data.add_(leaks and len(calls) == 8)

    recording = fl.fingerprint(folder, job.state)
    saving = fl.checkpoint(folder, job.state, resume=True)
    job.loop.run(job.data, fl.on(STEP, leak), recording, saving, *plans, epochs=2)
    return folder


@pytest.mark.parametrize("leaks", [False, True])
def test_a_resumed_run_checks_the_iterations_that_it_repeats(tmp_path, leaks):
    with pytest.raises(OSError, match="killed"):
        resumable(tmp_path, fl.on(STEP(at(11)), raising(OSError("killed"))), leaks=leaks)
    if leaks:
        with warned("differs from the interrupted run at iteration 8, in model/4.bias") as caught:
            resumable(tmp_path, leaks=True)
        assert len(caught) == 1
    else:
        assert fl.first_difference(resumable(tmp_path), resumable(tmp_path / "whole")) is None


def sharded(folder, changed):
    model = wrapped(linear(), "fsdp")

    def change(moment):
        if rank() == changed:
            model.weight.data.to_local().add_(1)

    recording = fl.fingerprint(folder, {"model": model})
    fl.Loop(echo).run(range(3), fl.on(STEP(at(2)), change), recording)


def test_each_rank_records_its_own_shards(cluster, tmp_path):
    last = cluster.size - 1
    for name, changed in (("a", None), ("b", last)):
        cluster(sharded, tmp_path / name, changed)
    found = fl.first_difference(tmp_path / "a", tmp_path / "b")
    assert found == fl.Difference(2, last, ("model/weight",))


def test_mistakes(tmp_path):
    with refused(FileNotFoundError, "Record them with fl.fingerprint"):
        fl.first_difference(tmp_path, tmp_path)
    with refused(ValueError, "the same when="):
        fl.first_difference(train(tmp_path / "a", when=at(1)), train(tmp_path / "b", when=at(2)))
    with refused(ValueError, "need a local folder"):
        fl.fingerprint("s3://bucket/a", {})
