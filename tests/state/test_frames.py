"""pandas' frames and series are state."""

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint.pausing import pause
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
    "change", [count, add_a_column, rename_a_file, add_a_row, rebind, summarise]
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
