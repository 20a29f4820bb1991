"""What the typing cases share: a typed step, and data that fits it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Output(NamedTuple):
    loss: Tensor
    prediction: Tensor
    target: Tensor


def step(batch: Batch) -> Output:
    return Output(batch[0].sum(), batch[0], batch[1])


def silent_step(batch: Batch) -> None:
    print(batch)


batches: list[Batch] = [(torch.zeros(2, 2), torch.zeros(2))]
words: list[str] = ["not", "batches"]
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
