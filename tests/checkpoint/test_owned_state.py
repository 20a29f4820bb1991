"""State with a clear owner is saved without being listed. Any warning fails these tests."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoint.pausing import DATASET, Tally, X, Y, assert_resumes, fit, pause
from kit import STEP
from models import assert_identical, echo, forward_of, linear, noisy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import Events, at


def flags(model):
    return [[m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]]


def test_modes_and_frozen_parameters_that_handlers_set(tmp_path):
    def train(folder, *plans):
        model = noisy()
        model[0].requires_grad_(False)
        changes = (
            fl.on(Events.EPOCH_STARTED(at(2)), lambda m: model[0].requires_grad_(True)),
            fl.on(STEP(at(7)), lambda m: model[4].bias.requires_grad_(False)),
            fl.on(Events.EPOCH_STARTED, lambda m: model[1].eval()),
        )
        return fit(folder, model, *changes, *plans), flags(model)

    assert_resumes(train, tmp_path)


def test_a_script_that_unfreezes_a_layer_before_resuming_keeps_its_choice(tmp_path):
    first, second, third = noisy(), noisy(), noisy()
    first[0].requires_grad_(False)
    fit(tmp_path, first, fl.on(STEP(at(2)), lambda m: first[4].requires_grad_(False)), epochs=1)
    for epochs, model in ((2, second), (3, third)):
        fit(tmp_path, model, epochs=epochs)
        assert (model[0].weight.requires_grad, model[4].weight.requires_grad) == (True, False)


def test_a_longer_run_lacks_what_handlers_did_on_completion(tmp_path):
    def train(folder, epochs):
        model = noisy()
        return fit(folder, model, fl.on(Events.COMPLETED, lambda m: model.eval()), epochs=epochs)

    train(tmp_path / "longer", 1)
    assert_identical(train(tmp_path / "longer", 2), train(tmp_path / "whole", 2))


class Centred(nn.Linear):
    def __init__(self, replaces):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.replaces = replaces
        self.register_buffer("centre", torch.zeros(4), persistent=False)
        self.register_buffer("table", torch.ones(300_000), persistent=False)

    def forward(self, x):
        if self.replaces:
            self.centre = self.centre.lerp(x.mean(0), 0.1)
        else:
            self.centre.data.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.centre)


@pytest.mark.parametrize("replaces", [False, True])
def test_non_persistent_buffers_are_saved_if_they_change(tmp_path, replaces):
    assert_resumes(lambda folder, *plans: fit(folder, Centred(replaces), *plans), tmp_path)
    assert fl.latest_checkpoint(tmp_path / "whole").stat().st_size < 300_000


@pytest.mark.parametrize("first", [Events.STARTED, STEP(at(1))])
def test_lazy_modules(tmp_path, first):
    def train(folder, *plans):
        torch.manual_seed(0)
        return fit(folder, nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), *plans)

    train(tmp_path / "paused", fl.on(first, lambda m: fl.Suspend()))
    assert_resumes(train, tmp_path)


GENERATORS = {
    "numpy": lambda: np.random.default_rng(0).random,
    "legacy": lambda: np.random.RandomState(0).rand,
    "python": lambda: random.Random(0).random,
    "torch": lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
}


def buried(draw, depth):
    for _ in range(depth):
        draw = functools.partial(lambda box: box.items[40](), SimpleNamespace(items={40: draw}))
    return draw


class Jittered:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.draw(), Y[index]


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("owner", ["step", "handler", "model", "loader", "DataLoader"])
def test_generators_are_found_at_any_depth(tmp_path, kind, owner):
    def train(folder, *plans):
        model, draw = linear(), buried(GENERATORS[kind](), 6)
        plain = forward_of(model)
        if owner == "step":
            return fit(folder, model, *plans, forward=lambda b: plain((b[0] * draw(), b[1])))
        if owner == "handler":
            return fit(folder, model, fl.on(STEP, lambda m: model.bias.data.add_(draw())), *plans)
        if owner == "model":
            model.register_forward_hook(lambda module, inputs, output: output * draw())
            return fit(folder, model, *plans)
        load = fl.loader if owner == "loader" else DataLoader
        return fit(folder, model, *plans, data=load(Jittered(draw), 4, shuffle=True))

    assert_resumes(train, tmp_path, at=(6, 8))


def test_a_listed_generator_and_one_for_each_of_many_items(tmp_path):
    def train(folder, *plans):
        listed, many = np.random.default_rng(0), [random.Random(n) for n in range(500)]
        hidden = (listed.random() for _ in range(99))
        step = fl.Loop(lambda batch: (next(hidden), many[-1 - batch % 2].random()))
        step.run(
            range(18), fl.checkpoint(folder, {"rng": listed}, resume=True, unsaved=[hidden]), *plans
        )
        return listed.random(), [each.random() for each in many[-2:]]

    assert_resumes(train, tmp_path)


def test_a_generator_keeps_its_state_when_its_variable_is_renamed(tmp_path):
    def train(name, folder, *plans):
        step = eval(f"lambda batch: {name}.random()", {name: (rng := random.Random(0))})
        fl.Loop(step).run(range(6), fl.checkpoint(folder, {}, resume=True), *plans)
        return rng.random()

    train("rng", tmp_path / "paused", pause(3))
    assert train("chance", tmp_path / "paused") == train("rng", tmp_path / "whole")


class Counting(Tally):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.count += 1
        return X[index] * (1 + self.count / 50), Y[index]


class Continuing(Tally, IterableDataset):
    """Each pass continues where the one before ended."""

    def __iter__(self):
        for _ in range(24):
            self.count += 1
            yield X[self.count % 23], Y[self.count % 23]


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.loader(Counting(), 4, shuffle=True),
        lambda: DataLoader(Counting(), 4, shuffle=True),
        lambda: fl.grouped(DataLoader(torch.utils.data.Subset(Counting(), range(24)), 2), 2),
        lambda: DataLoader(Continuing(), 4),
    ],
)
def test_a_datasets_own_state(tmp_path, make):
    assert_resumes(lambda folder, *plans: fit(folder, linear(), *plans, data=make()), tmp_path)


def ignite_metrics():
    from ignite import metrics
    from ignite.metrics import regression

    class Own(metrics.Metric):
        def reset(self):
            self.seen = []

        def update(self, output):
            self.seen.append(output[0].sum().item())

        def compute(self):
            return sum(self.seen)

    def classes(n):
        return X[n : n + 8, :3], Y[n : n + 8]

    def binary(n):
        return X[n : n + 8, 0].sigmoid(), torch.arange(8) % 2

    def numbers(n):
        return X[n : n + 8, 0].abs(), X[n : n + 8, 1].abs()

    return {
        "Accuracy": (metrics.Accuracy, classes),
        "Precision": (lambda: metrics.Precision(average="weighted"), classes),
        "ConfusionMatrix": (lambda: metrics.ConfusionMatrix(3), classes),
        "Loss": (lambda: metrics.Loss(nn.functional.cross_entropy), classes),
        "ROC_AUC": (metrics.ROC_AUC, binary),
        "AveragePrecision": (metrics.AveragePrecision, binary),
        "R2Score": (regression.R2Score, numbers),
        "MedianAbsoluteError": (regression.MedianAbsoluteError, numbers),
        "a sum": (lambda: metrics.MeanAbsoluteError() + metrics.MeanSquaredError(), numbers),
        "a group": (lambda: metrics.MetricGroup({"own": Own(), "a": metrics.Accuracy()}), classes),
        "own": (Own, numbers),
    }


def test_ignites_metrics_resume_by_their_attributes(tmp_path):
    for name, (make, batch) in ignite_metrics().items():

        def train(folder, *plans, make=make, batch=batch):
            measuring = fl.metric("m", make(), lambda output: (output,))
            saving = fl.checkpoint(folder, {}, resume=True)
            result = fl.Loop(batch).run(range(6), measuring, saving, *plans, epochs=2)
            return dict(result.history), dict(result.results)

        assert_resumes(train, tmp_path / name, at=(2, 6, 8))


@pytest.mark.parametrize("place", ["state", "model"])
def test_a_torchmetrics_object_that_the_step_updates_by_hand(tmp_path, place):
    def train(folder, *plans):
        model, accuracy = linear(), MulticlassAccuracy(3)
        model.accuracy = accuracy if place == "model" else None
        update = fl.on(STEP, lambda m: accuracy.update(m.output.prediction, m.output.target))
        fit(folder, model, update, *plans, also={"accuracy": accuracy} if place == "state" else {})
        return accuracy.tp, accuracy.compute()

    assert_resumes(train, tmp_path)


def test_a_detached_lambda_stays_so_after_the_script_is_edited(tmp_path):
    calls = []
    for lines, plans in ((0, [pause(3)]), (2, [])):
        script = "\n" * lines + "lambda m: calls.append(m.iteration) or fl.Detach()"
        once = fl.on(STEP, eval(compile(script, "train.py", "eval"), {"calls": calls, "fl": fl}))
        added = [fl.on(STEP, lambda m: calls.append("new"))] if lines else []
        fl.Loop(echo).run(range(4), *added, once, fl.checkpoint(tmp_path, {}, resume=True), *plans)
    assert calls == [1, "new"]


def test_only_the_head_of_a_frozen_model_is_saved(tmp_path):
    def train(folder, *plans):
        model = nn.Sequential(linear().requires_grad_(False), nn.Linear(3, 3))
        optimizer = torch.optim.AdamW(model.parameters())
        saving = fl.checkpoint(folder, {"head": model[1], "optimizer": optimizer}, resume=True)
        step = fl.train_step(forward_of(model), model, optimizer)
        fl.Loop(step).run(fl.loader(DATASET, 4), saving, *plans, epochs=3)
        return model.state_dict()

    assert_resumes(train, tmp_path)


def test_a_model_inside_a_listed_object_gets_its_modes_back(tmp_path):
    class Trainer:
        def __init__(self):
            self.model = noisy()
            self.state_dict = self.model.state_dict
            self.load_state_dict = self.model.load_state_dict

    def train(folder, *plans):
        trainer = Trainer()
        freeze = fl.on(STEP(at(3)), lambda m: trainer.model[1].eval())
        saving = fl.checkpoint(folder, {"trainer": trainer}, resume=True)
        fl.Loop(trainer.model).run([X, X + 1] * 9, freeze, saving, *plans)
        return trainer.model.state_dict()

    assert_resumes(train, tmp_path)
