"""What changes and is not saved gets one warning, and what does not change gets none."""

import copy
import warnings

import pytest
import torch
from checkpoint.pausing import Tally, X, fit
from kit import EPOCH, STEP
from models import echo, forward_of, linear, noisy
from torch.optim import SGD, lr_scheduler
from torchmetrics import MeanMetric, MetricCollection, SumMetric

import fnloop as fl
from fnloop import at


def only_warning(run):
    with pytest.warns(fl.LoopWarning) as caught:
        run()
    (said,) = [str(each.message) for each in caught if each.category is fl.LoopWarning]
    return said


@pytest.mark.parametrize("through_data", [False, True])
def test_a_teacher_that_follows_the_model(tmp_path, through_data):
    model, teacher = linear(), linear(1).requires_grad_(False)

    def follow(moment):
        (teacher.weight.data if through_data else teacher.weight).lerp_(model.weight.data, 0.1)

    said = only_warning(lambda: fit(tmp_path, model, fl.on(EPOCH, follow)))
    assert said.startswith("teacher, a Linear, has changed")
    assert '{..., "teacher": teacher}' in said
    fit(tmp_path / "on purpose", model, fl.on(EPOCH, follow), unsaved=[teacher])


def test_the_warning_comes_by_the_first_save(tmp_path):
    tally = Tally()
    with pytest.raises(fl.LoopWarning, match="tally, a Tally,"):
        fit(tmp_path, linear(), fl.on(STEP(at(5)), lambda m: tally(m)))
    assert (tally.count, [*tmp_path.glob("*.pt")]) == (1, [])


def test_a_frozen_teacher_whose_batch_norm_is_left_in_training_mode(tmp_path):
    teacher = noisy().requires_grad_(False)
    said = only_warning(lambda: fit(tmp_path, linear(), fl.on(STEP, lambda m: teacher(X))))
    assert said.startswith("teacher, a Sequential,")


def test_a_scheduler_among_many_settings(tmp_path):
    optimizer = SGD((model := linear()).parameters())
    config = {f"key {n}": [n] for n in range(200)} | {"decay": lr_scheduler.StepLR(optimizer, 1)}
    saving = fl.checkpoint(tmp_path, {"model": model, "optimizer": optimizer}, resume=True)
    loop = fl.Loop(lambda batch: optimizer.step()).using(
        fl.on(EPOCH, lambda m: config["decay"].step())
    )
    said = only_warning(lambda: loop.run([1], saving, epochs=3))
    assert """{..., "decay": config['decay']}""" in said


def test_the_step_itself_a_metric_and_an_ignite_scheduler(tmp_path):
    from ignite.handlers import LinearCyclicalScheduler

    average, optimizer = MeanMetric(), SGD(linear().parameters())
    cyclical = LinearCyclicalScheduler(optimizer, "lr", 0.1, 0.2, 4)
    for name, step, plans in [
        ("Tally", Tally(), []),
        ("MeanMetric", lambda batch: average.update(batch), []),
        ("LinearCyclicalScheduler", echo, [fl.on(fl.Events.ITERATION_STARTED, cyclical)]),
    ]:
        saving = fl.checkpoint(tmp_path / name, {}, resume=True)
        loop = fl.Loop(step).using(saving, *plans)
        assert name in only_warning(lambda loop=loop: loop.run([1, 2], epochs=3))


def test_an_optimizer_that_first_steps_late_is_refused_then(tmp_path):
    late = SGD((model := linear()).parameters())
    with pytest.raises(ValueError, match="uses a SGD that is not in the state"):
        fit(tmp_path, model, fl.on(STEP(at(3)), lambda m: late.step()))
    assert not [*tmp_path.glob("*.pt")]


def test_what_never_changes_raises_no_alarm(tmp_path):
    model, teacher, losses = linear(), noisy().eval().requires_grad_(False), []
    config = {"spare": SGD(model.parameters()), "scaler": torch.amp.GradScaler("cpu")}

    def forward(batch):
        losses.append((teacher(batch[0]), len(config)))
        return forward_of(model)(batch)

    with warnings.catch_warnings(action="error"):
        fit(tmp_path, model, forward=forward)
    assert len(losses) == 18


class Trainer:
    def __init__(self):
        self.model = linear()
        self.teacher = copy.deepcopy(self.model)
        self.optimizer = SGD(self.model.parameters())

    def __call__(self, batch):
        self.model(batch).sum().backward()
        self.optimizer.step()
        self.teacher.weight.data.lerp_(self.model.weight.data, 0.1)

    def state_dict(self):
        return {name: each.state_dict() for name, each in vars(self).items()}

    def load_state_dict(self, state):
        for name, each in vars(self).items():
            each.load_state_dict(state[name])


def test_a_listed_object_may_save_others(tmp_path):
    saving = fl.checkpoint(tmp_path, {"trainer": (trainer := Trainer())}, resume=True)
    with warnings.catch_warnings(action="error"):
        assert fl.Loop(trainer).run([X], saving, epochs=3).iteration == 3


def test_a_frozen_model_is_not_copied(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    teacher, sizes = torch.nn.Embedding(1000, 1000).requires_grad_(False), []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view:
                sizes.append(result.numel())
            return result

    with Copies():
        saving = fl.checkpoint(tmp_path, {}, resume=True)
        fl.Loop(lambda batch: teacher(batch)).run([torch.tensor(0)], saving, epochs=3)
    assert 0 < max(sizes) < 10_000


def test_an_optimizer_that_is_made_in_a_later_epoch(tmp_path):
    model, made = linear(), []
    make = fl.on(EPOCH(at(1)), lambda m: made.append(SGD(model.parameters())))
    use = fl.on(STEP, lambda m: made[0].step() if made else None)
    assert "made during the run" in only_warning(lambda: fit(tmp_path, model, make, use))


def test_a_collection_of_metrics_gets_one_warning_and_a_validations_metric_none(tmp_path):
    both, own = MetricCollection({"a": MeanMetric(), "b": SumMetric()}), MeanMetric()
    plans = fl.on(STEP, lambda m: both.update(1)), fl.on(EPOCH, lambda m: own.reset() or own(1))
    assert only_warning(lambda: fit(tmp_path, linear(), *plans)).startswith("both, a Metric")
