"""The usual job's calls without a function, a state or a model."""

import copy

import pytest
import torch
from kit import EPOCH, STEP, refused, run
from models import assert_identical, batches, curves, forward_of, linear, noisy, samples, sgd_step
from sklearn.metrics import f1_score
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import sinks
from fnloop.testing import FakeTimer


def test_a_mean_reads_the_field_of_its_name():
    outputs = [{"loss": 1.0, "kl": 4.0}, {"loss": 3.0, "kl": 6.0}]
    plans = fl.mean("loss"), fl.mean("train/kl"), fl.smoothed("kl", window=1)
    result = fl.Loop(outputs.__getitem__).run([0, 1], *plans)
    assert result.metrics == {"loss": 2.0, "train/kl": 5.0, "kl": 6.0}
    with refused(TypeError, "has no 'lr', for the metric 'lr'. It is of the fields ['loss', 'kl']"):
        fl.Loop(outputs.__getitem__).run([0], fl.mean("lr"))


def f1_of(target, prediction):
    return {
        "macro": f1_score(target, prediction, average="macro"),
        "order": target.diff().ne(0).sum(),
    }


def scores():
    model, (x, y) = linear(), samples(23)
    result = fl.Loop(abs).run(
        [1],
        fl.evaluate(
            "val",
            forward_of(model),
            fl.loader(TensorDataset(x, y), 4),
            fl.metric("accuracy", MulticlassAccuracy(3, average="micro")),
            fl.metric("f1", f1_of, lambda out: (out.target, out.prediction.argmax(1))),
        ),
    )
    whole = {f"val/f1/{key}": float(each) for key, each in f1_of(y, model(x).argmax(1)).items()}
    return dict(result.metrics), whole | {
        "val/accuracy": float((model(x).argmax(1) == y).float().mean())
    }


def test_a_function_gets_the_whole_epoch_in_order_from_all_ranks(three):
    for found, expected in (scores(), *three(scores)):
        assert found == pytest.approx(expected)
    with refused(TypeError, "differ in the order of their arguments"):
        fl.metric("f1", f1_score)


def test_an_evaluation_guards_what_it_reaches_and_draws_the_same_each_time():
    def trained(*plans):
        model = noisy()
        result = fl.Loop(sgd_step(model)).run(
            batches(4, 4), *(each(model) for each in plans), epochs=3
        )
        return model.state_dict(), result

    def evaluation(model):
        def forward(batch):
            assert (model.training, torch.is_grad_enabled()) == (False, False)
            return batch + torch.rand(())

        return fl.evaluate(
            "val", forward, fl.draws(lambda: torch.rand(())), fl.mean("loss"), batches=3
        )

    state, result = trained(evaluation)
    assert_identical(state, trained()[0])
    assert [point.value for point in result.history["val/loss"]] == [result.metrics["val/loss"]] * 3


def test_batches_cuts_an_evaluation_and_log_needs_no_probe():
    memory = sinks.Memory()
    run(1, fl.evaluate("val", float, range(100), fl.mean("loss"), batches=4), fl.log(EPOCH, memory))
    assert memory.curve("val/loss") == [(1, 1.5)]
    with refused(TypeError, "measures nothing"):
        fl.evaluate("val", float, [1])


def test_a_decay_that_follows_the_updates_resumes(tmp_path):
    def decay(updates):
        return min(0.9, (1 + updates) / (10 + updates))

    def trained(epochs):
        model = linear()
        average = copy.deepcopy(model)
        plans = fl.ema(model, average, decay=decay), fl.checkpoint(tmp_path, resume=True)
        fl.Loop(sgd_step(model)).run(batches(4, 4), *plans, epochs=epochs)
        return average.weight

    model = linear()
    step, expected = sgd_step(model), model.weight.detach().clone()
    for updates, batch in enumerate(batches(4, 4) * 2):
        step(batch)
        expected = decay(updates) * expected + (1 - decay(updates)) * model.weight
    trained(1)
    torch.testing.assert_close(trained(2), expected)


def test_a_trainer_with_a_folder_logs_keeps_the_best_and_resumes(tmp_path):
    def trained(folder, epochs):
        model = noisy()
        step, loaders = sgd_step(model), {"val": batches(8, seed=1)}
        options = {
            "model": model,
            "optimizer": step.update.optimizers[0],
            "eval_metrics": fl.mean("loss"),
        }
        result = fl.trainer(step, forward_of(model), loaders, **options, folder=folder).run(
            batches(4, 4), epochs=epochs
        )
        return model.state_dict(), result.best("val/loss", mode="min").iteration

    trained(tmp_path / "a", 1)
    assert_identical(found := trained(tmp_path / "a", 3), trained(tmp_path / "b", 3))
    assert fl.best_checkpoint(tmp_path / "a").name.endswith(f"{found[1]:08}.pt")
    assert [step for step, _ in curves(tmp_path / "a")["val/loss"]] == [2, 4, 6]


def test_throughput_for_each_stretch():
    timer = FakeTimer()
    loop = fl.Loop(timer.advance, timer=timer)
    result = loop.run([1, 1, 4, 4, 2, 2], fl.throughput(per=STEP(fl.every(2))))
    assert [point.value for point in result.history["throughput/iterations"]] == [1, 0.25, 0.5]


def test_a_profiles_rows_add_up_to_the_runs_time(tmp_path):
    timer, profile = FakeTimer(), fl.profile()
    result = fl.Loop(timer.advance, timer=timer).run(
        [1, 2],
        profile,
        fl.evaluate("val", lambda batch: timer.advance(10) or 0.0, [1], fl.mean("loss")),
        fl.checkpoint(tmp_path, resume=True, unsaved=[timer]),
        fl.before_save(lambda state, clock: timer.advance(100)),
    )
    seconds = result.resource(profile).seconds
    assert {name: each for name, each in seconds.items() if each} == {
        "saving": 200,
        "evaluate val": 10,
        "step": 3,
    }
    assert sum(seconds.values()) == timer()
