import io
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import fnloop as fl
from fnloop import Events, every, probes, sinks
from fnloop.probes import Image, Scalar, Text

STEP = Events.ITERATION_COMPLETED
OUTPUT = probes.output(lambda out: out)
MEAN = fl.mean("loss", lambda out: out)


@pytest.fixture
def memory():
    return sinks.Memory()


@pytest.mark.parametrize(
    ("axis", "steps"),
    [
        ("iterations", [3, 6]),
        ("epochs", [1, 2]),
        ("samples", [12, 24]),
        (lambda m: m.epoch * 7, [7, 14]),
    ],
)
def test_prefix_and_axis_apply_to_every_kind(memory, axis, steps):
    chosen = [
        probes.metrics(),
        probes.text("note", "hello"),
        probes.weight_histograms(nn.Linear(1, 1, bias=False)),
        probes.image("picture", lambda moment: torch.ones(2, 2)),
        lambda moment: [probes.Parameter("stage", moment.epoch)],
    ]
    log = fl.log(Events.EPOCH_COMPLETED, memory, *chosen, prefix="a/", axis=axis)
    fl.Loop(torch.sum).run([torch.ones(4)] * 3, MEAN, log, epochs=2)
    tags = ["a/loss", "a/note", "a/weights/weight", "a/picture", "a/stage"]
    assert [(step, r.tag) for step, r in memory.records] == [(s, t) for s in steps for t in tags]


def test_an_axis_must_give_an_int(memory):
    with pytest.raises(TypeError, match="whole number"):
        fl.Loop(float).run([1], fl.log(STEP, memory, OUTPUT, axis=lambda moment: moment.seconds))


def test_every_final_value_is_logged_at_its_own_step(memory):
    evaluation = fl.evaluate("val", fl.Loop(float).using(MEAN), [5], model=[], when=STEP(every(4)))
    fl.Loop(float).run(range(12), evaluation, fl.log(STEP(every(10)), memory, probes.metrics()))
    assert memory.curve("val/loss") == [(4, 5), (8, 5), (12, 5)]


def test_an_inner_run_shares_the_open_sink(memory):
    inner = fl.Loop(float).using(MEAN, fl.log(STEP, memory, probes.metrics(), prefix="val"))
    fl.Loop(float).run([1, 2], fl.evaluate("val", inner, [4, 6], model=[]), epochs=2)
    assert (memory.curve("val/loss"), memory.outcomes) == ([(2, 5), (4, 5)], ["finished"])


def test_a_tag_is_written_once_for_a_step(memory):
    logs = [fl.log(STEP, [memory, memory], probes.metrics()) for _ in range(2)]
    fl.Loop(float).run([1, 3], MEAN, *logs)
    assert (memory.curve("loss"), memory.outcomes) == ([(1, 1), (2, 2)], ["finished"])


def test_two_values_for_a_step_warn_once(memory):
    log = fl.log(STEP, memory, probes.metrics(), axis=lambda moment: moment.epoch)
    with pytest.warns(fl.LoopWarning, match="two values") as caught:
        fl.Loop(float).run([1, 3], MEAN, log, epochs=2)
    assert len(caught) == 1


def test_one_tag_for_two_kinds_is_told_apart(measured):
    assert measured(lambda moment: [Scalar("x", 1), Text("x", "a")]) == {"x": 1, "x/text": "a"}


def test_an_image_is_recorded_as_it_was_when_logged(memory):
    pixels = np.zeros((1, 1, 3), np.uint8)
    fl.Loop(pixels.fill).run([1, 2], fl.log(STEP, memory, lambda moment: [Image("x", pixels)]))
    assert [record.pixels.max() for _, record in memory.records] == [1, 2]


def test_nothing_is_copied_to_the_host_until_a_log_is_due(memory):
    class Reads(TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            if fn.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
                reads.add(current[-1])
            return fn(*args, **(kwargs or {}))

    def step(n):
        current.append(n)
        loss = model(torch.ones(2)).sum()
        loss.backward()
        return loss

    reads, current, model = set(), [0], nn.Linear(2, 2)
    chosen = OUTPUT, probes.metrics(), probes.grads(model), probes.weight_histograms(model)
    plans = fl.log(STEP(every(4)), memory, *chosen), fl.log_grad_histograms(every(5), memory, model)
    with Reads():
        fl.Loop(step).run(range(1, 10), *plans)
    assert reads - {0} == {4, 5, 8}


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        (None, "finished"),
        (fl.Stop(), "finished"),
        (fl.Suspend(), "interrupted"),
        (RuntimeError(), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(143), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit("no data"), "failed"),
    ],
    ids=repr,
)
def test_the_sink_is_told_how_the_run_ended(memory, ending, outcome):
    def end(moment):
        if isinstance(ending, BaseException):
            raise ending
        return ending

    loop = fl.Loop(float).using(fl.log(STEP, memory, OUTPUT), fl.on(STEP(fl.at(2)), end))
    if isinstance(ending, BaseException):
        with pytest.raises(type(ending)):
            loop.run([1, 2, 3])
    else:
        loop.run([1, 2, 3])
    assert memory.outcomes == [outcome]


def test_a_log_detached_early_still_ends_as_finished(memory):
    loop = fl.Loop(float)
    handle = loop.attach(fl.log(STEP, memory, OUTPUT))
    loop.run([1, 2, 3], fl.on(STEP(fl.at(2)), lambda moment: handle.close()))
    assert (memory.curve("output"), memory.outcomes) == ([(1, 1)], ["finished"])


def test_a_sink_that_cannot_open_fails_the_run_at_once(memory, tmp_path):
    (tmp_path / "file").touch()
    log = fl.log(STEP, [memory, sinks.TensorBoard(tmp_path / "file")], OUTPUT)
    with pytest.raises(FileExistsError):
        fl.Loop(pytest.fail).run(["a step was taken"], log)
    assert memory.outcomes == ["failed"]


def test_connect_gives_the_client_wherever_it_is_listed():
    stream = io.StringIO()
    link = sinks.connect(sinks.Console(stream))
    hello = fl.on(Events.STARTED, lambda moment: link.client(moment).write("hello"))
    result = fl.Loop(float).run([1], hello, link)
    assert (link.client(result).getvalue(), link.run_id(result)) == ("hello", None)


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (lambda moment: 1.0, "must be records"),
        (lambda moment: {"loss": 1.0}, "list of records"),
        (lambda moment: [Scalar("", 1.0)], "non-empty string"),
        (lambda moment: [Image("x", np.ones((2, 2)))], "must be uint8"),
        (lambda moment: [probes.Histogram("x", (0,), (1,), 0, 0)], "one more edge"),
        (probes.metrics, r"Call probes.metrics\(...\)"),
    ],
)
def test_a_wrong_probe_is_named(measured, probe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        measured(probe)


@pytest.mark.parametrize(
    ("sink", "module"),
    [
        (sinks.ClearML(), "clearml"),
        (sinks.MLflow(), "mlflow"),
        (sinks.Polyaxon(), "traceml"),
        (sinks.Visdom(), "visdom"),
        (sinks.WandB(), "wandb"),
    ],
)
def test_a_missing_tracker_gives_the_install_command(sink, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    extra = type(sink).__name__.lower()
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "fnloop\[{extra}\]"'):
        fl.Loop(float).run([1], sinks.connect(sink))


@pytest.mark.parametrize(
    "probe",
    [
        lambda value: probes.histogram("h", lambda moment: torch.tensor([0.0, value])),
        lambda value: probes.text("h", str(value)),
        lambda value: probes.image("h", lambda moment: torch.full((2, 2), value)),
    ],
)
def test_two_records_of_any_kind_under_one_tag_warn_if_they_differ(memory, probe):
    fl.Loop(float).run([1], fl.log(STEP, memory, probe(0.5), probe(0.5)))
    with pytest.warns(fl.LoopWarning, match="'h' has two values.*prefix="):
        fl.Loop(float).run([1], fl.log(STEP, memory, probe(0.5), probe(1.0)))


def test_a_suspension_reaches_a_sink_that_only_the_evaluator_uses(memory):
    evaluator = fl.Loop(float).using(fl.log(STEP, memory, OUTPUT))
    evaluation = fl.evaluate("val", evaluator, [1], model=[], when=STEP)
    fl.Loop(float).run([1, 2], evaluation, fl.on(STEP, lambda moment: fl.Suspend()))
    assert memory.outcomes == ["interrupted"]
