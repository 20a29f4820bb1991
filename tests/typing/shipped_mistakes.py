"""Wiring mistakes with the shipped steps and controls, each flagged on its own line."""

from common import batches, model, optimizer, scheduler, silent_step, step, words
from torch.nn import functional

import fnloop as fl
from fnloop import Events

forward = fl.supervised(model, functional.cross_entropy)
trainer = fl.Loop(fl.train_step(forward, model, optimizer))

fl.train_step(forward, model, scheduler)  # error
fl.train_step(forward, model, optimizer, scheduler=0.1)  # error
fl.train_step(silent_step, model, optimizer)  # error
fl.schedule(optimizer, Events.EPOCH_COMPLETED)  # error
fl.early_stop("loss", mode="maximize", patience=3)  # error
fl.since(Events.STARTED, lambda moment: print(moment))  # error
fl.supervised(model, functional.cross_entropy, autocast="bf16")  # error
trainer.run(words)  # error
trainer.run(fl.grouped(words, 2))  # error
trainer.run(fl.loader(words, 2, collate_fn=" ".join))  # error
trainer.run(fl.epochwise(lambda epoch: words))  # error
trainer.using(fl.collect("logits", lambda out: out.logits))  # error
fl.Loop(silent_step).using(fl.require_finite())  # error
fl.find_lr(trainer, batches, model, optimizer, loss=lambda out: out.los)  # error
fl.trainer(step, forward, {"val": words}, model=model, optimizer=optimizer)  # error
fl.checkpoint("runs/a", {"model": model})  # error
fl.checkpoint("runs/a", model, resume=True)  # error
fl.keep_best("runs/a", {"model": model}, "loss", mode="lowest")  # error
trainer.using(fl.main_only(fl.mean("loss", lambda out: out.los)))  # error
fl.Loop(silent_step).using(fl.lr_finder(model, optimizer))  # error
fl.find_lr(fl.Loop(silent_step), batches, model, optimizer)  # error
fl.evaluate("val", forward, words, fl.mean("loss"))  # error
fl.evaluate("val", forward, batches, fl.mean("loss", lambda out: out.los))  # error
fl.Loop(silent_step).using(fl.metric("score", lambda target, prediction: 1.0))  # error
