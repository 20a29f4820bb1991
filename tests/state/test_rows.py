"""Items that change in place, in a container too long to follow one by one."""

import collections
import dataclasses
import threading
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from checkpoint.pausing import assert_resumes, pause
from kit import STEP, raising, refused, warned
from models import linear
from torch.utils.data import DataLoader, Dataset

import fnloop as fl
from fnloop import testing
from fnloop._state.sampling import MOST_FOLLOWED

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


def test_only_what_has_changed_is_written(tmp_path):
    def size(name, step, state=lambda rows: {}):
        rows = [{"image": torch.zeros(300), "label": 0} for _ in range(SIZE)]
        saving = fl.checkpoint(tmp_path / name, state(rows), resume=True)
        fl.Loop(lambda n: step(rows)).run([0], saving)
        changes = torch.load(fl.latest_checkpoint(tmp_path / name))["__fnloop__"]["ranks"][0]
        assert not changes["changes"]["tensors"]
        return changes["changes"]["text"].count('"label"')

    def relabel(rows):
        for row in rows:
            row["label"] = 1

    assert size("none", len) == 0
    assert 1 <= size("one", lambda rows: relabel(rows[77:78])) < 100
    assert size("all", relabel) == SIZE
    assert size("listed", relabel, lambda rows: {"rows": rows}) == 0


def test_one_among_sixty_thousand_records_with_tensors(tmp_path):
    def train(*plans):
        rows = [{"x": each, "label": 0} for each in torch.zeros(60_000, 2)]
        loop = fl.Loop(lambda n: added(rows[n], "label", 1))
        loop.run([41_234] * 2, fl.checkpoint(tmp_path, resume=True), *plans)
        return rows[41_234]["label"]

    assert (train(pause(1)), train()) == (1, 2)


def test_of_too_many_to_compare_all_are_saved_once_any_is_seen_to_change(tmp_path, monkeypatch):
    monkeypatch.setattr("fnloop._state.rows._MOST_BYTES", 2**18)

    def train(*plans):
        rows = [(torch.zeros(1), [n]) for n in range(SIZE)]
        loop = fl.Loop(lambda n: [(row[0].add_(1), row[1].append(n)) for row in rows])
        loop.run(range(3), fl.checkpoint(tmp_path, resume=True), *plans)
        return [(int(count), seen) for count, seen in rows]

    train(pause(1))
    train(pause(2))
    assert train() == [(3, [n, 0, 1, 2]) for n in range(SIZE)]


def test_what_shares_a_row_or_its_memory_shares_it_again(tmp_path):
    def train(folder, *plans):
        table, chosen = torch.zeros(SIZE, 2), []
        rows = [{"soft": each, "seen": 0} for each in table]

        def step(n):
            chosen.append(rows[CHOSEN[n]])
            table[4_000] += 1
            for row in chosen:
                row["seen"] += float(row["soft"].sum())

        fl.Loop(step).run(range(6), fl.checkpoint(folder, resume=True), *plans)
        return rows[4_000]["seen"], rows[4_000]["soft"]

    assert_resumes(train, tmp_path, at=(1, 3, 4))


@pytest.mark.parametrize("kind", ["dict", "tuple"])
def test_a_second_run_in_the_process_saves_the_first_ones_changes_too(tmp_path, kind):
    def build():
        rows = [ROWS[kind][0]() for _ in range(SIZE)]
        return fl.Loop(lambda n: ROWS[kind][1](rows[CHOSEN[n]], n + 1)).using(
            fl.collect("values", float), fl.checkpoint(tmp_path, resume=True)
        )

    loop = build()
    loop.run(range(6), pause(2))
    loop.run(range(6), pause(4))
    assert build().run(range(6)).results["values"] == [1, 2, 4, 4, 7, 10]


def test_a_second_run_in_the_process_refuses_rows_that_it_cannot_set_back(tmp_path):
    rows = [[] for _ in range(SIZE)]
    saving = fl.checkpoint(tmp_path, resume=True, when=STEP(fl.at(1)))
    loop = fl.Loop(lambda n: rows[n].append(n)).using(saving)
    with suppress(OSError):
        loop.run(CHOSEN, fl.on(STEP(fl.at(2)), raising(OSError())))
    with refused(ValueError, "changed further in this process, so start the script again"):
        loop.run(CHOSEN)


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
        self.rows, self.key = torch.zeros(SIZE, 100), 1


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


KINDS_OF_DATA = [(Relabelled, "dict"), (Relabelled, "tensor"), (InOneTensor, "tensor")]


def relabelling(dataset):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def forward(batch):
        dataset.rows[int(batch[0])][dataset.key] += 1
        return model(torch.ones(2, 4)).square().mean()

    loop = fl.Loop(fl.train_step(forward, model, optimizer))
    return loop, DataLoader(dataset, sampler=CHOSEN), model, optimizer


@pytest.mark.parametrize(("make", "kind"), KINDS_OF_DATA)
def test_the_finder_and_a_rollback_put_a_datasets_labels_back(tmp_path, make, kind):
    loop, data, model, optimizer = relabelling(dataset := make(kind))
    fl.find_lr(loop, data, model, optimizer, steps=3)
    back = fl.on(STEP(fl.at(1)), lambda m: None if m.rollbacks else fl.Rollback())
    with warned("The run went back"):
        loop.run(data, fl.checkpoint(tmp_path, resume=True), back)
    assert [dataset[n][1] for n in (4_000, 77)] == [2, 2]


def test_the_finder_names_what_is_too_large_to_put_back(monkeypatch):
    monkeypatch.setattr("fnloop._state.baseline._LARGEST_COPY_IN_DATA", 2**10)
    with warned("rows, which is too large to be put back"):
        fl.find_lr(*relabelling(InOneTensor("tensor")), steps=3)


def test_a_rollback_of_records_and_of_the_tensor_that_they_view(tmp_path):
    tables = {"inner": [torch.zeros(SIZE, 2)]}
    rows = [{"soft": each, "seen": 0} for each in tables["inner"][0]]

    def step(n):
        rows[77]["seen"] += 1
        if n:
            tables["inner"][0].add_(n)

    back = fl.on(STEP(fl.at(2)), lambda m: None if m.rollbacks else fl.Rollback())
    with warned("The run went back"):
        fl.Loop(step).run(range(3), fl.checkpoint(tmp_path, resume=True, when=STEP), back)
    assert (rows[77]["seen"], rows[77]["soft"].tolist()) == (2, [2, 2])
