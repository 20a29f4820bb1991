"""Wiring mistakes. Both checkers must flag each marked line, and no other."""

from contextlib import nullcontext

from common import Batch, Output, batches, model, scheduler, silent_step, step, words
from torchmetrics.classification import MulticlassF1Score

import fnloop as fl
from fnloop import Events, every, probes, sinks

loop = fl.Loop(step)
scores: fl.Plan[object, Output] = fl.mean("loss", lambda out: out.loss)
board = sinks.TensorBoard("runs/a")
f1 = MulticlassF1Score(10)
after_step = Events.ITERATION_COMPLETED


def two_parameters(moment: fl.Moment, extra: int) -> None: ...
def wrong_output(moment: fl.AfterStep[Batch, str]) -> None: ...
def wants_output(moment: fl.AfterStep[Batch, Output]) -> None: ...


# Data that does not fit the step.
loop.run(words)  # error
# A field that the output lacks.
loop.using(fl.mean("loss", lambda out: out.los))  # error
loop.attach(fl.on(after_step, lambda m: print(m.output.los)))  # error
loop.run(batches, fl.log(after_step, board, probes.output(lambda out: out.los)))  # error
# A metric function's wrong result.
loop.using(fl.mean("loss", lambda out: str(out.loss)))  # error
loop.using(fl.metric("f1", f1, lambda out: out.prediction))  # error
# A handler's wrong parameters.
fl.on(Events.EPOCH_COMPLETED, two_parameters)  # error
fl.on(Events.EPOCH_COMPLETED, lambda: None)  # error
loop.using(fl.on(after_step, wrong_output))  # error
# The output, where there is none.
loop.using(fl.on(Events.ITERATION_STARTED, lambda m: print(m.output)))  # error
loop.using(fl.on(after_step | Events.EPOCH_COMPLETED, lambda m: print(m.output)))  # error
fl.on(Events.EPOCH_COMPLETED, wants_output)  # error
fl.on(Events.ITERATION_STARTED)(wants_output)  # error
loop.using(fl.log(Events.EPOCH_COMPLETED, board, probes.output(lambda out: out)))  # error
# A misspelt event.
fl.on(Events.EPOCH_COMPLETE, lambda m: None)  # error
# A period that is no whole number.
every(0.5)  # error
# A scheduler given for an optimizer.
probes.optimizer(scheduler)  # error
# A mode that does not exist.
fl.improved("val/accuracy", mode="maximize")  # error
# A step that returns nothing, under a plan that reads its output.
fl.Loop(silent_step).using(scores)  # error
fl.Loop(silent_step).using(fl.mean("loss", lambda out: out.loss))  # error
# Evaluation data that does not fit its loop.
fl.evaluate("val", loop, words, model=model)  # error
# Others.
Events.ITERATION_COMPLETED(every=10)  # error
fl.on(every(10), lambda m: None)  # error
loop.using(print)  # error
fl.on(Events.STARTED, lambda m: "stop")  # error
fl.on(Events.STARTED, lambda m: fl.Stop)  # error
fl.Emit(fl.Event[int]("episode"), "long")  # error
fl.fold("n", Events.EPOCH_COMPLETED, 0, lambda n, m: n + "1")  # error
fl.during(Events.EPOCH_STARTED, lambda m: nullcontext())  # error
fl.scope(lambda m: m.epoch)  # error
# What a moment gives is typed, not Any.
count = fl.fold("count", after_step, 0, lambda n, m: n + m.size)
notes = fl.scope(lambda m: nullcontext([m.epoch]))
fl.on(Events.COMPLETED, lambda m: print(m.state(count).upper()))  # error
fl.on(Events.COMPLETED, lambda m: print(m.resource(notes).upper()))  # error
fl.on(Events.FAILED, lambda m: print(m.error.upper()))  # error
fl.on(fl.Event[int]("episode"), lambda m: print(m.payload.upper()))  # error
fl.on(fl.published("loss"), lambda m: print(m.value.upper()))  # error
loop.using(fl.on(Events.ITERATION_STARTED, lambda m: print(m.batch.upper())))  # error
