"""Train a small convolutional net on scikit-learn's handwritten digits."""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

import fnloop as fl
from fnloop import Events, every, probes, sinks


def train(out: Path, epochs: int, seed: int, device: torch.device | str = "cpu") -> fl.Result:
    torch.manual_seed(seed)
    train_set, val_set = digits()
    train_loader = fl.loader(train_set, batch_size=32, shuffle=True, seed=seed)
    val_loader = fl.loader(val_set, batch_size=128)
    model = network().to(device)
    if dist.is_initialized():
        ids = None if torch.device(device).type == "cpu" else [device]
        model = nn.parallel.DistributedDataParallel(model, device_ids=ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.75)

    forward = fl.supervised(model, nn.functional.cross_entropy)
    scores: fl.Plan[object, fl.Supervised] = fl.plan(
        fl.mean("loss"),
        fl.mean("accuracy", lambda out: out.prediction.argmax(1) == out.target),
    )
    trainer = fl.Loop(fl.train_step(forward, model, optimizer)).using(
        scores,
        fl.require_finite(),
        fl.schedule(scheduler, Events.EPOCH_COMPLETED),
        fl.evaluate("val", forward, val_loader, scores, fl.progress(label="val")),
        fl.log(
            Events.ITERATION_COMPLETED(every(10)),
            sinks.TensorBoard(out),
            probes.metrics(),
            probes.optimizer(optimizer),
        ),
        fl.checkpoint(out, resume=True),
        fl.progress("loss", label="train"),
        fl.main_only(fl.on(Events.EPOCH_COMPLETED, print_metrics)),
    )
    return trainer.run(train_loader, epochs=epochs)


def print_metrics(moment: fl.Moment) -> None:
    values = "  ".join(f"{name} {value:.4f}" for name, value in moment.metrics.items())
    tqdm.write(f"epoch {moment.epoch:2}  {values}")  # Unlike print, this keeps the bar whole.


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * 4 * 4, 10),
    )


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,797 images of 8 by 8 pixels, with every fifth held out."""
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError:
        raise SystemExit('The demo needs scikit-learn. In a clone: pip install ".[demo]"') from None
    pixels, classes = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    labels = torch.tensor(classes, dtype=torch.int64)
    held_out = torch.arange(len(labels)) % 5 == 0
    return (
        TensorDataset(images[~held_out], labels[~held_out]),
        TensorDataset(images[held_out], labels[held_out]),
    )


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the accelerator. Under torchrun each rank takes its own GPU."""
    launched = dist.is_torchelastic_launched()
    if name is None and launched:
        name = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    elif name is None:
        found = torch.accelerator.is_available()
        name = str(torch.accelerator.current_accelerator()) if found else "cpu"
    if launched and name == "cuda":
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    return torch.empty(0, device=name).device


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fnloop.demo", description=__doc__)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="folder for logs and checkpoints"
    )
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: the accelerator, if any")
    args = parser.parse_args()
    try:
        device = choose_device(args.device)
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device must be one that torch can use here, such as cpu: {error}")
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written to: {error}")

    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True  # A resumed run then ends with the same weights.
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        result = train(args.out, args.epochs, args.seed, device)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise SystemExit(130) from None
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"Validation accuracy: {result.metrics['val/accuracy']:.2%}, on {device}")
        print(f"See the curves with: tensorboard --logdir {args.out}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
