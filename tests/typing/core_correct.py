"""Correct programs, with unannotated lambdas. Both checkers must find nothing."""

from contextlib import ExitStack, nullcontext
from typing import assert_type

from common import Batch, Output, batches, model, optimizer, step
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassF1Score

import fnloop as fl
from fnloop import Events, every, probes, sinks, testing

scores: fl.Plan[object, Output] = fl.plan(
    fl.mean("loss", lambda out: out.loss),
    fl.smoothed("smooth", lambda out: out.loss.item(), decay=0.9),
    fl.metric("f1", MulticlassF1Score(10), lambda out: (out.prediction, out.target)),
    fl.metric("plain", MeanMetric(), lambda out: (out.loss,)),
)
episode = fl.Event[int]("episode")
steps = fl.fold("steps", Events.ITERATION_COMPLETED, 0, lambda n, m: n + m.size)
notes = fl.scope(lambda m: nullcontext([m.epoch]))

trainer = fl.Loop(step, size=lambda batch: len(batch[0])).using(
    scores,
    steps,
    notes,
    fl.mean("first", lambda batch, out: batch[0].sum() - out.loss, with_batch=True),
    fl.evaluate("val", fl.Loop(step).using(scores), batches, model=model),
    fl.on(Events.ITERATION_COMPLETED(every(2)), lambda m: print(m.output.loss)),
    fl.on(Events.ITERATION_STARTED, lambda m: print(m.batch[1].shape)),
    fl.on(Events.ITERATION_STARTED | Events.ITERATION_COMPLETED, lambda m: print(m.batch[0].ndim)),
    fl.on(Events.ITERATION_COMPLETED | Events.COMPLETED, lambda m: print(m.epoch)),
    fl.on(Events.FAILED, lambda m: print(m.error.args)),
    fl.on(episode, lambda m: print(m.payload + 1)),
    fl.on(fl.improved("val/loss", mode="min"), lambda m: fl.Stop() if m.value < 0.1 else None),
    fl.on(Events.EPOCH_COMPLETED, lambda m: (fl.Emit(episode, m.epoch), fl.Publish({"x": 1}))),
    fl.on(Events.COMPLETED, lambda m: print(m.state(steps) + 1)),
    fl.on(Events.COMPLETED, lambda m: print(m.resource(notes).pop())),
    fl.fold("worst", Events.ITERATION_COMPLETED, 0.0, lambda s, m: max(s, m.output.loss.item())),
    fl.during(every(5), lambda m: nullcontext(m.batch[0].shape)),
    fl.log(
        Events.ITERATION_COMPLETED(every(10)),
        sinks.TensorBoard("runs/a"),
        probes.metrics(),
        probes.optimizer(optimizer),
        probes.output(lambda out: out.loss),
    ),
    fl.progress(),
)


@fl.on(Events.ITERATION_COMPLETED(every(3) & fl.after(10)))
def show(moment: fl.AfterStep[Batch, Output]) -> None:
    print(moment.output.loss)


@fl.on(Events.EPOCH_COMPLETED)
def stop(moment: fl.Moment) -> fl.Reply:
    return fl.Stop()


with ExitStack() as stack:
    stack.enter_context(trainer.attach(show, stop, fl.mean("a", lambda out: out.loss)))
    result = trainer.run(batches, fl.mean("b", lambda out: out.target.sum()), epochs=2)
assert_type(result.state(steps), int)
assert_type(result.best("val/loss", mode="min").value, float)
clocked: fl.Loop[int, int] = fl.Loop.with_clock(lambda batch, clock: batch + clock.epoch)
print(fl.preview(trainer, epochs=3, epoch_length=500), fl.preview(scores, iterations=3))
testing.trace(fl.mean("m", lambda out: out + 1), 10)
testing.trace(scores, batches, step=step)
