import random

import pytest
import torch
from matplotlib.figure import Figure
from models import Centring, assert_identical, batches, forward_of, noisy, samples, state_of
from torch import nn
from torch.amp import GradScaler
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import fnloop as fl
from fnloop import Events, probes, sinks


def quadratic():
    """Gradient descent on w² / 2 converges below a rate of 2, and diverges above it."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = SGD(model.parameters(), lr=0.5)
    step = fl.train_step(lambda x: model(x).square().sum() / 2 + 1, model, optimizer)
    return fl.Loop(step), [torch.ones(1)] * 7, model, optimizer


def test_the_sweep_stops_on_divergence_and_suggests_a_rate_that_converges():
    sweep = fl.find_lr(*quadratic(), start=1e-5, end=1e5)
    assert sweep.rates[0] == 1e-5
    assert sweep.rates[1] / sweep.rates[0] == pytest.approx(1e10 ** (1 / 99))
    assert 2 < sweep.rates[-1] < 1e4
    assert "diverged" in sweep.reason
    assert 0.05 < sweep.suggestion < 2


def test_the_attachment_and_the_call_agree():
    loop, data, model, optimizer = quadratic()
    with loop.attach(fl.lr_finder(model, optimizer, end=1, steps=20)):
        attached = fl.Sweep.of(loop.run(data, until_stopped=True))
    assert attached == fl.find_lr(loop, data, model, optimizer, end=1, steps=20)
    assert (len(attached.rates), attached.rates[-1]) == (20, pytest.approx(1))


def test_applying_the_suggestion_keeps_the_groups_ratio_and_refuses_a_scheduler():
    sweep, layer = fl.find_lr(*quadratic()), nn.Linear(1, 1)
    optimizer = SGD([{"params": layer.weight}, {"params": layer.bias, "lr": 0.25}], lr=0.5)
    sweep.apply(optimizer)
    rates = [group["lr"] for group in optimizer.param_groups]
    assert rates == [sweep.suggestion, sweep.suggestion / 2]
    lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="Build the optimizer anew"):
        sweep.apply(optimizer)


def test_the_plot_shows_the_curve_and_the_suggestion():
    sweep = fl.find_lr(*quadratic())
    axes = sweep.plot(Figure().add_subplot())
    curve, mark = axes.lines
    assert (tuple(curve.get_xdata()), tuple(curve.get_ydata())) == (sweep.rates, sweep.losses)
    assert (mark.get_xdata(), axes.get_xscale()) == ([sweep.suggestion], "log")


@pytest.mark.parametrize("fail_at", [None, 9])
@pytest.mark.parametrize("trained", [False, True])
def test_everything_is_as_before(tmp_path, trained, fail_at):
    model, scaler, generator = noisy(), GradScaler("cpu", growth_interval=2), torch.Generator()
    optimizer = Adam([{"params": model[:2].parameters()}, {"params": model[2:].parameters()}])
    scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=8)
    data = DataLoader(TensorDataset(*samples()), 8, shuffle=True, generator=generator)
    inner = fl.train_step(forward_of(model), model, optimizer, scheduler=scheduler, scaler=scaler)
    if trained:
        fl.Loop(inner).run(data)
    ratios = []

    def step(batch):
        random.random()
        ratios.append(optimizer.param_groups[1]["lr"] / optimizer.param_groups[0]["lr"])
        if len(ratios) == fail_at:
            raise LookupError
        return inner(batch)

    def everything():
        gradients = [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
        chance = torch.get_rng_state(), generator.get_state(), random.getstate()
        return state_of(model, optimizer, scheduler, scaler), gradients, chance

    trainer = fl.Loop(step).using(
        fl.log(Events.ITERATION_COMPLETED, sinks.TensorBoard(tmp_path / "a"), probes.metrics())
    )
    trainer.attach(fl.on(Events.STARTED, lambda moment: pytest.fail("not set aside")))
    before = everything()
    if fail_at:
        with pytest.raises(LookupError):
            fl.find_lr(trainer, data, model, optimizer)
    else:
        assert len(fl.find_lr(trainer, data, model, optimizer).rates) > 50
    assert_identical(everything(), before)
    assert ratios == pytest.approx([0.1] * len(ratios))
    assert [*tmp_path.iterdir()] == []


def test_a_loss_that_never_falls_gives_no_suggestion():
    _, data, model, optimizer = quadratic()
    sweep = fl.find_lr(fl.Loop(lambda batch: {"cost": 1.0}), data, model, optimizer, loss=len)
    with pytest.raises(ValueError, match="never fell"):
        _ = sweep.suggestion


def test_noise_before_the_descent_is_not_suggested():
    losses = [2.0] * 100
    losses[12:20] = [2.6, 2.6, 2.6, 2.6, 1.8, 1.8, 1.8, 1.8]
    losses[60:] = [2 - 0.05 * n for n in range(30)] + [9] * 10
    assert 60 <= fl.Sweep(tuple(range(100)), tuple(losses), "").suggestion < 90


def test_bad_input_is_refused():
    loop, _, model, optimizer = quadratic()
    with pytest.raises(ValueError, match="end must be a finite number above 1"):
        fl.lr_finder(model, optimizer, start=1, end=0.1)
    with pytest.raises(TypeError, match="state_dict"):
        fl.lr_finder(model, optimizer, restore=[3])
    with pytest.raises(ValueError, match="no sweep"):
        fl.Sweep.of(fl.Loop(len).run(batches(2)))
    with pytest.raises(ValueError, match="another optimizer"):
        fl.find_lr(loop, [1], model, SGD(model.parameters()))
    with pytest.raises(TypeError, match="must be a Loop"):
        fl.find_lr(loop.step, [1], model, optimizer)


@pytest.mark.parametrize("first", [None, torch.empty(0)])
def test_buffers_that_the_first_batch_makes_are_put_back(first):
    optimizer = SGD((model := Centring(first)).parameters())
    loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer))
    fl.find_lr(loop, batches(4), model, optimizer, steps=10)
    assert_identical(model.centre, first)


def test_training_on_persistent_workers_is_the_same_after_the_finder():
    def trained(swept):
        optimizer = SGD((model := noisy()).parameters(), lr=0.1)
        loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer))
        data = DataLoader(
            TensorDataset(*samples()), 8, True, num_workers=1, persistent_workers=True
        )
        if swept:
            fl.find_lr(loop, data, model, optimizer, steps=11)
        loop.run(data, epochs=2)
        return model.state_dict()

    assert_identical(trained(True), trained(False))


def test_a_sweep_after_an_earlier_run_begins_at_its_own_start():
    loop, data, model, optimizer = quadratic()
    earlier = loop.run(data)
    with loop.attach(fl.lr_finder(model, optimizer, steps=20)):
        carried_on = fl.Sweep.of(loop.run(data, until_stopped=True, start=earlier))
    assert carried_on == fl.find_lr(loop, data, model, optimizer, steps=20)


def test_a_scaler_works_again_after_an_error_inside_the_update():
    optimizer = SGD((model := noisy()).parameters())
    loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer, scaler=GradScaler("cpu")))
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        fl.find_lr(loop, batches(4), model, optimizer)
    assert loop.run(batches(4)).iteration == 1
