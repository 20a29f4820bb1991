"""Train through a loss spike and two NaN batches, by rolling back and skipping them.

It trains three times: on clean data, on bad data with `fl.recover()`, and on bad data without it.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fnloop as fl
from fnloop import Events, every
from fnloop.demo import digits

BAD = {150: 3000.0, 300: math.nan, 301: math.nan}
"""For each bad batch's number in the run, the factor that its pixels are wrong by."""


class Batches:
    """The digits in batches, as from a pipeline that now and then delivers a broken one."""

    def __init__(self, bad: dict[int, float]) -> None:
        self.source = fl.loader(digits()[0], 32, shuffle=True, seed=0)
        self.bad = bad
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for number, (x, y) in enumerate(self.source, self.epoch * len(self) + 1):
            yield x * self.bad.get(number, 1), y


def train(folder: Path, epochs: int, bad: dict[int, float], *, recovers: bool) -> fl.Result:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    forward = fl.supervised(model, nn.functional.cross_entropy)
    evaluator = fl.Loop(forward).using(
        fl.mean("accuracy", lambda out: out.prediction.argmax(1) == out.target)
    )
    often = Events.ITERATION_COMPLETED(every(20)) | Events.COMPLETED
    loop = fl.Loop(fl.train_step(forward, model, optimizer)).using(
        fl.evaluate("val", evaluator, fl.loader(digits()[1], 512), when=often),
    )
    if recovers:  # With a checkpoint alone, the run would raise once its weights are NaN.
        loop = loop.using(fl.checkpoint(folder, resume=True), fl.recover())
    return loop.run(Batches(bad), epochs=epochs)


def main() -> dict[str, fl.Result]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/recover"), help="for all its files")
    parser.add_argument("--epochs", type=int, default=12)
    args = parser.parse_args()
    results = {
        "clean data": train(args.out / "clean", args.epochs, {}, recovers=False),
        "with recover": train(args.out / "recovered", args.epochs, BAD, recovers=True),
        "without recover": train(args.out / "ruined", args.epochs, BAD, recovers=False),
    }
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="iteration", ylabel="validation accuracy")
    for (name, result), style in zip(results.items(), ["-", "--", ":"], strict=True):
        points = result.history["val/accuracy"]
        axes.plot([p.iteration for p in points], [p.value for p in points], style, label=name)
        print(f"{name}: {points[-1].value:.2%}, skipping the batches {[*result.skipped]}")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "curves.png")
    return results


if __name__ == "__main__":
    main()
