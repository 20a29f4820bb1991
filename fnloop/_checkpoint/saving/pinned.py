"""Buffers in pinned memory, without the waste of allocating each by itself."""

from collections.abc import Callable
from typing import Final

import torch
from torch import Tensor

_ALIGNMENT: Final = 64
_SMALLEST_BLOCK: Final = 2**20


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Blocks:
    """torch rounds each pinned allocation up to a power of two, so buffers share such blocks."""

    def __init__(self, allocate: Callable[[int], Tensor] = _pinned) -> None:
        self._allocate = allocate
        self._free: list[Tensor] = []
        """The unused end of each block."""
        self._total = 0

    def empty_like(self, tensor: Tensor) -> Tensor:
        """It has a storage of its own, so that a file holds no more than its values."""
        layout = torch.empty_like(tensor, device="meta")
        if not (size := layout.nbytes):
            return torch.empty_like(tensor, device="cpu")
        fitting = [n for n, free in enumerate(self._free) if len(free) >= size]
        if not fitting:
            wanted = max(size, self._total // 8, _SMALLEST_BLOCK)
            self._free.append(self._allocate(1 << (wanted - 1).bit_length()))
            self._total += len(self._free[-1])
        index = min(fitting, key=lambda n: len(self._free[n]), default=-1)
        free = self._free[index]
        self._free[index] = free[size + -size % _ALIGNMENT :]
        own = torch.frombuffer(free[:size].numpy(), dtype=torch.uint8)
        return own.view(tensor.dtype).as_strided(layout.shape, layout.stride())
