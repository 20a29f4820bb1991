"""Correct programs on the shipped steps and controls, with unannotated lambdas."""

import copy
from collections.abc import Mapping
from typing import assert_type

import torch
from common import Batch, Output, batches, model, optimizer, scheduler, step
from torch import Tensor
from torch.nn import functional

import fnloop as fl
from fnloop import Events, at, between

forward = fl.supervised(model, functional.cross_entropy, autocast=torch.bfloat16)
update = fl.train_step(forward, model, optimizer, scheduler=scheduler, size=lambda b: len(b[1]))
weight = torch.zeros(())
trainer = fl.Loop(update).using(
    fl.mean("loss", lambda out: out.loss),
    fl.mean("hits", lambda batch, out: out.prediction.argmax(1) == batch[1], with_batch=True),
    fl.collect("logits", lambda out: out.prediction),
    fl.on(Events.ITERATION_COMPLETED, lambda m: print(m.batch[0].shape, m.output.loss.item())),
    fl.require_finite(),
    fl.require_finite(lambda out: out.prediction),
    fl.early_stop("loss", mode="min", patience=3),
    fl.schedule(scheduler, Events.EPOCH_COMPLETED),
    fl.schedule_value("kl", lambda clock: clock.iteration / 1000, weight.fill_),
    fl.since(Events.EPOCH_STARTED(at(3)), lambda: model.requires_grad_(True)),
    fl.ema(model, copy.deepcopy(model)),
    fl.time_limit(60),
    fl.throughput(),
    fl.torch_profile(between(2, 3), lambda profiler: print(profiler.step_num)),
)
assert_type(trainer, fl.Loop[Batch, fl.Supervised])
trainer.run(batches)
trainer.run(fl.grouped(batches, 4))
trainer.run(fl.grouped(fl.epochwise(lambda epoch: batches[:epoch]), 4))

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
trainer.run(
    batches,
    fl.checkpoint("runs/a", {"model": model, "optimizer": optimizer}, resume=True),
    fl.keep_best("runs/a", {"model": model}, "loss", mode="min"),
    fl.main_only(fl.mean("size", lambda out: out.target)),
    fl.fold("n", Events.EPOCH_COMPLETED, 0, lambda n, m: n + len(m.gather(m.rank)), merge=sum),
    start=fl.latest_checkpoint("runs/a"),
)
fl.load_checkpoint(fl.best_checkpoint("runs/a"), model)
fl.checkpoint("runs/a", state, resume=True)

profile = fl.profile()
assert_type(trainer.run(batches, profile).resource(profile).seconds, Mapping[str, float])
assert_type(fl.find_lr(trainer, batches, model, optimizer, loss=lambda o: o.loss).suggestion, float)
trainer.attach(fl.lr_finder(model, optimizer)).close()
trainer.attach(fl.lr_finder(model, optimizer, loss=lambda out: out.loss)).close()


def as_dict(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": batch["x"].sum()}


by_keys = fl.Loop(fl.train_step(fl.on_device(as_dict, "cpu"), model, optimizer))
by_keys.using(fl.mean("loss", lambda out: out["loss"]), fl.require_finite())

preset = fl.trainer(
    step,
    forward,
    {"val": batches},
    model=model,
    optimizer={"main": optimizer},
    metrics=fl.mean("loss", lambda out: out.loss),
    eval_metrics=fl.mean("loss", lambda out: out.loss),
).using(fl.mean("size", lambda out: out.target))
assert_type(preset.evaluators["val"], fl.Loop[Batch, fl.Supervised])
assert_type(preset.step(batches[0]), Output)

compiled = torch.compile(model)
fast = fl.supervised(compiled, functional.cross_entropy)
done = fl.Loop(fl.train_step(fast, compiled, optimizer)).run(
    batches,
    fl.collect("predictions", lambda out: out.prediction),
    fl.evaluate("val", fl.Loop(fast), batches, model=compiled),
    fl.log(Events.COMPLETED, fl.sinks.Console(), fl.probes.weights(compiled), model=compiled),
    fl.on(Events.EPOCH_STARTED, lambda m: model.train()),
    fl.on(Events.ITERATION_COMPLETED, lambda m: weight.fill_(m.output.loss)),
    fl.mean("loss", lambda out: out.loss, per=Events.ITERATION_COMPLETED(fl.every(10))),
)
fl.load_checkpoint("a.pt", compiled)
assert_type(torch.cat(done.results["predictions"]), Tensor)
