"""Mistakes that would give a plausible but wrong number are put right, or refused."""

import copy

import pytest
import torch
from kit import EPOCH, STEP, refused, run
from models import batches, forward_of, linear, noisy, sgd_step
from torch import nn

import fnloop as fl
from fnloop import Events, probes, sinks

DATA = batches(4, 4, 4)


class Functional(nn.Linear):
    def __init__(self, rate):
        super().__init__(4, 3)
        self.dropout = rate

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, self.dropout, self.training))


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(4, 4), nn.Dropout()).eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: noisy().eval(),
        lambda: nn.Sequential(nn.BatchNorm1d(4), linear()).eval(),
        lambda: Functional(0.1).eval(),
        lambda: torch.compile(noisy().eval(), backend="eager"),
        lambda: nn.Sequential(Pretrained.from_pretrained(), linear()),
    ],
)
def test_a_model_in_eval_mode_is_refused_before_any_update(build):
    model = build()
    before = copy.deepcopy(model.state_dict())
    with refused(ValueError, "allow_eval_mode=True"):
        fl.Loop(sgd_step(model)).run(DATA)
    torch.testing.assert_close(model.state_dict(), before)
    assert fl.Loop(sgd_step(model, allow_eval_mode=True)).run(DATA).iteration == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: linear().eval(),
        lambda: Functional(0.0).eval(),
        lambda: nn.Sequential(nn.Dropout(0), linear()).eval(),
        lambda: nn.Sequential(noisy().requires_grad_(False), nn.Linear(3, 3)).eval(),
        lambda: nn.Sequential(nn.BatchNorm1d(4).eval(), linear()),
        lambda: nn.Sequential(Pretrained.from_pretrained().requires_grad_(False), linear()),
    ],
)
def test_eval_mode_that_does_not_matter_or_is_of_a_frozen_part_passes(build):
    assert fl.Loop(sgd_step(build())).run(DATA).iteration == 3


def test_a_handler_that_leaves_the_model_in_eval_mode():
    model = noisy()
    with refused(ValueError, "model.train()"):
        fl.Loop(sgd_step(model)).run(DATA, fl.on(EPOCH, lambda m: model.eval()), epochs=2)


def test_a_forward_function_of_a_copy_is_refused_at_once():
    model = linear()
    step = fl.train_step(
        forward_of(copy.deepcopy(model)), model, torch.optim.SGD(model.parameters())
    )
    with refused(ValueError, "none of the SGD's parameters"):
        step(DATA[0])


def test_a_part_that_was_replaced_is_refused_at_once():
    model = nn.Sequential(nn.Linear(4, 4), linear())
    optimizers = [torch.optim.SGD(model[0].parameters()), torch.optim.Adam(model[1].parameters())]
    step = fl.train_step(forward_of(model), model, optimizers)
    model[1] = linear()
    with refused(ValueError, "none of the Adam's parameters"):
        step(DATA[0])


def test_a_branch_may_get_its_gradient_late_but_not_never():
    def train(data):
        model = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
        optimizers = [torch.optim.SGD(each.parameters()) for each in model]
        step = fl.train_step(lambda n: model[n](torch.ones(1)).sum(), model, optimizers)
        return fl.Loop(step).run(data)

    assert train([0, 0, 1]).iteration == 3
    with refused(ValueError, "requires_grad_(False)"):
        train([0, 0, 0])


def rates(when, scheduled, *plans, **options):
    model, memory = linear(), sinks.Memory()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step = fl.train_step(
        forward_of(model), model, optimizer, scheduler=halving if scheduled is None else None
    )
    plans += () if scheduled is None else (fl.schedule(halving, scheduled),)
    fl.Loop(step).run(DATA, fl.log(when, memory, probes.optimizer(optimizer)), *plans, **options)
    return [record.value for _, record in memory.records]


@pytest.mark.parametrize("when", [Events.ITERATION_STARTED, STEP])
@pytest.mark.parametrize("scheduled", [None, STEP])
def test_the_logged_rate_is_the_one_that_the_step_used(when, scheduled):
    assert rates(when, scheduled) == [1, 0.5, 0.25]


def test_the_rate_at_an_epochs_end_is_that_epochs_even_after_resuming(tmp_path):
    pause = fl.on(STEP(fl.at(3)), lambda moment: fl.Suspend())
    rates(EPOCH, EPOCH, fl.checkpoint(tmp_path, resume=True), pause, epochs=2)
    assert rates(EPOCH, EPOCH, fl.checkpoint(tmp_path, resume=True), epochs=2) == [1, 0.5]


def averaged(when, *plans):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    average = copy.deepcopy(model)
    averaging = fl.ema(model, average, decay=0.5, when=when)
    fl.Loop(lambda n: model.weight.data.fill_(n)).run(range(1, 5), averaging, *plans)
    return average.weight.item()


@pytest.mark.parametrize(
    ("when", "expected"),
    [(STEP(fl.after(2)), 3.5), (STEP(fl.between(2, 4)), 3.25), (STEP(fl.every(2)), 2.5)],
)
@pytest.mark.parametrize("pause", [1, 2, 3])
def test_an_average_that_begins_late_starts_from_the_weights_then(tmp_path, when, expected, pause):
    assert averaged(when) == expected
    pausing = fl.on(STEP(fl.at(pause)), lambda moment: fl.Suspend())
    averaged(when, fl.checkpoint(tmp_path, resume=True), pausing)
    assert averaged(when, fl.checkpoint(tmp_path, resume=True)) == expected


def test_a_list_of_commands_is_obeyed():
    result = run(3, fl.on(STEP, lambda moment: [fl.Publish({"x": 1}), fl.Stop()]))
    assert (result.iteration, result.metrics["x"]) == (1, 1)


def test_a_loop_that_a_handler_runs_logs_at_the_outer_step_and_a_steps_at_its_own():
    def inner(memory):
        return run(3, fl.mean("x", float), fl.log(EPOCH, memory, probes.metrics())).iteration

    of_the_handler, of_the_step = sinks.Memory(), sinks.Memory()
    validating = fl.on(EPOCH, lambda moment: inner(of_the_handler))
    fl.Loop(float).run(range(5), validating, epochs=2)
    fl.Loop(lambda n: inner(of_the_step)).run([1], fl.on(Events.ITERATION_STARTED, id))
    assert of_the_handler.curve("x") == [(5, 2), (10, 2)]
    assert of_the_step.curve("x") == [(3, 2)]
