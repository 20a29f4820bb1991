"""What keeping two ranks in step adds to a DDP step of about 10 ms."""

import torch
from benchmarks.measuring import in_turns, median, ratio, report, timed
from distributed.cluster import Cluster
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import fnloop as fl

STEPS = 400


def on_a_rank():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 10))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    def bare(data):
        for batch in data:
            step(batch)

    def batches(size):
        return [(torch.randn(size, 64), torch.randint(10, (size,)))] * STEPS

    size = 1000
    for _ in range(4):  # Towards 10 ms on this machine.
        seconds = torch.tensor(timed(lambda size=size: bare(batches(size)[:20])) / 20)
        torch.distributed.broadcast(seconds, 0)
        size = round(size * 0.010 / seconds.item())
    data = batches(size)
    shipped = fl.Loop(fl.train_step(fl.supervised(model, cross_entropy), model, optimizer))
    repeated = (each[:1].expand(2 * size * STEPS, *each.shape[1:]) for each in data[0])
    loader = fl.loader(TensorDataset(*repeated), size)
    loss = fl.mean("loss", lambda out: out.loss)
    log = fl.log(fl.Events.ITERATION_COMPLETED, fl.sinks.Memory(), fl.probes.metrics())
    return in_turns(
        15,
        bare=lambda: lambda: bare(data),
        agreeing=lambda: lambda: fl.Loop(step).run(data),
        weighing=lambda: lambda: shipped.run(data, loss),
        loading=lambda: lambda: bare(loader),
        knowing=lambda: lambda: shipped.run(loader, loss),
        logging=lambda: lambda: shipped.run(loader, loss, log),
    )


def main():
    cluster = Cluster(2, seconds=900)
    try:
        seconds = cluster(on_a_rank)[0]
    finally:
        cluster.close()
    step = f"to {median(seconds['bare']) / STEPS * 1e3:.1f} ms"
    report("Agreement of two ranks", f"{ratio(seconds, 'agreeing', 'bare') - 1:+.1%} {step}")
    report("  with train_step and a mean", f"{ratio(seconds, 'weighing', 'bare') - 1:+.1%} {step}")
    report("  the same, both on fl.loader", f"{ratio(seconds, 'knowing', 'loading') - 1:+.1%}")
    report(
        "  and with the mean logged on every step",
        f"{ratio(seconds, 'logging', 'loading') - 1:+.1%}",
    )
