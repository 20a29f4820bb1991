import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from models import (
    assert_identical,
    batches,
    curves,
    echo,
    forward_of,
    noisy,
    samples,
    sgd_step,
    state_of,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import fnloop as fl
from fnloop import Events, every, probes, sinks

SCORER = fl.Loop(echo).using(fl.mean("score", echo))


def validation(**options):
    return fl.evaluate("val", SCORER, [1.0, 3.0], model=nn.Identity(), **options)


def test_evaluation_after_each_epoch_lands_on_the_trainers_iterations():
    result = fl.Loop(echo).run(range(5), validation(), epochs=3)
    assert result.history["val/score"] == ((2, 5, 1), (2, 10, 2), (2, 15, 3))


@pytest.mark.parametrize(("steps", "expected"), [(10, [4, 8, 10]), (8, [4, 8])])
def test_an_iteration_is_evaluated_at_most_once(steps, expected):
    when = Events.ITERATION_COMPLETED(every(4)) | Events.COMPLETED
    result = fl.Loop(echo).run(range(steps), validation(when=when))
    assert [point.iteration for point in result.history["val/score"]] == expected


def test_every_score_is_logged_whenever_the_log_fires(tmp_path):
    log = fl.log(
        Events.ITERATION_COMPLETED(every(10)), sinks.TensorBoard(tmp_path), probes.metrics()
    )
    fl.Loop(echo).run(range(20), log, validation(when=Events.ITERATION_COMPLETED(every(4))))
    assert curves(tmp_path) == {"val/score": [(step, 2) for step in (4, 8, 12, 16, 20)]}


def test_validation_does_not_change_the_training():
    def train(*, validate):
        model = noisy()
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002 - the global one is under test
        generator = torch.Generator().manual_seed(1)
        dataset = TensorDataset(*samples())
        data = DataLoader(dataset, 8, shuffle=True, generator=generator)
        forward = forward_of(model)

        def drawing(batch):
            return forward(batch), torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002

        when = Events.ITERATION_COMPLETED(every(2))
        plans = [fl.evaluate("val", fl.Loop(drawing), data, model=model, when=when)] * validate
        fl.Loop(sgd_step(model)).run(data, *plans, epochs=3)
        return state_of(model), random.random(), np.random.rand()  # noqa: NPY002

    assert_identical(train(validate=True), train(validate=False))


@pytest.mark.parametrize("guard", ["evaluate", "eval_mode"])
def test_modes_and_gradients_are_off_inside_and_restored_after_an_error(guard):
    first, second = noisy(), noisy()
    first[1].eval()
    modes = [module.training for module in first.modules()]

    def step(batch):
        on = [module.training for model in (first, second) for module in model.modules()]
        raise LookupError(any(on), torch.is_grad_enabled())

    if guard == "evaluate":
        loop = fl.Loop(echo).using(fl.evaluate("val", fl.Loop(step), [1], model=[first, second]))
    else:
        loop = fl.Loop(step).using(fl.eval_mode(first, second))
    with pytest.raises(LookupError) as raised:
        loop.run([1])
    assert raised.value.args == (False, False)
    assert [module.training for module in first.modules()] == modes
    assert second.training
    assert torch.is_grad_enabled()


def test_one_evaluator_serves_two_data_sets_each_with_its_own_log(tmp_path):
    board = sinks.TensorBoard(tmp_path)
    evaluator = SCORER.using()

    def evaluate_both(moment):
        for name, data in {"train": [1.0], "val": [2.0]}.items():
            with evaluator.attach(fl.log(Events.COMPLETED, board, probes.metrics(), prefix=name)):
                evaluator.run(data, parent=moment)

    fl.Loop(echo).run(range(3), fl.on(Events.EPOCH_COMPLETED, evaluate_both), epochs=2)
    assert curves(tmp_path) == {"train/score": [(3, 1), (6, 1)], "val/score": [(3, 2), (6, 2)]}
    assert len([*tmp_path.iterdir()]) == 1


def test_an_inner_stop_ends_the_evaluation_alone():
    brief = SCORER.using(fl.on(Events.ITERATION_COMPLETED, lambda m: fl.Stop()))
    plan = fl.evaluate("val", brief, [1.0, 3.0], model=nn.Identity())
    result = fl.Loop(echo).run(range(2), plan, epochs=2)
    assert (result.iteration, result.metrics["val/score"]) == (4, 1)


def test_the_training_loader_is_refused_in_mid_epoch_if_its_workers_persist():
    data = DataLoader(batches(2, 2), num_workers=1, persistent_workers=True)
    plan = fl.evaluate("val", SCORER, data, model=nn.Identity(), when=Events.ITERATION_COMPLETED)
    with pytest.raises(ValueError, match="a loader of its own"):
        fl.Loop(pytest.fail).run(data, plan)


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        (("val", echo, [1]), nn.Identity(), "measures nothing"),
        (("val", SCORER, []), nn.Identity(), "no batches"),
        (("val", SCORER, iter([1])), nn.Identity(), "read only once"),
        (("val", SCORER, [1]), echo, "torch.nn.Module"),
    ],
)
def test_bad_input_is_refused_at_construction(arguments, model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.evaluate(*arguments, model=model)


class ByEpoch(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 10 * self.epoch + index


def both(data):
    return data, data


SHARING = {
    "loader": lambda data: both(fl.loader(data, 2, shuffle=True)),
    "sampler": lambda data: both(DataLoader(data, 2, sampler=DistributedSampler(data, 1, 0))),
    "data set": lambda data: (fl.loader(data, 2, shuffle=True), fl.loader(data, 3)),
    "grouped": lambda data: both(fl.grouped(fl.loader(data, 1, shuffle=True), 2)),
    "epochwise": lambda data: both(fl.epochwise(lambda epoch: fl.loader(data, 1 + epoch % 2))),
}


@pytest.mark.parametrize("epoch_length", [None, 2])
@pytest.mark.parametrize("when", [Events.EPOCH_STARTED, Events.ITERATION_COMPLETED])
@pytest.mark.parametrize("shared", SHARING)
def test_evaluating_on_the_training_data_leaves_it_in_its_epoch(
    shared, when, epoch_length, tmp_path
):
    def trained_on(*plans, evaluated=True):
        torch.manual_seed(0)
        seen, (train, val) = [], SHARING[shared](ByEpoch())
        loop = fl.Loop(lambda batch: seen.extend(map(int, batch))).using(*plans)
        if evaluated:
            loop = loop.using(fl.evaluate("e", fl.Loop(echo), val, model=nn.Identity(), when=when))
        loop.run(train, iterations=11, epoch_length=epoch_length)
        return seen

    undisturbed = trained_on(evaluated=False)
    assert max(undisturbed) >= 20
    assert trained_on() == undisturbed
    saving = fl.checkpoint(tmp_path, {}, resume=True)
    leaving = fl.on(Events.ITERATION_COMPLETED(fl.at(4)), lambda moment: fl.Suspend())
    assert trained_on(saving, leaving) != trained_on(saving) == undisturbed


class Reshuffling(ByEpoch):
    def set_epoch(self, epoch):
        self.rows = random.sample(range(6), 6)

    def __getitem__(self, index):
        return self.rows[index]


class Forwarding(Subset):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


def on_a_thread(work):
    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("make", [DataLoader, fl.loader])
@pytest.mark.parametrize(("kind", "part"), [(ByEpoch, Forwarding), (Reshuffling, Subset)])
@pytest.mark.parametrize("inner", ["evaluate", "a plain run", "on a thread"])
def test_an_inner_run_leaves_a_shared_data_set_as_it_is(inner, kind, part, make):
    def trained_on(evaluated):
        seen, data, when = [], kind(), Events.ITERATION_COMPLETED
        val, loop = make(part(data, [0]), 1), fl.Loop(echo)
        plans = {
            "evaluate": fl.evaluate("e", loop, val, model=[], when=when),
            "a plain run": fl.on(when, lambda moment: loop.run(val)),
            "on a thread": fl.on(when, lambda m: on_a_thread(lambda: loop.run(val, parent=m))),
        }
        seeding = fl.on(Events.STARTED | Events.EPOCH_COMPLETED, lambda m: random.seed(m.epoch))
        fl.Loop(seen.extend).run(make(data, 2), seeding, *[plans[inner]] * evaluated, epochs=2)
        return seen

    assert trained_on(True) == trained_on(False)


def test_an_inner_run_of_several_epochs_has_its_own_and_gives_the_data_back():
    data, inner, outer = DataLoader(ByEpoch(), 3), [], []
    handler = fl.on(
        Events.ITERATION_COMPLETED(fl.at(1)),
        lambda moment: fl.Loop(inner.extend).run(data, epochs=2),
    )
    fl.Loop(outer.extend).run(data, handler)
    assert (inner, outer) == ([*range(6), *range(10, 16)], [*range(6)])


def test_an_evaluation_at_the_end_leaves_a_stateful_loaders_place():
    data, seen = StatefulDataLoader(range(4), 1), []
    loop = fl.Loop(seen.extend).using(fl.evaluate("e", fl.Loop(echo), data, model=[]))
    loop.run(data, epochs=3, start=loop.run(data, iterations=5))
    assert seen == [*range(4)] * 3


def test_a_model_that_the_step_holds_but_never_calls_gets_no_warning():
    nets = nn.ModuleDict({"generator": noisy(), "critic": noisy()})
    evaluator = fl.Loop(lambda batch: nets["generator"](batch[0]))
    assert evaluator.run(batches(4), fl.eval_mode(nets["generator"])).iteration == 1


def test_a_step_that_trains_and_grouped_data_are_refused():
    model = noisy()
    with pytest.raises(TypeError, match="Give it the forward function"):
        fl.evaluate("e", fl.Loop(sgd_step(model)), batches(4), model=model)
    with pytest.raises(TypeError, match=r"without fl\.grouped"):
        fl.Loop(forward_of(model)).run(fl.grouped(batches(4, 4), 2))


class Holder:
    shared = None

    def __init__(self):
        self.own, self.several, self.inner = None, [], nn.Sequential()


LATE = None


@pytest.mark.parametrize(
    "put",
    [
        lambda holder, module: setattr(holder, "own", module),
        lambda holder, module: setattr(holder, "new", {"a": (module,)}),
        lambda holder, module: setattr(Holder, "shared", module),
        lambda holder, module: holder.several.append(module),
        lambda holder, module: holder.inner.append(module),
        lambda holder, module: holder.inner.register_forward_hook(lambda *called: module),
        lambda holder, module: globals().update(LATE=module),
    ],
)
def test_a_module_that_the_step_comes_to_reach_later_is_guarded_too(put):
    holder, late, modes = Holder(), nn.Dropout(), []
    mode = weakref.ref(late)

    def forward(batch):
        modes.append(mode().training)
        return float(bool((holder, LATE)))

    adding = fl.on(Events.EPOCH_STARTED(fl.at(3)), lambda m: put(holder, late) and None)
    fl.Loop(float).run([1], fl.evaluate("val", forward, [1], fl.mean("loss")), adding, epochs=3)
    assert (modes, late.training) == ([True, True, False], True)
