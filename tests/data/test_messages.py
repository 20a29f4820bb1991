"""Errors and warnings of data that no other test meets. Each names a remedy."""

import random
from itertools import count

import pytest
import torch
from kit import STEP, refused, reply, run, warned
from models import linear

import fnloop as fl
from fnloop import at


def saving(folder, **state):
    return fl.checkpoint(folder, state or {"model": linear()}, resume=True)


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (lambda: fl.grouped(fl.grouped([1], 2), 2), TypeError, "Group it once"),
        (lambda: len(fl.grouped(iter([1]), 2)), TypeError, "Pass data that has a len()"),
        (lambda: len(fl.epochwise(range)), TypeError, "Pass data that has a len()"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_call(mistake, kind, remedy):
    with refused(kind, remedy):
        mistake()


def test_data_that_can_be_read_only_once(tmp_path):
    with warned("Pass an iterable that can be read again"):
        run(iter([1, 2]), saving(tmp_path))


class CountsPasses:
    def __init__(self):
        self.passes = map(int, count())  # A checkpoint cannot see into a `map`.

    def __iter__(self):
        return iter([torch.tensor(next(self.passes))] * 6)


class ShuffleBuffer:
    def __iter__(self):
        held = [random.random(), random.random()]
        for _ in range(12):
            held.append(random.random())
            yield held.pop(0)


@pytest.mark.parametrize(
    ("data", "remedy"),
    [(CountsPasses, "give it state_dict()"), (ShuffleBuffer, "a generator of its own")],
)
def test_data_that_replays_differently(tmp_path, data, remedy):
    data, loop = data(), fl.Loop(lambda batch: random.random())
    loop.run(data, saving(tmp_path), reply(STEP(at(4)), fl.Suspend()))
    with refused(ValueError, remedy):
        loop.run(data, saving(tmp_path))
