"""Find a learning rate, look at the gradients for one epoch, and then train without the tools.

Each tool is attached inside an `ExitStack`. When that closes, the loop is as it was before.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fnloop as fl
from fnloop import Events, every, probes, sinks


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


@contextmanager
def silent_units(model: nn.Module) -> Iterator[dict[str, float]]:
    """For each ReLU, the share of its units that pass no gradient for any sample of the batch."""
    shares: dict[str, float] = {}

    def measure(name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        shares[name] = float((output == 0).all(dim=0).float().mean())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, nn.ReLU):
                hooks.enter_context(module.register_forward_hook(partial(measure, name)))
        yield shares


def debugging(model: nn.Module, to: sinks.Sink, when: fl.Filter) -> fl.Plan[object, object]:
    """The hooks are on the model for just the chosen iterations. The others run at full speed."""
    chosen = Events.ITERATION_COMPLETED(when)
    silent = fl.during(when, lambda _: silent_units(model))
    return fl.plan(
        silent,
        fl.on(chosen, lambda m: fl.Publish({"silent": m.resource(silent)}), publishes="silent"),
        fl.log(chosen, to, probes.grads(model), probes.metrics("silent")),
        fl.log_grad_histograms(when, to, model),
    )


def train(model: nn.Module, out: Path, steps: int, epochs: int) -> fl.Result:
    pixels, classes = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(classes))
    data = fl.loader(digits, batch_size=32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    forward = fl.supervised(model, nn.functional.cross_entropy)
    trainer = fl.Loop(fl.train_step(forward, model, optimizer)).using(fl.mean("loss"))

    # The finder puts the weights, the optimizer and the random state back when its run ends.
    with ExitStack() as stack:
        stack.enter_context(trainer.attach(fl.lr_finder(model, optimizer, start=1e-4, steps=steps)))
        sweep = fl.Sweep.of(trainer.run(data, until_stopped=True))
    print(f"Suggested rate: {sweep.suggestion:.3g} ({sweep.reason})")
    figure = Figure()
    sweep.plot(figure.add_subplot())
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "sweep.png")
    sweep.apply(optimizer)

    # One stack holds fnloop's handles and torch's context managers alike.
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(True))
        stack.enter_context(trainer.attach(fl.require_finite()))
        stack.enter_context(trainer.attach(debugging(model, sinks.TensorBoard(out), every(10))))
        first = trainer.run(data, epochs=1)

    saving = fl.checkpoint(out, resume=True)
    return trainer.run(data, saving, epochs=epochs, start=first)


def main() -> fl.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/debug"), help="for all its files")
    parser.add_argument("--steps", type=int, default=200, help="rates to try")
    parser.add_argument("--epochs", type=int, default=10, help="the debugged one included")
    args = parser.parse_args()
    torch.manual_seed(0)
    result = train(network(), args.out, args.steps, args.epochs)
    losses = result.history["loss"]
    print(f"Loss: {losses[0].value:.3f} in the first epoch, {losses[-1].value:.3f} in the last.")
    print(f"See the gradients with: tensorboard --logdir {args.out}")
    return result


if __name__ == "__main__":
    main()
