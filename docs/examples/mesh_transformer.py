"""A small transformer on a 2 by 2 mesh: FSDP2 over tensor parallelism.

    torchrun --nproc-per-node 4 mesh_transformer.py --kill-at 25
    torchrun --nproc-per-node 4 mesh_transformer.py

The first command kills a rank. The second resumes, and ends as an unbroken run does.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention
from torch.utils.data import TensorDataset

import fnloop as fl
from fnloop import Events, at, every

DIGITS, LENGTH, WIDTH, HEAD = 10, 8, 32, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first_norm(x)
        # Each tensor-parallel rank has only its own heads, so their number is left open.
        query, key, value = (
            layer(normed).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        x = x + self.mix(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return torch.add(x, self.down(gelu(self.up(self.second_norm(x)))))


class Sorter(nn.Module):
    """Gives the digits of its input in ascending order."""

    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(DIGITS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, x: Tensor) -> Tensor:
        places = self.places(torch.arange(LENGTH, device=x.device))
        return torch.transpose(self.head(self.blocks(self.digits(x) + places)), 1, 2).clone()


def sharded(model: Sorter, mesh: DeviceMesh) -> Sorter:
    for block in model.blocks:
        columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        rows = {name: RowwiseParallel() for name in ("mix", "down")}
        parallelize_module(block, mesh["tp"], {**columns, **rows})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    return model


def train(args: argparse.Namespace, device: str) -> fl.Result:
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(Sorter().to(device), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, foreach=False)
    train_set, val_set = (
        TensorDataset(x, x.sort().values)
        for x in (torch.randint(DIGITS, (count, LENGTH)) for count in (4096, 256))
    )
    forward = fl.supervised(model, cross_entropy)
    evaluator = fl.Loop(forward).using(
        fl.mean("accuracy", lambda out: out.prediction.argmax(1) == out.target)
    )
    step = fl.train_step(forward, model, optimizer, clip_norm=1.0)
    # The two ranks that share a block's weights get the same batches.
    loop = fl.Loop(step, data_parallel=mesh["dp"]).using(
        fl.smoothed("loss"),
        fl.evaluate("val", evaluator, fl.loader(val_set, 128)),
        fl.checkpoint(
            args.out,
            resume=True,
            when=Events.ITERATION_COMPLETED(every(args.save_every)),
        ),
        fl.progress("loss"),
    )
    if args.kill_at:
        when = Events.ITERATION_COMPLETED(at(args.kill_at))
        loop = loop.using(fl.main_only(fl.on(when, lambda _: os.kill(os.getpid(), signal.SIGKILL))))
    return loop.run(fl.loader(train_set, 32, shuffle=True), iterations=args.iterations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/mesh"), help="for checkpoints")
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=10, metavar="ITERATIONS")
    parser.add_argument("--kill-at", type=int, metavar="ITERATION", help="kill rank 0 there")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= 4 else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    result = train(args, device)
    if dist.get_rank() == 0:
        print(f"{result.metrics['val/accuracy']:.1%} right, after {result.iteration} iterations.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
