"""pandas' frames and series are state."""

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint.pausing import assert_resumes, pause
from kit import STEP, warned
from models import linear

import fnloop as fl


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
