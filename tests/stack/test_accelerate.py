"""Objects that Accelerate or Fabric have prepared; and steps with several optimizers."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint.job import Augmented, X, Y
from checkpoint.pausing import pause
from distributed.cluster import rank
from kit import EPOCH, STEP, refused, warned
from models import assert_identical, batches, forward_of, linear, noisy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnloop as fl
from fnloop import probes, sinks, testing


@contextmanager
def accelerating(**options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    size = str(dist.get_world_size()) if dist.is_initialized() else None
    ranks = {"RANK": str(rank()), "LOCAL_RANK": str(rank()), "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(
        os.environ, ranks | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size} if size else {}
    ):
        try:
            yield Accelerator(cpu=True, **options)
        finally:
            AcceleratorState._reset_state(True), GradientState._reset_state()


LOADERS = {
    "torch's": lambda: DataLoader(TensorDataset(X, Y), 4, shuffle=True),
    "ours": lambda: fl.loader(Augmented(), 4, shuffle=True),
    "augmenting": lambda: DataLoader(Augmented(), 4, shuffle=True),
}


def accumulate(folder, kind, *plans, listed=True):
    with accelerating(gradient_accumulation_steps=3) as accelerator:
        model = noisy()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, scheduler, data = accelerator.prepare(
            model, optimizer, scheduler, LOADERS[kind]()
        )

        def step(batch):
            with accelerator.accumulate(model):
                accelerator.backward(forward_of(model)(batch).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state |= {"accelerator": accelerator} if listed else {}
        result = fl.Loop(step).run(
            data, fl.checkpoint(folder, state, resume=True), *plans, epochs=3
        )
        return result.iteration, accelerator.unwrap_model(model).state_dict()


def resumed_and_whole(folder, kind):
    for iteration in (2, 6, 12, 13):
        accumulate(folder / "cut", kind, pause(iteration))
    return accumulate(folder / "cut", kind), accumulate(folder / "whole", kind)


@pytest.mark.parametrize("kind", ["torch's", "ours"])
def test_a_run_resumes_inside_accumulate(two, tmp_path, kind):
    results = [resumed_and_whole(tmp_path / "one", kind), *two(resumed_and_whole, tmp_path, kind)]
    assert [whole[0] for _, whole in results] == [36, 18, 18]
    for resumed, whole in results:
        assert_identical(resumed, whole)


def test_the_accelerator_need_not_be_listed(tmp_path):
    accumulate(tmp_path / "cut", "ours", pause(2), listed=False)
    resumed = accumulate(tmp_path / "cut", "ours", listed=False)
    assert_identical(resumed, accumulate(tmp_path / "whole", "ours"))


def test_what_cannot_resume_is_told(tmp_path):
    accumulate(tmp_path / "b", "augmenting", pause(2))
    with warned("may not resume bit for bit"):
        accumulate(tmp_path / "b", "augmenting")


def prepared_samples():
    with accelerating() as accelerator:
        seen, data = [], accelerator.prepare(fl.loader(range(16), 4, shuffle=True))
        fl.Loop(lambda batch: seen.extend(batch.tolist())).run(data, epochs=2)
        return seen[:8], seen[8:]


def test_our_loader_is_sharded_once(two):
    (first, second), (others, _) = two(prepared_samples)
    assert (sorted(first + others), first != second) == ([*range(16)], True)


def test_prepared_objects_in_train_step_and_schedule():
    def train(folder):
        with accelerating() as accelerator:
            model = noisy()
            optimizer = torch.optim.Adam(model.parameters(), 1)
            schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for _ in range(2)]
            model, optimizer, each, epochs = accelerator.prepare(model, optimizer, *schedulers)
            step = fl.train_step(forward_of(model), model, optimizer, scheduler=each, clip_norm=1)
            state = {"model": model, "optimizer": optimizer, "each": each, "epochs": epochs}
            saving = fl.checkpoint(folder, state, resume=True)
            fl.Loop(step).run(batches(4, 4, 4), fl.schedule(epochs, EPOCH), saving, epochs=2)
            assert optimizer.param_groups[0]["lr"] == 0.5**8

    testing.check_resume(train)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_fabrics_objects_resume_and_leave_no_prefix(tmp_path):
    from lightning.fabric import Fabric

    def train(folder):
        fabric, model = Fabric(accelerator="cpu", devices=1), noisy()
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        data, memory = fabric.setup_dataloaders(LOADERS["ours"]()), sinks.Memory()

        def step(batch):
            optimizer.zero_grad()
            fabric.backward(forward_of(model)(batch).loss)
            optimizer.step()

        saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
        fl.Loop(step).run(data, saving, fl.log(STEP, memory, probes.weights(model)), epochs=3)
        return {record.tag for _, record in memory.records}

    testing.check_resume(train)
    assert not any("_module" in tag for tag in train(tmp_path))
    assert [*torch.load(fl.latest_checkpoint(tmp_path))["model"]] == [*noisy().state_dict()]


def test_two_optimizers_share_one_clipping_and_take_any_scheduler():
    class Halving:
        steps = 0

        def step(self):
            self.steps += 1

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    one, two, scheduler = linear(), linear(), Halving()
    apart = [torch.optim.SGD([each], 0.1) for each in two.parameters()]
    for model, optimizer in ((one, torch.optim.SGD(one.parameters(), 0.1)), (two, apart)):
        step = fl.train_step(
            forward_of(model), model, optimizer, scheduler=[scheduler], clip_norm=0.1
        )
        fl.Loop(step).run(batches(4, 4))
    assert_identical(one.state_dict(), two.state_dict())
    assert scheduler.steps == 4
    with refused(TypeError, "scheduler must be"):
        fl.train_step(forward_of(two), two, apart[0], scheduler=apart[1])
    with refused(ValueError, "hold the same parameter"):
        fl.train_step(forward_of(two), two, [*apart, apart[0]])


def test_sparse_gradients_are_clipped():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 3))
    step = fl.train_step(
        forward_of(model), model, torch.optim.SGD(model.parameters()), clip_norm=0.01
    )
    step((torch.tensor([0, 1, 1]), torch.tensor([0, 1, 2])))
    norm = torch.cat([each.grad.to_dense().flatten() for each in model.parameters()]).norm()
    assert norm.item() == pytest.approx(0.01, rel=1e-3)
