"""The errors and warnings of several ranks that no other test meets. Each must name its remedy."""

import os
import sys
from contextlib import nullcontext
from re import escape
from unittest import mock

import pytest
import torch
from distributed.cluster import rank, wrapped
from models import forward_of, linear, samples

import fnloop as fl
from fnloop import Events, sinks

BATCH = samples(4)


def refused(kind, remedy):
    return pytest.raises(kind, match=escape(remedy))


class Overstated:
    def __len__(self):
        return 3

    def __iter__(self):
        return iter([1.0, 2.0])


def short_of_its_length():
    with refused(ValueError if rank() else RuntimeError, "Correct its __len__"):
        fl.Loop(float).run(Overstated() if rank() else [1.0, 2.0, 3.0])


def test_data_that_ends_short_of_its_length_on_one_rank(two):
    two(short_of_its_length)


class Total:
    def reset(self):
        self.total = 0.0

    def update(self, value):
        self.total += value

    def compute(self):
        return self.total


def asking_for_the_client():
    link = sinks.connect(sinks.Memory())
    result = fl.Loop(float).run([1.0], link)
    if rank():
        with refused(LookupError, "Ask only if moment.rank == 0"):
            link.client(result)


def test_a_sinks_client_on_another_rank(two):
    two(asking_for_the_client)


def saving_shards(to):
    model = wrapped(linear(), "fsdp")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    step = fl.train_step(forward_of(model), *state.values())
    fl.Loop(step).run([BATCH], fl.checkpoint(to, state, resume=True))


def shards_at_a_url():
    with refused(ValueError, "Name a folder that all ranks share"):
        saving_shards("memory://shards")


def test_shards_at_a_url(two):
    two(shards_at_a_url)


def shards_in(folder):
    from torch.distributed.checkpoint import FileSystemWriter

    failing = mock.patch.object(FileSystemWriter, "write_data", side_effect=OSError("full"))
    with (
        refused(OSError, "Check that every rank can write there"),
        failing if rank() else nullcontext(),
    ):
        saving_shards(folder)


@pytest.mark.skipif(
    torch.__version__ < "2.7" and sys.version_info >= (3, 13),
    reason="That torch cannot pickle the error's traceback.",
)
def test_shards_that_one_rank_cannot_write(two, tmp_path):
    two(shards_in, tmp_path)


def rank_1_dies():
    dying = fl.on(Events.ITERATION_COMPLETED, lambda moment: os._exit(1) if moment.rank else None)
    fl.Loop(float).run([1.0, 2.0], dying)


def test_a_rank_that_dies_without_a_word(two):
    with refused(AssertionError, "Rank 1: It died") as raised:
        two(rank_1_dies)
    assert "Look in its output for the cause, then start all again" in str(raised.value)
