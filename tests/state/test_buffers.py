"""A listed buffer comes back as it was saved, however it is changed and however it loads."""

import tempfile

import pytest
import torch
from checkpoint.pausing import pause
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fnloop as fl
from fnloop._state.sampling import MOST_FOLLOWED

STEPS = 6


def row(number):
    return {"state": torch.tensor(number), "priority": 1.0}


class Buffer:
    def __init__(self, size, rebinds):
        self.rows, self.rebinds = [row(-n) for n in range(size)], rebinds

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        if self.rebinds:
            self.rows = state["rows"]
        else:
            self.rows[:] = state["rows"]

    def overwrite(self, n):
        self.rows[n % 3] = row(n)

    def shift(self, n):
        self.rows.append(row(n))
        del self.rows[0]

    def rebuild(self, n):
        self.rows = [*self.rows[1:], row(n)]

    def rank(self, n):
        self.rows[n % 3]["priority"] += n

    def relabel(self, n):
        self.rows[n % 3]["state"] = torch.tensor(10 * n)

    def read(self, n):
        pass


def after(changes, cuts, size, rebinds):
    with tempfile.TemporaryDirectory() as folder:
        for plans in [*([pause(cut)] for cut in sorted(cuts)), []]:
            buffer = Buffer(size, rebinds)
            saving = fl.checkpoint(folder, {"buffer": buffer}, resume=True)
            loop = fl.Loop(lambda n, buffer=buffer: getattr(buffer, changes[n])(n))
            loop.run(range(STEPS), saving, *plans)
    return [(int(each["state"]), each["priority"]) for each in buffer.rows]


def by_hand(changes, size):
    buffer = Buffer(size, True)
    for n, change in enumerate(changes):
        getattr(buffer, change)(n)
    return [(int(each["state"]), each["priority"]) for each in buffer.rows]


CHANGES = st.sampled_from(["overwrite", "shift", "rebuild", "rank", "relabel", "read"])


@settings(max_examples=settings().max_examples // 3)
@given(
    st.lists(CHANGES, min_size=STEPS, max_size=STEPS),
    st.sets(st.integers(1, STEPS - 1), min_size=1, max_size=3),
    st.booleans(),
)
@example(["read", *["overwrite"] * 3, "read", "read"], {1, 4}, True)
@example(["rank", "rank", "shift", "read", "read", "read"], {3}, True)
def test_any_changes_and_cuts(changes, cuts, rebinds):
    assert after(changes, cuts, 3, rebinds) == by_hand(changes, 3)


@pytest.mark.parametrize("rebinds", [True, False])
def test_with_more_rows_than_are_followed(rebinds):
    changes, size = ["relabel", "rank", "overwrite", "shift", "rank", "read"], MOST_FOLLOWED + 1
    assert after(changes, {2, 4}, size, rebinds) == by_hand(changes, size)
