"""Public values that a user may have stored. Releases have written these: add, but never change."""

import attrs
import numpy as np
import torch

import fnloop as fl
from fnloop import Events, at, every, probes, sinks

CLOCK = fl.Clock(7, 2, 3, 4, 1.5, 42)


@attrs.frozen
class InEpoch(fl.Filter):
    epoch: int

    def __call__(self, tick):
        return tick.now.epoch == self.epoch


def filters():
    return {
        "always": fl.always,
        "never": fl.never,
        "every": every(3),
        "seconds": every(seconds=2.5),
        "samples": every(samples=20),
        "at": at(2, 7),
        "before": fl.before(4),
        "after": fl.after(4),
        "between": fl.between(3, 6),
        "geometric": fl.geometric(1, 2),
        "per_epoch": fl.per_epoch(at(2)),
        "shift": every(3).shift(1),
        "not": ~every(3),
        "and": every(2) & fl.after(3),
        "or": every(5) | at(1),
        "nested": ~(every(2) & fl.after(3)) & (every(seconds=2) | fl.per_epoch(at(1).shift(2))),
        "subclass": InEpoch(2) | at(1),
    }


def own_triggers():
    return {
        "Event": fl.Event[int]("ping"),
        "published": fl.published("loss"),
        "all published": fl.published(),
        "improved": fl.improved("loss", mode="min"),
        "filtered Event": fl.Event("ping")(every(2)) | fl.published("loss")(at(1)),
    }


def built_in_triggers():
    return {name: event for name, event in vars(Events).items() if name.isupper()} | {
        "filtered": Events.ITERATION_COMPLETED(every(2) | at(1)),
        "union": Events.EPOCH_STARTED(at(2)) | Events.COMPLETED | fl.improved("loss", mode="max"),
    }


def filters_and_triggers():
    return filters() | own_triggers() | built_in_triggers()


def core_records():
    return {
        "Clock": CLOCK,
        "Limits": fl.Limits(epochs=3, samples=100),
        "Tick": fl.Tick(7, CLOCK, fl.Clock(6), 3),
        "Point": fl.Point(0.25, 7, 2),
        "Status": [*fl.Status],
        "Stage": [*fl.Stage],
        "Span": fl.Span("handler", "report", fl.Event("ping"), CLOCK, 0.5),
        "Publish": fl.Publish({"score": 0.5}),
        "Detach": fl.Detach(),
        "Emit": fl.Emit(fl.Event("ping"), 3),
        "Stop": fl.Stop("enough"),
        "Suspend": fl.Suspend("later"),
        "EndEpoch": fl.EndEpoch(),
    }


def records():
    return core_records() | {
        "Forecast": fl.Forecast("log", fl.Event("ping"), (2, 4), ("time",)),
        "Supervised": fl.Supervised(torch.tensor(0.5), torch.eye(2), torch.arange(2)),
        "Sweep": fl.Sweep((0.1, 1.0, 10.0), (2.0, 1.0, 9.0), "the loss diverged"),
        "Scalar": probes.Scalar("loss", 0.5),
        "Histogram": probes.Histogram("weights", (0.0, 1.0, 2.0), (3, 4), 1.1, 0.5),
        "Text": probes.Text("note", "hello"),
        "Image": probes.Image("picture", np.arange(12, dtype=np.uint8).reshape(2, 2, 3)),
        "Parameter": probes.Parameter("lr", 0.1),
        "Notice": probes.Notice("mind this"),
        "Entry": sinks.Entry(7, 1.5, [probes.Scalar("loss", 0.5)]),
    }


def all_sinks():
    """Building one needs no client and opens nothing."""
    return {
        "Console": sinks.Console(),
        "JsonLines": sinks.JsonLines("/runs/a/log.jsonl"),
        "TensorBoard": sinks.TensorBoard("/runs/a"),
        "TensorBoard with options": sinks.TensorBoard("s3://bucket/a", flush_secs=5),
        "ClearML": sinks.ClearML(),
        "ClearML with options": sinks.ClearML(
            "project", "name", task_type="testing", mode="offline", tags=["a"]
        ),
        "MLflow": sinks.MLflow(),
        "MLflow with a run": sinks.MLflow("sqlite:///runs.db", run_id="0123"),
        "MLflow with options": sinks.MLflow(
            "sqlite:///runs.db", experiment="trial", name="name", tags={"a": "b"}
        ),
        "Polyaxon": sinks.Polyaxon(),
        "Polyaxon with options": sinks.Polyaxon("owner/project", "name", is_offline=True),
        "Visdom": sinks.Visdom(),
        "Visdom with options": sinks.Visdom("http://127.0.0.1", env="trial", port=8098),
        "WandB": sinks.WandB(),
        "WandB with options": sinks.WandB("project", "name", entity="team", mode="offline"),
    }


def in_a_fold():
    """What a checkpoint can hold."""
    others = {"metrics probe": probes.metrics("loss"), "clock probe": probes.clock("epoch")}
    return filters_and_triggers() | records() | all_sinks() | others


def in_the_core():
    """What a program gets back if it has named only `Loop`, `Events`, `fold` and `checkpoint`."""
    held = filters() | own_triggers() | core_records()
    del held["subclass"]
    return held


def keep_values(folder, held, epochs):
    """The state of a fold that takes `held` as its run starts. It gives no class away before."""
    fold = fl.fold("values", Events.STARTED, None, lambda state, moment: held)
    saving = fl.checkpoint(folder, {}, resume=True)
    return fl.Loop(float).run([1], fold, saving, epochs=epochs).state(fold)
