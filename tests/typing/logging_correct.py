"""Logging as users write it. Neither checker may flag a line."""

from collections.abc import Sequence
from typing import assert_type

import attrs
import torch
from clearml import Task
from common import Batch, Output, batches, model, optimizer, step
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

import fnloop as fl
from fnloop import Events, every, probes, sinks, testing

board = sinks.TensorBoard("runs/a")
clearml = sinks.ClearML("project", "task", mode="offline", tags=["a"])
steps = fl.fold("steps", Events.ITERATION_COMPLETED, 0, lambda n, moment: n + 1)


def epoch(moment: fl.Moment) -> list[probes.Record]:
    return [probes.Scalar("epoch", moment.epoch)]


def first_input(moment: fl.AfterStep[Batch, Output]) -> torch.Tensor:
    return moment.batch[0]


@attrs.frozen
class Printing:
    def open(self, context: sinks.Context) -> "Printer":
        return Printer()


class Printer:
    client = None

    def write(self, entries: Sequence[sinks.Entry]) -> None: ...
    def close(self, outcome: sinks.Outcome) -> None: ...


link = sinks.connect(clearml)
result = fl.Loop(step).run(
    batches,
    link,
    steps,
    fl.log(Events.STARTED, Printing(), probes.hyperparameters({"lr": 0.1}, versions=True)),
    fl.log(
        Events.ITERATION_COMPLETED(every(10)),
        [board, clearml, sinks.Console(), sinks.MLflow(tracking_uri="sqlite:///a.db")],
        probes.metrics("val/*"),
        probes.clock("seconds"),
        probes.fold(steps, lambda n: n * 2),
        probes.optimizer(optimizer, "momentum"),
        probes.weights(model, torch.mean, select="fc"),
        probes.grads(model, select=lambda name, parameter: parameter.ndim > 1),
        probes.image("input", first_input),
        probes.histogram("logits", lambda moment: moment.output.prediction),
        epoch,
        axis=lambda moment: moment.iteration * 2,
    ),
    fl.log(
        Events.EPOCH_COMPLETED,
        board,
        probes.text("note", "plain"),
        probes.text("epoch", lambda moment: f"{moment.epoch}"),
        probes.figure("plot", lambda moment: Figure()),
        probes.weight_histograms(model),
    ),
    fl.log_grad_histograms(fl.every(100), board, model),
)
assert_type(link.client(result), Task)
assert_type(sinks.connect(board).client(result), SummaryWriter)
testing.check_sink(lambda name: sinks.Memory(), lambda sink: sink.records)
