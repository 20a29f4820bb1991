"""The usual job, as it is written for a GPU, on any device."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import noisy, samples
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import Events, probes, sinks

EACH = Events.ITERATION_COMPLETED


class RunningSum:
    """A user's own object, which takes the tensor that it is given as it is."""

    def __init__(self, device):
        self.total = torch.zeros(3, device=device)

    def add(self, moment):
        self.total = self.total + moment.output.prediction.sum(0)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def pause(iteration):
    return fl.on(EACH(fl.at(iteration)), lambda moment: fl.Suspend())


def on_host(model):
    return [each.cpu() for each in model.state_dict().values()]


def train(folder, device, *plans, precision=None, fused=None, compiled=None, group=1, **loading):
    """Three epochs of six batches. The outcome is on the host."""
    with torch.device("cpu"):
        plain, dataset = noisy(), TensorDataset(*samples(48))
    model = plain = plain.to(device)
    average, running = copy.deepcopy(plain), RunningSum(device)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[device])
    if compiled:
        model = torch.compile(model, mode=compiled)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    scaler = torch.amp.GradScaler("cuda") if precision is torch.float16 else None
    state = {"model": model, "average": average, "running": running, "optimizer": optimizer}
    state |= {"scheduler": scheduler} | ({"scaler": scaler} if scaler else {})
    forward = fl.supervised(model, F.cross_entropy, autocast=precision)
    accuracy = MulticlassAccuracy(3, average="micro", validate_args=False)
    scores = fl.plan(
        fl.mean("loss", lambda out: out.loss),
        fl.metric("accuracy", accuracy, lambda out: (out.prediction, out.target)),
    )
    data = fl.loader(dataset, 8 // group, shuffle=True, seed=0, **loading)
    step = fl.train_step(forward, model, optimizer, scheduler=scheduler, clip_norm=1, scaler=scaler)
    result = fl.Loop(step).run(
        fl.grouped(data, group) if group > 1 else data,
        scores,
        fl.smoothed("smooth", lambda out: out.loss),
        fl.on(EACH, running.add),
        fl.ema(model, average, decay=0.9),
        fl.evaluate("val", fl.Loop(forward).using(scores), fl.loader(dataset, 24), model=model),
        fl.log(EACH(fl.every(4)), sinks.Memory(), probes.metrics()),
        fl.checkpoint(folder, state, resume=True),
        fl.keep_best(folder, {"model": model}, "val/loss", mode="min"),
        *plans,
        epochs=3,
    )
    history = {name: [*map(tuple, points)] for name, points in result.history.items()}
    return on_host(plain), on_host(average), running.total.cpu(), history
