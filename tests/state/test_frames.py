"""pandas' frames and series are state."""

import decimal
import threading
import types
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint.pausing import assert_resumes, pause
from kit import STEP, warned
from models import linear
from PIL import Image

import fnloop as fl
from fnloop._state import rows


def table():
    return pd.DataFrame(
        {
            "seen": np.zeros(4, "int32"),
            "weight": [0.1, np.nan, 1 / 3, 1],
            "path": ["a", None, "c", "d"],
            "tags": [[1], [], None, "x"],
            "fold": pd.Categorical(["b", "a", None, "b"], ["b", "a"], ordered=True),
            "label": pd.array([1, None, 2**60 + 1, 4], "Int64"),
            "sure": pd.array([True, None, False, True], "boolean"),
            "day": pd.to_datetime(["2020-01-01", None, "2021-01-01", "2022-01-01"]),
            "bin": pd.qcut([1, 2, 3, 4], 2),
            "month": pd.period_range("2020-01", periods=4, freq="M"),
            "time": pd.date_range("2020-01-01", periods=4, tz="UTC"),
        }
    )


def count(held, n):
    held["frame"].iloc[n, 0] += n + 1


def add_a_column(held, n):
    held["frame"][f"epoch {n}"] = held["frame"]["weight"] * n


def rename_a_file(held, n):
    held["frame"].iloc[n, 2] = f"{n}.png"


def add_a_row(held, n):
    held["scores"].loc[len(held["scores"])] = [n, n / 3]


def rebind(held, n):
    held["frame"] = pd.concat([held["frame"], held["frame"].head(1)])


def summarise(held, n):
    held[n] = held["frame"].groupby(["path", "seen"])["weight"].sum()


def tabulate(held, n):
    frame = held["frame"]
    held[n] = pd.crosstab(frame["path"], frame["bin"])
    held[-n - 1] = frame.resample("2D", on="time")["weight"].mean()


def after(change, folder, *plans, make=table, state=lambda held: None):
    held = {"frame": (first := make()), "scores": pd.DataFrame(columns=["epoch", "loss"])}
    saving = fl.checkpoint(folder, state(held), resume=True, when=STEP)
    fl.Loop(lambda n: change(held, n)).run(range(3), saving, *plans)
    assert change is rebind or held["frame"] is first
    return held


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for key, each in expected.items():
        assert type(found[key]) is type(each)
        pd.testing.assert_frame_equal(*map(pd.DataFrame, (found[key], each)), check_exact=True)


@pytest.mark.parametrize(
    "change", [count, add_a_column, rename_a_file, add_a_row, rebind, summarise, tabulate]
)
def test_a_frame_resumes(tmp_path, change):
    for cut in (1, 2):
        after(change, tmp_path / "cut", pause(cut))
    assert_equal(after(change, tmp_path / "cut"), after(change, tmp_path / "whole"))


@pytest.mark.parametrize("state", [lambda held: None, dict], ids=["unlisted", "listed"])
@pytest.mark.parametrize("make", [table, lambda: table().set_index("path")["seen"]])
def test_listed_or_not_and_a_series_too(tmp_path, make, state):
    def change(held, n):
        held["frame"].iloc[(n, 0) if held["frame"].ndim == 2 else n] += 1

    options = {"make": make, "state": state}
    after(change, tmp_path / "cut", pause(2), **options)
    assert_equal(*(after(change, tmp_path / name, **options) for name in ("cut", "whole")))


def test_one_that_is_only_read_is_not_written(tmp_path):
    after(lambda held, n: held["frame"].sample(2).describe(), tmp_path)
    ours = torch.load(fl.latest_checkpoint(tmp_path))["__fnloop__"]
    assert "weight" not in ours["ranks"][0]["changes"]["text"]


def test_a_rollback_undoes_its_changes(tmp_path):
    back = fl.on(STEP(fl.at(1)), lambda m: None if m.rollbacks else fl.Rollback())
    with warned("The run went back"):
        assert after(count, tmp_path, back)["frame"]["seen"].tolist() == [0, 2, 3, 0]


def test_the_rate_finder_leaves_it_as_it_was():
    held, model = {"frame": table()}, linear()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def forward(x):
        count(held, 1)
        return model(x).square().mean()

    loop = fl.Loop(fl.train_step(forward, model, optimizer))
    fl.find_lr(loop, [torch.ones(2, 4)], model, optimizer, steps=3)
    assert_equal(held, {"frame": table()})


@pytest.mark.parametrize(
    "pick",
    [
        lambda frame: frame[frame["weight"] < 0.5].index,
        lambda frame: frame["fold"].unique(),
        lambda frame: frame["path"].values,
        lambda frame: frame.loc[0],
        lambda frame: frame.to_dict("records"),
        lambda frame: (frame["label"][1], frame["time"][1] - frame["time"][0]),
    ],
)
def test_other_values_of_pandas(tmp_path, pick):
    def change(held, n):
        held[n] = pick(held["frame"])

    after(change, tmp_path, pause(2))
    held = after(change, tmp_path)
    assert (type(held[0]), repr(held[0])) == (type(held[2]), repr(held[2]))


@pytest.mark.parametrize("column", ["seen", "weight", "path", "tags"])
@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_view_of_a_column_sees_what_it_would_have_seen(tmp_path, column, replaces, rolls_back):
    def train(folder, *plans):
        frame = table()
        view = frame[column].values

        def step(n):
            if replaces:
                frame[column] = frame[column].copy()
            frame.loc[n, column] = str(n) if column == "path" else n + 5
            if column != "path":  # pandas replaces an array of strings when any column is deleted.
                frame[f"after {n}"] = n

        fl.Loop(step).run(range(4), fl.checkpoint(folder, resume=True, when=STEP), *plans)
        return repr((view, frame[column]))

    if rolls_back:
        back = fl.on(STEP(fl.at(2)), lambda m: None if m.rollbacks else fl.Rollback())
        with warned("The run went back"):
            assert train(tmp_path / "cut", back) == train(tmp_path / "whole", fl.skip_batches(2))
    else:
        assert_resumes(train, tmp_path, at=(1, 2))


class Unpicklable:
    def __reduce_ex__(self, protocol):
        raise AssertionError("A cell's own code has run.")


OBJECTS = {
    "image": lambda: Image.new("L", (2, 2)),
    "decimal": lambda: decimal.Decimal(1),
    "lock": threading.Lock,
    "function": lambda: lambda x: x,
    "instance": Unpicklable,
    "module": linear,
}


def with_objects(folder, make, *plans, length=4, held=None):
    """Each row's count, and the first place of the object that the row has."""
    held = held or holding(make, length)

    def step(n):
        held.frame.loc[n, "seen"] += n + 1
        if n % 2:
            held.frame = held.frame.iloc[::-1].copy()
        else:
            held.frame.iloc[:] = held.frame.iloc[np.roll(range(length), 1)].to_numpy()

    saving = fl.checkpoint(folder, resume=True, when=STEP)
    fl.Loop(step).run(range(4), saving, *plans)
    columns = zip(held.frame["seen"], held.frame["own"], held.frame["inner"], strict=True)
    return [(seen, held.places[id(own)], held.places[id(inner[0])]) for seen, own, inner in columns]


def holding(make, length):
    own, inner = [make() for _ in range(length)], [[make()] for _ in range(length)]
    places = {id(each): n for n, each in enumerate([*own, *(each[0] for each in inner)])}
    frame = pd.DataFrame({"seen": 0, "own": pd.Series(own, dtype=object), "inner": inner})
    return types.SimpleNamespace(frame=frame, places=places)


@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_the_objects_in_a_frame_stay_with_their_rows(tmp_path, make, cut):
    with_objects(tmp_path / "cut", make, pause(cut))
    assert with_objects(tmp_path / "cut", make) == with_objects(tmp_path / "whole", make)


@pytest.mark.parametrize("most_bytes", [rows._MOST_BYTES, 2**16], ids=["all read", "sampled"])
def test_many_objects_too(tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(rows, "_MOST_BYTES", most_bytes)
    with_objects(tmp_path / "cut", OBJECTS["image"], pause(3), length=3000)
    found = [with_objects(tmp_path / n, OBJECTS["image"], length=3000) for n in ("cut", "whole")]
    assert found[0] == found[1]


@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_objects_after_a_rollback_and_a_resumption_in_the_same_process(tmp_path, make):
    back = fl.on(STEP(fl.at(1)), lambda m: None if m.rollbacks else fl.Rollback())
    with warned("The run went back"):
        found = with_objects(tmp_path / "back", make, back)
    assert found == with_objects(tmp_path / "skip", make, fl.skip_batches(1))
    held = holding(make, 4)
    with_objects(tmp_path / "cut", make, pause(3), held=held)
    assert with_objects(tmp_path / "cut", make, held=held) == with_objects(tmp_path / "all", make)


def test_what_changes_within_a_cell_is_saved(tmp_path):
    def train(folder, *plans):
        cells = [types.SimpleNamespace(seen=0), np.zeros(2), torch.zeros(2), {"seen": 0}]
        frame = pd.DataFrame({"cell": pd.Series(cells, dtype=object)})
        del cells

        def step(n):
            cell = frame["cell"][n]
            if n == 0:
                cell.seen += 1
            else:
                cell["seen" if n == 3 else 0] += 1

        fl.Loop(step).run(range(4), fl.checkpoint(folder, resume=True, when=STEP), *plans, epochs=2)
        return repr(frame["cell"].tolist())

    assert_resumes(train, tmp_path, at=(1, 2, 3, 4))


@pytest.mark.parametrize("column", table().columns[1:])
@pytest.mark.parametrize("as_objects", [False, True])
def test_one_changed_cell_of_any_column_is_noticed(tmp_path, column, as_objects):
    def make():
        return table().astype(object) if as_objects else table()

    def change(held, n):
        if n == 0:
            held["frame"].loc[0, column] = held["frame"].loc[3, column]
            held["frame"].loc[3, column] = None

    after(change, tmp_path / "cut", pause(2), make=make)
    assert_equal(*(after(change, tmp_path / name, make=make) for name in ("cut", "whole")))


@pytest.mark.parametrize("make", [timedelta, complex, lambda n: pd.Interval(n, 0)])
def test_a_cell_that_changes_to_a_value_with_the_same_hash(tmp_path, make):
    def first():
        return pd.Series([make(-1)], dtype=object)

    def change(held, n):
        if n == 0:
            held["frame"].iloc[0] = make(-2)

    after(change, tmp_path, pause(2), make=first)
    assert after(change, tmp_path, make=first)["frame"].tolist() == [make(-2)]
