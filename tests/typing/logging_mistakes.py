"""Mistakes in logging. Both checkers must flag each marked line, and no other."""

import torch
from common import Batch, Output, model, optimizer, step

import fnloop as fl
from fnloop import Events, probes, sinks

loop = fl.Loop(step)
board = sinks.TensorBoard("runs/a")
after_step = Events.ITERATION_COMPLETED


def first_input(moment: fl.AfterStep[Batch, Output]) -> torch.Tensor:
    return moment.batch[0]


def number(moment: fl.Moment) -> float:
    return 1.0


# A path, or a sink's class, for a sink.
loop.using(fl.log(after_step, "runs/a", probes.metrics()))  # error
sinks.connect(sinks.Memory)  # error
# A probe that gives no records.
loop.using(fl.log(after_step, board, number))  # error
# A probe of the batch, on an event that has none.
loop.using(fl.log(Events.COMPLETED, board, probes.image("input", first_input)))  # error
# A field that the output lacks.
loop.using(fl.log(after_step, board, probes.histogram("h", lambda m: m.output.los)))  # error
# An axis that does not exist, or is not whole.
loop.using(fl.log(after_step, board, probes.metrics(), axis="epoch"))  # error
loop.using(fl.log(after_step, board, probes.metrics(), axis=number))  # error
# Wrong arguments.
probes.clock("epochs")  # error
probes.weights(optimizer)  # error
probes.grads(model, "fc")  # error
probes.text("note", number)  # error
sinks.ClearML(mode="off")  # error
