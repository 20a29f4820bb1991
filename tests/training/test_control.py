import copy
import math

import pytest
import torch
from models import Centring, batches, echo, forward_of, linear, noisy, scripted, sgd_step
from torch import nn
from torch.optim import SGD, lr_scheduler, swa_utils
from torch.testing import assert_close

import fnloop as fl
from fnloop import Events, at, every
from fnloop.testing import trace

NAN = math.nan


@pytest.mark.parametrize(
    ("scores", "options", "epochs", "said"),
    [
        ([3, 2, 2, 5, 0], {}, 4, "the best was 2, at iteration 6 (epoch 2)"),
        ([3, 4, 1, 2, 2, 0], {}, 5, "the best was 1, at iteration 9 (epoch 3)"),
        ([1, 2, 0, 0, 9], {"mode": "max"}, 4, "the best was 2, at iteration 6"),
        ([3, 2.9, 2.8, 0], {"min_delta": 0.5}, 3, "the best was 2.8, at iteration 9"),
        ([3, 2.7, 2.4, 2.3, 2.2, 0], {"min_delta": 0.5}, 5, "the best was 2.2"),
        ([NAN, 3, NAN, NAN, 0], {}, 4, "the best was 3"),
        ([NAN, NAN, 0], {}, 2, "every value was NaN"),
    ],
)
def test_early_stop_counts_failures_in_a_row_and_names_the_best(scores, options, epochs, said):
    stop = fl.early_stop("score", **{"mode": "min", "patience": 2, **options})
    result = fl.Loop(echo).run(range(3), scripted("score", *scores), stop, epochs=len(scores))
    assert (result.status, result.epoch) == (fl.Status.STOPPED, epochs)
    assert said in result.reason


def test_early_stop_on_a_training_mean_counts_epochs_not_batches():
    stop = fl.early_stop("loss", mode="min", patience=2)
    assert fl.Loop(echo).run([1.0] * 10, fl.mean("loss", echo), stop, epochs=9).iteration == 30


def test_a_misspelt_name_in_early_stop_is_refused_before_the_first_step():
    inner = fl.Loop(echo).using(fl.mean("loss", echo))
    loop = fl.Loop(pytest.fail).using(
        fl.evaluate("val", inner, [1.0], model=nn.Identity()),
        fl.early_stop("val/los", mode="min", patience=1),
    )
    with pytest.raises(ValueError, match="Did you mean 'val/loss'"):
        loop.run([1])


def test_a_time_limit_suspends_and_a_resumed_run_gets_the_time_anew():
    limit = fl.time_limit(3.5)
    first = trace(limit, 20).result
    assert (first.status, first.iteration) == (fl.Status.SUSPENDED, 4)
    assert trace(limit, 20, start=first).result.iteration == 8


@pytest.mark.parametrize("bad", [NAN, math.inf, torch.tensor(-math.inf)])
def test_a_non_finite_loss_raises_before_other_stages_see_it(bad):
    seen = []
    watch = fl.on(Events.ITERATION_COMPLETED, lambda m: seen.append(m.iteration))
    with pytest.raises(FloatingPointError, match=r"at iteration 3 \(epoch 1\)"):
        fl.Loop(lambda x: {"loss": x}).run([1.0, 2.0, bad, 1.0], watch, fl.require_finite())
    assert seen == [1, 2]


def rates_under(make_plans, epochs):
    optimizer, rates = SGD(linear().parameters(), lr=8), []

    def step(batch):
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])

    fl.Loop(step).run([0], *make_plans(optimizer), epochs=epochs)
    return rates


def test_a_scheduler_steps_when_its_trigger_fires():
    def plans(optimizer):
        halving = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [fl.schedule(halving, Events.EPOCH_COMPLETED(every(2)))]

    assert rates_under(plans, 5) == [8, 8, 4, 4, 2]


@pytest.mark.parametrize(
    "when",
    [Events.EPOCH_COMPLETED, fl.published("x"), Events.EPOCH_COMPLETED | Events.EPOCH_STARTED],
)
def test_a_plateau_scheduler_sees_each_fresh_value_once(when):
    def plans(optimizer):
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [fl.schedule(plateau, when, metric="x"), scripted("x", 5, 4, 4, 3, 3)]

    assert rates_under(plans, 5) == [8, 8, 8, 4, 4]


def test_any_value_can_be_scheduled_and_is_applied_again_when_carried_on():
    weight = torch.zeros(())
    ramp = fl.schedule_value(
        "kl", lambda clock: clock.epoch, weight.fill_, when=Events.EPOCH_STARTED
    )
    loop = fl.Loop(lambda batch: weight.item()).using(ramp, fl.collect("used", echo))
    first = loop.run(range(2), iterations=3)
    weight.zero_()
    second = loop.run(range(2), epochs=2, start=first)
    assert second.results["used"] == [2, 2]
    assert [point.value for point in second.history["kl"]] == [1, 2]


@pytest.mark.parametrize("kind", ["copy", "AveragedModel"])
def test_ema_follows_the_formula_and_comes_before_the_evaluation(kind):
    model = noisy()
    if kind == "copy":
        average = copy.deepcopy(model)
        ema, inner = fl.ema(model, average, decay=0.75), average
    else:
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
        average.update_parameters(model)
        ema, inner = fl.ema(model, average), average.module
    expected = [model[0].weight.detach().clone()]
    evaluated = []
    evaluator = fl.Loop(lambda batch: evaluated.append(inner[0].weight.clone()))
    each_step = Events.ITERATION_COMPLETED
    fl.Loop(sgd_step(model)).run(
        batches(8, 8, 8),
        fl.evaluate("ema", evaluator, [0], model=average, when=each_step),
        fl.on(each_step, lambda m: expected.append(0.75 * expected[-1] + 0.25 * model[0].weight)),
        ema,
    )
    assert_close(evaluated, expected[1:])
    assert_close(inner[1].running_mean, model[1].running_mean)


def test_since_acts_once_in_a_run_and_not_again_when_carried_on():
    calls = []
    loop = fl.Loop(echo).using(fl.since(Events.EPOCH_STARTED(at(2, 3)), lambda: calls.append(1)))
    loop.run([0], epochs=4, start=loop.run([0], epochs=2))
    assert calls == [1]
    loop.run([0], epochs=4)
    assert calls == [1, 1]


MODEL = linear()
OPTIMIZER = SGD(MODEL.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.early_stop("x", mode="maximize", patience=1), '"min" or "max"'),
        (lambda: fl.early_stop("x", mode="min", patience=0), "at least 1"),
        (lambda: fl.early_stop("x", mode="min", patience=1, min_delta=-1), "at least 0"),
        (lambda: fl.time_limit("4h"), "finite number above 0"),
        (lambda: fl.schedule(OPTIMIZER, Events.EPOCH_COMPLETED), "a torch scheduler"),
        (lambda: fl.schedule(lr_scheduler.StepLR(OPTIMIZER, 1), every(2)), "inside an event"),
        (lambda: fl.schedule(lr_scheduler.StepLR(OPTIMIZER, 1), Events.STARTED, "x"), "no metric"),
        (lambda: fl.schedule(lr_scheduler.ReduceLROnPlateau(OPTIMIZER), Events.STARTED), "metric="),
        (lambda: fl.ema(MODEL, MODEL), "Copy them"),
        (lambda: fl.ema(MODEL, linear().bfloat16()), r"\.float\(\)"),
        (lambda: fl.ema(MODEL, noisy()), "shapes differ"),
        (lambda: fl.ema(MODEL, linear(), decay=1), "below 1"),
        (lambda: fl.ema(swa_utils.AveragedModel(MODEL), MODEL), "comes first"),
        (lambda: fl.since(Events.STARTED, echo), r"function of \(\)"),
    ],
)
def test_bad_input_is_refused_at_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_scheduler_that_the_step_has_too_is_refused():
    model = linear()
    scheduler = lr_scheduler.StepLR(SGD(model.parameters()), 1)
    step = fl.train_step(forward_of(model), model, scheduler.optimizer, scheduler=scheduler)
    with pytest.raises(ValueError, match=r"stepped twice.*Drop one"):
        fl.Loop(step).run(batches(4), fl.schedule(scheduler, Events.EPOCH_COMPLETED))
    assert scheduler.last_epoch == 0


def test_a_scripted_model_can_have_a_plain_average():
    model = nn.Sequential(linear(), nn.BatchNorm1d(3, track_running_stats=False))
    average = copy.deepcopy(model)
    fl.Loop(sgd_step(model)).run(batches(4), fl.ema(torch.jit.script(model), average, decay=0))
    assert_close(average.state_dict(), model.state_dict())


@pytest.mark.parametrize("first", [None, torch.empty(0)])
def test_an_average_follows_buffers_that_the_first_batch_makes(first):
    model, average = Centring(first), Centring(first)
    fl.Loop(sgd_step(model)).run(batches(4, 4), fl.ema(model, average))
    assert torch.equal(average.centre, model.centre)
