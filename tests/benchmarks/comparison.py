"""The README's table: what each library's own tools do about a crash, a typo and a NaN batch."""

import math
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from benchmarks.measuring import report
from benchmarks.peers import lightning
from ignite import engine, handlers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnloop as fl

EPOCHS, SAVE_AT, TROUBLE_AT = 3, 13, 15


class Crash(Exception):
    pass


class Job:
    """Three epochs of ten shuffled batches, with dropout."""

    def __init__(self, trouble=None):
        torch.manual_seed(0)
        self.data = DataLoader(TensorDataset(torch.randn(80, 4)), 8, shuffle=True)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.trouble, self.calls = trouble, []

    @property
    def steps(self):
        return len(self.calls)

    def loss(self, batch):
        self.calls.append(None)
        trouble = self.steps == TROUBLE_AT and self.trouble
        if trouble == "crash":
            raise Crash
        return self.model(batch[0]).square().mean() * (math.nan if trouble == "nan" else 1)

    def step(self, batch):
        self.optimizer.zero_grad()
        (loss := self.loss(batch)).backward()
        self.optimizer.step()
        return loss.detach()


def ours(job, folder, metric="loss"):
    when = fl.Events.ITERATION_COMPLETED(fl.every(SAVE_AT))
    fl.Loop(job.step).run(
        job.data,
        fl.mean("loss", lambda loss: loss),
        fl.early_stop(metric, mode="min", patience=9),
        fl.checkpoint(folder, job.state, resume=True, when=when, unsaved=[job.calls]),
        fl.recover(),
        epochs=EPOCHS,
    )


def ignites(job, folder, metric="loss"):
    trainer, events = (
        engine.DeterministicEngine(lambda trainer, batch: job.step(batch)),
        engine.Events,
    )
    state = {**job.state, "trainer": trainer}
    trainer.add_event_handler(events.ITERATION_COMPLETED, handlers.TerminateOnNan())
    trainer.add_event_handler(events.EPOCH_COMPLETED, lambda e: e.state.metrics.update(loss=0))
    stopping = handlers.EarlyStopping(9, lambda e: e.state.metrics[metric], trainer)
    trainer.add_event_handler(events.EPOCH_COMPLETED, stopping)
    saving = handlers.Checkpoint(state, handlers.DiskSaver(folder, require_empty=False))
    trainer.add_event_handler(events.ITERATION_COMPLETED(every=SAVE_AT), saving)
    for path in Path(folder).glob("*.pt"):
        handlers.Checkpoint.load_objects(state, torch.load(path, weights_only=False))
    trainer.run(job.data, max_epochs=EPOCHS)


def lightnings(job, folder, metric="loss"):
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            self.log("loss", loss := job.loss(batch))
            return loss

        def configure_optimizers(self):
            return job.optimizer

    callbacks = lightning.pytorch.callbacks
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[
            callbacks.ModelCheckpoint(folder, every_n_train_steps=SAVE_AT),
            callbacks.EarlyStopping(metric, patience=9),
        ],
    ).fit(Net(), job.data, ckpt_path=next(Path(folder).glob("*.ckpt"), None))


def outcome(way):
    with tempfile.TemporaryDirectory() as root:
        way(whole := Job(), f"{root}/whole")
        with suppress(Crash):
            way(Job("crash"), f"{root}/cut")
        way(resumed := Job(), f"{root}/cut")
        with suppress(ValueError, KeyError, RuntimeError):
            way(misspelt := Job(), f"{root}/typo", "los")
        way(poisoned := Job("nan"), f"{root}/nan")
    same = all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    finite = all(each.isfinite().all() for each in poisoned.model.parameters())
    return (
        f"resumes bit for bit: {same}; steps before the typo shows: {misspelt.steps}; after a NaN "
        f"batch, {poisoned.steps} steps in all, and finite weights: {finite}"
    )


def main():
    with warnings.catch_warnings(action="ignore"):
        for name, way in {"fnloop": ours, "ignite": ignites, "Lightning": lightnings}.items():
            report(name, outcome(way))
