"""Items that change in place, in a container too long to follow one by one."""

import collections
import dataclasses
import threading
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from checkpoint.pausing import pause
from kit import STEP, raising, refused
from models import linear
from torch.utils.data import DataLoader, Dataset

import fnloop as fl
from fnloop import testing
from fnloop._state.rows import MOST_FOLLOWED

SIZE = MOST_FOLLOWED + 1
CHOSEN = [4_000, 77, 4_000, SIZE - 1, 77, 4_000]
Pair = collections.namedtuple("Pair", "name losses")


@dataclasses.dataclass
class Record:
    losses: list
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __reduce__(self):
        raise AssertionError("The user's code was run.")


def appended(losses, n):
    losses.append(n)
    return sum(losses)


def added(row, key, n):
    row[key] += n
    return float(row[key])


# How to make a row, and how to change it and get a number that depends on all its changes.
ROWS = {
    "list": (list, appended),
    "dict": (lambda: {"seen": 0, "path": "a.png"}, lambda row, n: added(row, "seen", n)),
    "tensor": (lambda: torch.zeros(2), lambda row, n: added(row, 1, n)),
    "array": (lambda: np.zeros(2), lambda row, n: added(row, 1, n)),
    "tuple": (
        lambda: (torch.ones(1).expand(3), torch.zeros(2)),
        lambda row, n: added(row[1], 0, n),
    ),
    "named tuple": (lambda: Pair("a", []), lambda row, n: appended(row.losses, n)),
    "object": (lambda: Record([]), lambda row, n: appended(row.losses, n) + row.lock.locked()),
}


def values_of(folder, kind, *plans, container=list, state=lambda rows: {}):
    make, change = ROWS[kind]
    rows = container(make() for _ in range(SIZE))
    values = fl.fold("values", STEP, (), lambda kept, moment: (*kept, moment.output))
    saving = fl.checkpoint(folder, state(rows), resume=True, when=STEP(fl.every(2)), keep=None)
    loop = fl.Loop(lambda n: change(rows[CHOSEN[n]], n + 1))
    return loop.run(range(len(CHOSEN)), values, saving, *plans).state(values)


def cut_and_resumed(folder, kind, **options):
    values_of(folder, kind, pause(1), **options)
    with suppress(OSError):
        values_of(folder, kind, fl.on(STEP(fl.at(5)), raising(OSError())), **options)
    return values_of(folder, kind, **options)


@pytest.mark.parametrize("kind", ROWS)
def test_a_few_that_change_are_resumed(tmp_path, kind):
    assert cut_and_resumed(tmp_path, kind) == (1, 2, 4, 4, 7, 10)


@pytest.mark.parametrize(
    "container", [tuple, collections.deque, lambda rows: dict(enumerate(rows))]
)
def test_in_any_container(tmp_path, container):
    assert cut_and_resumed(tmp_path, "list", container=container) == (1, 2, 4, 4, 7, 10)


@pytest.mark.parametrize(
    ("bad", "expected"), [(1, (2, 3, 4, 7, 9)), (3, (1, 2, 4, 7, 7))], ids=["to the start", "later"]
)
@pytest.mark.parametrize("kind", ["dict", "tensor"])
def test_a_rollback_undoes_them(tmp_path, kind, bad, expected):
    back = fl.on(STEP(fl.at(bad)), lambda m: None if m.rollbacks else fl.Rollback())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The run went back")
        assert values_of(tmp_path, kind, back) == expected


def test_the_rate_finder_leaves_none_changed():
    model, seen = linear(), [[] for _ in range(SIZE)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def forward(x):
        seen[4_000].append(1)
        return model(x).square().mean()

    loop = fl.Loop(fl.train_step(forward, model, optimizer))
    fl.find_lr(loop, [torch.ones(2, 4)], model, optimizer, steps=3)
    assert not any(seen)


def test_a_state_dict_may_save_one_long_list_and_leave_out_another(tmp_path):
    class Tracker:
        def __init__(self, rows):
            self.rows, self.names = rows, [[n] for n in range(SIZE)]

        def state_dict(self):
            return {"names": self.names}

        def load_state_dict(self, state):
            self.names = state["names"]

    found = cut_and_resumed(tmp_path, "list", state=lambda rows: {"tracker": Tracker(rows)})
    assert found == (1, 2, 4, 4, 7, 10)


def test_rows_are_written_only_if_they_changed_and_only_once(tmp_path):
    def size(name, kind, *plans, **options):
        values_of(tmp_path / name, kind, *plans, **options)
        return len(
            torch.load(fl.latest_checkpoint(tmp_path / name))["__fnloop__"]["ranks"][0]["changes"][
                "text"
            ]
        )

    assert size("changed", "dict") > 10 * SIZE
    assert size("listed", "dict", state=lambda rows: {"rows": rows}) < SIZE
    assert size("unchanged", "dict", fl.on(fl.Events.STARTED, lambda m: fl.Suspend())) < SIZE


class Relabelled(Dataset):
    def __init__(self, kind):
        self.rows = [ROWS[kind][0]() for _ in range(SIZE)]
        self.key = "seen" if kind == "dict" else 1

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index, float(self.rows[index][self.key])


class InOneTensor(Relabelled):
    def __init__(self, kind):
        self.rows, self.key = torch.zeros(SIZE, 2), 1


@pytest.mark.parametrize("loader", [DataLoader, fl.loader])
@pytest.mark.parametrize(
    ("make", "kind"), [(Relabelled, "dict"), (Relabelled, "tensor"), (InOneTensor, "tensor")]
)
def test_a_dataset_that_the_step_relabels(tmp_path, make, kind, loader):
    def train(folder, *plans):
        dataset = make(kind)

        def step(batch):
            for index in batch[0].tolist():
                dataset.rows[index][dataset.key] += index % 3
            return float(batch[1].sum())

        data = loader(dataset, 2, sampler=CHOSEN)
        saving = fl.checkpoint(folder, resume=True)
        values = fl.fold("values", STEP, (), lambda kept, moment: (*kept, moment.output))
        return fl.Loop(step).run(data, values, saving, *plans, epochs=2).state(values)

    for cut in (2, 4):
        train(tmp_path / "cut", pause(cut))
    assert train(tmp_path / "cut") == train(tmp_path / "whole")


@pytest.mark.parametrize("names", [range(SIZE + 1), range(SIZE, 0, -1)])
def test_other_rows_than_before_are_refused(tmp_path, names):
    def train(names, *plans):
        rows = [(name, []) for name in names]
        loop = fl.Loop(lambda n: rows[n][1].append(n))
        loop.run(range(3), fl.checkpoint(tmp_path, resume=True), *plans)

    train(range(SIZE), pause(1))
    with refused(ValueError, "rows[:] cannot take its saved state: it begins with other items"):
        train(names)


def test_a_rehearsal_compares_them():
    def train(folder, *, loses):
        seen = [[] for _ in range(SIZE)]
        saving = fl.checkpoint(folder, resume=True, unsaved=[seen] * loses)
        fl.Loop(lambda n: appended(seen[n], 1)).run(CHOSEN, saving, epochs=2)

    testing.check_resume(lambda folder: train(folder, loses=False), iterations=3, epochs=2)
    with pytest.raises(AssertionError, match="does not resume exactly"):
        testing.check_resume(lambda folder: train(folder, loses=True), iterations=3, epochs=2)
