import re
from pathlib import Path

import pytest
from models import batches, curves, forward_of, linear
from torch.optim import SGD
from torch.optim.lr_scheduler import ExponentialLR

import fnloop as fl
from fnloop import Events, probes, sinks

LOSS = fl.mean("loss", lambda out: out.loss)
ACCURACY = fl.mean("accuracy", lambda out: out.prediction.argmax(1) == out.target)


def build(loaders=None, *, named=False, **options):
    model = linear()
    first, second = SGD([model.weight], lr=0.5), SGD([model.bias], lr=0.25)
    forward = forward_of(model)
    return fl.trainer(
        fl.train_step(forward, model, first),
        forward,
        {"val": batches(6, seed=1), "validation": batches(5, seed=2)}
        if loaders is None
        else loaders,
        model=model,
        **{"optimizer": {"w": first, "b": second} if named else first, "eval_metrics": LOSS}
        | options,
    )


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_prints_evaluates_and_logs_to_tb(capsys):
    trainer = build(
        named=True,
        metrics=LOSS,
        bar=fl.smoothed("smooth", lambda out: out.loss),
        eval_metrics={"val": fl.plan(LOSS, ACCURACY), "validation": ACCURACY},
    )
    result = trainer.run(batches(4, 4, 4), epochs=2)
    logged = curves("tb/run-1")
    steps = {tag: [step for step, _ in points] for tag, points in logged.items()}
    each = ["train/loss", "train/smooth", "train/w/lr/group_0", "train/b/lr/group_0"]
    evaluated = ["val/loss", "val/accuracy", "validation/accuracy"]
    assert steps == {tag: [*range(1, 7)] for tag in each} | {tag: [3, 6] for tag in evaluated}
    assert (logged["train/w/lr/group_0"][0][1], logged["train/b/lr/group_0"][0][1]) == (0.5, 0.25)
    out, err = capsys.readouterr()
    assert [line.strip("= ") for line in out.splitlines() if "=" in line] == [
        "Epoch 1/2",
        "Epoch 2/2",
    ]
    header, _, loss, _, accuracy = out.splitlines()[-5:]
    assert header.split() == ["metric", "train", "val", "validation"]
    assert loss.index(f"{result.metrics['val/loss']:#.4g}") == header.index("val")
    assert accuracy[header.index("validation") :] == f"{result.metrics['validation/accuracy']:#.4g}"
    assert "smooth=" in err
    assert "loss=" not in err


def test_on_a_terminal_training_and_each_evaluator_have_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    build().run(batches(4, 4, 4))
    labels = re.findall(r"\r(\w+)[^\r|]*%\|", capsys.readouterr().err)
    assert set(labels) == {"train", "val", "validation"}


def test_it_is_an_ordinary_loop_whose_evaluators_take_attachments(tmp_path):
    trainer = build(to=sinks.TensorBoard("elsewhere")).using(
        fl.on(Events.ITERATION_COMPLETED(fl.at(2)), lambda m: fl.Stop())
    )
    assert isinstance(trainer, fl.Loop)
    with trainer.evaluators["val"].attach(ACCURACY):
        trainer.run(batches(4, 4, 4))
    assert [path.name for path in tmp_path.iterdir()] == ["elsewhere"]
    assert curves("elsewhere").keys() == {
        "train/lr/group_0",
        "val/loss",
        "val/accuracy",
        "validation/loss",
    }


def test_all_metrics_are_logged_whatever_their_names_with_the_rate_that_was_used():
    model, memory = linear(), sinks.Memory()
    optimizer, forward = SGD(model.parameters(), lr=1), forward_of(model)
    step = fl.train_step(forward, model, optimizer, scheduler=ExponentialLR(optimizer, 0.5))
    loaders = {"val[easy]": batches(4)}
    fl.trainer(
        step, forward, loaders, model=model, optimizer=optimizer, eval_metrics=LOSS, to=memory
    ).using(ACCURACY, fl.collect("all", len)).run(batches(4, 4, 4), iterations=2)
    assert memory.curve("train/lr/group_0") == [(1, 1), (2, 0.5)]
    assert (len(memory.curve("train/accuracy")), len(memory.curve("val[easy]/loss"))) == (2, 1)
    with pytest.raises(TypeError, match="comes first"):
        fl.trainer(forward, step, {}, model=model, optimizer=optimizer)
    with pytest.raises(TypeError, match="a list of them"):
        fl.trainer(step, forward, {}, model=[], optimizer=optimizer)


def test_two_values_of_one_tag_in_one_event_get_a_warning():
    first, second = (SGD(linear().parameters(), lr=lr) for lr in (1, 2))
    log = fl.log(Events.STARTED, sinks.Memory(), probes.optimizer(first), probes.optimizer(second))
    with pytest.warns(fl.LoopWarning, match="'lr/group_0' has two values"):
        fl.Loop(str).run([1], log)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loaders": [[1]]}, "a dict of named ones"),
        ({"loaders": {"train": [1]}}, "training metrics"),
        ({"loaders": {"val": []}}, "no batches"),
        ({"eval_metrics": None}, "nothing would be measured"),
        ({"eval_metrics": {"vall": LOSS}}, "a plan for each loader"),
        ({"metrics": {"loss": LOSS}}, "Expected a plan"),
        ({"optimizer": {}}, "Expected an optimizer"),
        ({"optimizer": "adam"}, "Expected an optimizer"),
        ({"to": "tb"}, "must be a sink"),
    ],
)
def test_wrong_arguments_are_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)


def test_a_step_that_cannot_be_the_training_one_is_refused():
    model = linear()
    forward, optimizer = forward_of(model), SGD(model.parameters())
    with pytest.raises(TypeError, match=r"nothing would train.*fl\.train_step"):
        fl.trainer(forward, forward, {}, model=model, optimizer=optimizer)
    with pytest.raises(ValueError, match=r"another optimizer.*step's own"):
        build(optimizer=optimizer)


def test_each_new_run_has_its_own_folder_and_a_resumed_one_keeps_it():
    def train(folder, epochs):
        trainer = build({}, metrics=LOSS)
        trainer.run(batches(4, 4), fl.checkpoint(folder, resume=True), epochs=epochs)

    for folder, epochs in (("a", 1), ("b", 1), ("a", 2)):
        train(folder, epochs)
    assert [len(curves(f"tb/run-{n}")["train/loss"]) for n in (1, 2)] == [4, 2]
    assert len([*Path("tb").iterdir()]) == 2
