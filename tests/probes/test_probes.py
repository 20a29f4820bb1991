import argparse
import dataclasses
import enum
import types
from typing import NamedTuple

import attrs
import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot

import fnloop as fl
from fnloop import Events, probes, sinks

matplotlib.use("agg")

SCORES = fl.on(
    Events.ITERATION_COMPLETED,
    lambda moment: fl.Publish({"loss": 1.0, "f1": {"cat": 0.5}, "val": {"loss": 2.0, "f1": 3.0}}),
)


def one_warning(caught):
    [warning] = caught
    return str(warning.message)


@pytest.mark.parametrize(
    ("names", "tags"),
    [
        ((), {"loss", "f1/cat", "val/loss", "val/f1"}),
        (("loss",), {"loss"}),
        (("val", "f1/cat"), {"val/loss", "val/f1", "f1/cat"}),
        (("*loss",), {"loss", "val/loss"}),
        (("val/f?", "loss"), {"loss", "val/f1"}),
    ],
)
def test_metrics_by_name_or_pattern(measured, names, tags):
    assert set(measured(probes.metrics(*names), plans=[SCORES])) == tags


@pytest.mark.parametrize("name", ["accuracy", "test/*"])
def test_a_missing_metric_warns_once_and_lists_the_known(measured, name):
    with pytest.warns(fl.LoopWarning) as caught:
        assert measured(probes.metrics(name), plans=[SCORES]) == {}
    assert name in one_warning(caught)
    assert "val/loss" in one_warning(caught)


class Pair(NamedTuple):
    loss: torch.Tensor
    parts: list


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, {"output": 2.0}),
        (np.float32(0.5), {"output": 0.5}),
        (torch.tensor(0.5, requires_grad=True), {"output": 0.5}),
        (torch.tensor([1, 2]), {"output/0": 1.0, "output/1": 2.0}),
        ((1, 2), {"output/0": 1.0, "output/1": 2.0}),
        ("hello", {"output": "hello"}),
        ({"a": {"b": torch.ones(1), "c": "hi"}}, {"a/b/0": 1.0, "a/c": "hi"}),
        (Pair(torch.tensor(3.0), [True]), {"loss": 3.0, "parts/0": 1.0}),
    ],
)
def test_output(measured, value, expected):
    assert measured(probes.output(lambda out: out), step=lambda batch: value) == expected


def test_an_output_that_cannot_be_logged_warns_once(measured):
    with pytest.warns(fl.LoopWarning) as caught:
        found = measured(probes.output(lambda out: {"map": torch.ones(2, 2), "loss": out}))
    assert found == {"loss": 3.0}
    assert "'map' is a Tensor" in one_warning(caught)


def test_clock_starts_the_count_of_samples_and_leaves_out_the_unknown(measured):
    assert measured(probes.clock("epoch", "samples")) == {"epoch": 1, "samples": 3}
    memory = sinks.Memory()
    log = fl.log(Events.STARTED, memory, probes.clock("iteration", "epoch_length"))
    fl.Loop(float).run(iter([1]), log)
    assert memory.records == [(0, probes.Scalar("iteration", 0.0))]


def test_folds(measured):
    total = fl.fold("total", Events.ITERATION_COMPLETED, (0, 0), lambda s, m: (s[0] + m.batch, 7))
    assert measured(probes.fold(total), plans=[total]) == {"total/0": 6, "total/1": 7}
    assert measured(probes.fold(total, sum), plans=[total]) == {"total": 13}


def test_any_setting_of_anything_with_param_groups(measured):
    groups = [{"lr": 0.1, "betas": (0.5, 0.25)}, {"lr": torch.tensor(0.5)}]
    thing = types.SimpleNamespace(param_groups=groups)
    assert measured(probes.optimizer(thing), probes.optimizer(thing, "betas")) == {
        "lr/group_0": 0.1,
        "lr/group_1": 0.5,
        "betas/group_0/0": 0.5,
        "betas/group_0/1": 0.25,
    }


def test_hyperparameters_of_every_kind_of_container(measured):
    @dataclasses.dataclass
    class Net:
        widths: tuple = (8, 4)
        activation: type = torch.nn.ReLU

    @attrs.frozen
    class Config:
        net: Net
        more: dict

    size = enum.Enum("Size", "SMALL").SMALL
    more = {"lr": np.float64(0.5), "cli": argparse.Namespace(seed=None, size=size, amp=True)}
    found = measured(probes.hyperparameters(Config(Net(), more)))
    assert found == {
        "net/widths": "(8, 4)",
        "net/activation": "ReLU",
        "more/lr": 0.5,
        "more/cli/seed": None,
        "more/cli/size": "SMALL",
        "more/cli/amp": True,
    }
    assert type(found["more/lr"]) is float


def test_versions_and_device_on_request(measured):
    found = measured(probes.hyperparameters({}, versions=True, device="cpu"))
    assert found["versions/torch"] == torch.__version__
    assert type(found["versions/torch"]) is str
    assert found["device_name"].startswith("cpu")


def test_a_parameter_is_written_again_only_when_it_changes():
    config, memory = {"lr": 1}, sinks.Memory()
    log = fl.log(Events.ITERATION_COMPLETED, memory, probes.hyperparameters(config))
    fl.Loop(lambda lr: config.update(lr=lr)).run([1, 1, 2, 2], log)
    assert [(step, record.value) for step, record in memory.records] == [(1, 1), (3, 2)]


def test_text(measured):
    given = probes.text("a", "fixed"), probes.text("b", lambda m: f"at {m.iteration}")
    assert measured(*given, probes.text("c", lambda m: None)) == {"a": "fixed", "b": "at 3"}


@pytest.mark.parametrize(
    ("value", "channels", "shape", "corner"),
    [
        (torch.full((2, 5), 0.2), "first", (2, 5), [51, 51, 51]),
        (torch.tensor([1.0, 0, 0.2]).view(3, 1, 1).expand(3, 2, 5), "first", (2, 5), [255, 0, 51]),
        (np.full((2, 5, 3), (1, 2, 3), np.uint8)[::-1], "last", (2, 5), [1, 2, 3]),
        (torch.zeros(4, 2, 5), "first", (2, 5), [255, 255, 255]),
        (torch.ones(9, 1, 2, 5, dtype=torch.bool), "first", (8, 56), [0, 0, 0]),
    ],
    ids=["grey", "rgb", "array", "transparent", "batch"],
)
def test_images(measured, value, channels, shape, corner):
    pixels = measured(probes.image("x", lambda moment: value, channels=channels))["x"]
    assert (pixels.shape, pixels.dtype, pixels[0, 0].tolist()) == ((*shape, 3), np.uint8, corner)


def test_a_batch_is_laid_out_row_by_row_with_a_gutter(measured):
    batch = torch.arange(1, 11, dtype=torch.uint8).view(10, 1, 1, 1)
    pixels = measured(probes.image("x", lambda moment: batch))["x"]
    assert pixels[1::3, 1::3, 0].tolist() == [[*range(1, 9)], [9, 10, *[0] * 6]]
    assert pixels[:, :, 0].sum() == 55


@pytest.mark.parametrize(
    ("value", "message"), [(torch.ones(8, 8, 3), "no image"), (-torch.ones(2, 2), "clipped")]
)
def test_a_doubtful_image_warns_once(measured, value, message):
    with pytest.warns(fl.LoopWarning) as caught:
        measured(probes.image("x", lambda moment: value))
    assert message in one_warning(caught)


@pytest.mark.parametrize("close", [True, False])
def test_figures(measured, close):
    def draw(moment):
        return pyplot.figure("only", figsize=(2, 1), dpi=20, facecolor="red")

    pixels = measured(probes.figure("x", draw, close=close))["x"]
    assert (pixels.shape, pixels[5, 5].tolist()) == ((20, 40, 3), [255, 0, 0])
    assert pyplot.fignum_exists("only") is not close
    pyplot.close("only")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: probes.clock("epochs"), "takes one or more of"),
        (lambda: probes.fold(fl.progress()), "what fl.fold"),
        (lambda: probes.hyperparameters([1]), "a dict, a dataclass"),
        (lambda: probes.image("x", torch.ones(2, 2)), r"function of \(moment\)"),
        (lambda: probes.image("x", print, channels="HWC"), '"first" or "last"'),
        (lambda: probes.histogram("x", print, bins=513), "at most 512"),
        (lambda: probes.optimizer(types.SimpleNamespace(param_groups=[{"a": 1}])), r"\['a'\]"),
    ],
)
def test_mistakes_are_refused_at_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_metrics_can_be_left_out_by_pattern(measured):
    assert set(measured(probes.metrics(exclude=["*loss"]), plans=[SCORES])) == {"f1/cat", "val/f1"}
