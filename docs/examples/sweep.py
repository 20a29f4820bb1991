"""One run of a sweep on the digits, in which one sample is corrupt.

for lr in 0.001 0.01 0.1; do python sweep.py --lr $lr --out runs/sweep/lr-$lr; done
fnloop compare runs/sweep/*
"""

import argparse

import torch
from torch import nn

import fnloop as fl
from fnloop import Events, every, sinks
from fnloop.demo import digits


def main() -> fl.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/sweep/lr-0.01", help="for logs and checkpoints")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()

    torch.manual_seed(0)
    train_set, val_set = digits()
    train_set.tensors[0][1234] *= 255  # This image was never scaled.
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    forward = fl.supervised(model, nn.functional.cross_entropy)
    accuracy: fl.Plan[object, fl.Supervised] = fl.mean(
        "accuracy", lambda out: out.prediction.argmax(1) == out.target
    )
    loop = fl.Loop(fl.train_step(forward, model, optimizer)).using(
        fl.mean("loss", per=Events.ITERATION_COMPLETED(every(1))),
        fl.evaluate("val", forward, fl.loader(val_set, 512), accuracy),
        fl.log(Events.ITERATION_COMPLETED, sinks.TensorBoard(args.out)),
        fl.keep_best(args.out, metric="val/accuracy", mode="max"),
        fl.checkpoint(args.out, resume=True, config=args),
    )
    return loop.run(fl.loader(train_set, 32, shuffle=True), epochs=args.epochs)


if __name__ == "__main__":
    main()
