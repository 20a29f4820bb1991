"""Train a GAN on scikit-learn's digits, with samples of an averaged generator in TensorBoard.

Stop it with Ctrl-C and run it again: the weights come out as if it had never been stopped.
"""

import argparse
import copy
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import softplus

import fnloop as fl
from fnloop import Events, every, probes, sinks

NOISE, PIXELS = 16, 8 * 8


class Losses(NamedTuple):
    discriminator: Tensor
    generator: Tensor


def network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )


def train(out: Path, iterations: int, sample_every: int) -> fl.Result:
    pixels, _ = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32) / 16
    data = fl.loader(images, batch_size=64, shuffle=True, drop_last=True)

    torch.manual_seed(0)
    generator = nn.Sequential(network(NOISE, PIXELS), nn.Sigmoid())
    discriminator = network(PIXELS, 1)
    average = copy.deepcopy(generator).requires_grad_(False)
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    fixed_noise = torch.randn(64, NOISE)

    def tell_apart(real: Tensor) -> Tensor:
        with torch.no_grad():
            fake = generator(torch.randn(len(real), NOISE))
        return torch.mean(softplus(-discriminator(real)) + softplus(discriminator(fake)))

    def deceive(real: Tensor) -> Tensor:
        fake = generator(torch.randn(len(real), NOISE))
        return torch.mean(softplus(-discriminator(fake)))

    # A step is any function of a batch, so two updates are two calls.
    d_step = fl.train_step(tell_apart, discriminator, d_optimizer)
    g_step = fl.train_step(deceive, generator, g_optimizer)

    def step(real: Tensor) -> Losses:
        return Losses(d_step(real), g_step(real))

    def samples(moment: fl.Moment) -> Tensor:
        return torch.reshape(average(fixed_noise), (-1, 1, 8, 8))

    board = sinks.TensorBoard(out)
    now_and_then = Events.ITERATION_COMPLETED(every(sample_every))
    trainer = fl.Loop(step).using(
        fl.smoothed("loss/discriminator"),
        fl.smoothed("loss/generator"),
        fl.ema(generator, average, decay=0.99),
        fl.log(Events.ITERATION_COMPLETED(every(10)), board),
        fl.log(now_and_then, board, probes.image("samples", samples)),
        # The random state and the position in the data are saved too, without being named.
        fl.checkpoint(
            out,
            {
                "generator": generator,
                "discriminator": discriminator,
                "average": average,
                "g_optimizer": g_optimizer,
                "d_optimizer": d_optimizer,
            },
            resume=True,
            when=now_and_then,
        ),
        fl.progress(),
    )
    return trainer.run(data, iterations=iterations)


def main() -> fl.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gan"), help="logs and checkpoints")
    parser.add_argument("--iterations", type=int, default=5_000)
    parser.add_argument("--sample-every", type=int, default=500, metavar="ITERATIONS")
    args = parser.parse_args()
    result = train(args.out, args.iterations, args.sample_every)
    print(f"See the samples with: tensorboard --logdir {args.out}")
    return result


if __name__ == "__main__":
    main()
