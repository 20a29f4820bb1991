import html
import json
import math
import re

import numpy as np
import pandas
import pytest
import torch
from kit import STEP, run, warned
from models import assert_identical, batches, forward_of, noisy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

import fnloop as fl
from fnloop import probes, sinks


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ([{"a": 1, "b": 2}, {"a": 3, "b": 4}], {}),
        ({"a": torch.tensor([1, 3]), "b": [2, 4]}, {}),
        (pandas.DataFrame({"a": [1, 3], "b": [2, 4]}), {}),
        ([(1, 2), (torch.tensor(3), np.int64(4))], {"columns": ["a", "b"]}),
    ],
)
def test_each_form_of_rows(measured, value, options):
    (text,) = measured(probes.table("t", lambda m: value, **options), prefix="p").values()
    assert text.split() == ["a", "b", "-", "-", "1", "2", "3", "4"]


def test_a_matrix_with_labels_and_rows_that_do_not_fit():
    memory, classes = sinks.Memory(), ["cat", "dog"]
    run(
        1,
        fl.log(STEP, memory, probes.table("t", lambda m: torch.eye(2), labels=classes), prefix="p"),
    )
    ((_, table),) = memory.records
    assert (table.tag, table.columns) == ("p/t", ("", "cat", "dog"))
    assert table.rows == (("cat", 1, 0), ("dog", 0, 1))
    with warned("do not fit"):
        run(1, fl.log(STEP, memory, probes.table("t", lambda m: torch.eye(3), labels=classes)))


def test_cells_stay_text(tmp_path):
    cell = "<b>a</b> | *b* _c_ [d](e) `f`"
    both = [sinks.TensorBoard(tmp_path), sinks.JsonLines(tmp_path / "log")]
    run(1, fl.log(STEP, both, probes.table("t", lambda m: [{"x": cell, "y": math.nan}])))
    line = json.loads((tmp_path / "log").read_text())
    assert (line["kind"], line["columns"], line["rows"]) == ("table", ["x", "y"], [[cell, "NaN"]])
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("t")
    page = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
    assert html.unescape(re.search("<td>([^<]*)</td>", page)[1]) == cell


def test_memory_follows_an_allocation(measured):
    before = measured(probes.memory())
    held = np.ones(200 * 2**20, np.uint8)
    during = measured(probes.memory())
    del held
    after = measured(probes.memory())
    assert during["memory/host"] - before["memory/host"] == pytest.approx(200, abs=50)
    assert after["memory/host_peak"] > after["memory/host"] + 150


@pytest.mark.gpu
def test_memory_on_a_gpu(measured):
    held = torch.ones(2**28, dtype=torch.uint8, device="cuda")
    found = measured(probes.memory())
    assert found["memory/cuda_peak"] >= found["memory/cuda"] >= held.numel() / 2**20


def test_logging_a_sample_does_not_change_the_training():
    def trained(logs, **options):
        model = noisy()
        sample = probes.histogram("sample", lambda m: model(torch.randn(5, 4)))
        options = dict.fromkeys(options, model)
        plans = [fl.log(STEP, sinks.Memory(), sample, **options)] * logs
        step = fl.train_step(forward_of(model), model, torch.optim.SGD(model.parameters(), 0.1))
        fl.Loop(step).run(batches(4, 4, 4), *plans)
        return model.state_dict()

    assert_identical(trained(True, model=True), trained(False))
    assert_identical(trained(True), trained(False))
