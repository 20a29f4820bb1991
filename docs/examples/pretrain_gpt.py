"""Pre-train a small GPT on a file of tokens, and move the run to another number of ranks.

    torchrun --nproc-per-node 2 pretrain_gpt.py --kill-at 25
    python pretrain_gpt.py --batch-size 16

The first command kills a rank. The second resumes on one process with larger batches. Each update
has the same samples, so it ends as an unbroken run does, up to rounding.
"""

import argparse
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import fnloop as fl
from fnloop import Events, at, every

VOCABULARY, CONTEXT, WIDTH = 256, 64, 64


class Windows:
    """Each stretch of the file's tokens, with the tokens that follow them."""

    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, dtype=np.uint16, mode="r")

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = torch.tensor(self.tokens[index * CONTEXT :][: CONTEXT + 1].astype(np.int64))
        return window[:-1], window[1:]


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return torch.transpose(self.head(x), 1, 2)


def token_file(folder: Path) -> Path:
    """Python's help topics, with a token for each byte."""
    path, own = folder / "tokens.bin", folder / f"tokens-{os.getpid()}.bin"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.uint16).tofile(own)
        own.replace(path)
    return path


def train(args: argparse.Namespace, device: str) -> fl.Result:
    torch.manual_seed(0)
    model: nn.Module = GPT().to(device)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=args.iterations)
    windows = Windows(args.tokens or token_file(args.out))
    data = fl.loader(windows, args.batch_size, shuffle=True, global_batch_size=32)
    forward = fl.supervised(model, cross_entropy)
    step = fl.train_step(
        forward, model, optimizer, scheduler=schedule, clip_norm=1.0, micro_batch="auto"
    )
    stretch = Events.ITERATION_COMPLETED(every(10))
    loop = fl.Loop(step).using(
        fl.mean("loss", per=stretch),
        fl.checkpoint(args.out, resume=True, when=stretch),
        fl.progress("loss"),
    )
    if args.kill_at:
        when = Events.ITERATION_COMPLETED(at(args.kill_at))
        loop = loop.using(fl.main_only(fl.on(when, lambda _: os.kill(os.getpid(), signal.SIGKILL))))
    return loop.run(data, iterations=args.iterations)


def main() -> fl.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/pretrain"), help="for checkpoints")
    parser.add_argument("--tokens", type=Path, help="a file of uint16 tokens below 256")
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
    parser.add_argument("--kill-at", type=int, metavar="ITERATION", help="kill rank 0 there")
    args = parser.parse_args()
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if has_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if has_gpus else "gloo")
    result = train(args, "cuda" if has_gpus else "cpu")
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"The loss is {result.metrics['loss']:.4f}, after {result.iteration} iterations.")
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


if __name__ == "__main__":
    main()
