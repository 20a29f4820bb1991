"""Copying many small tensors into a few large ones, as a file's cost is mostly per storage."""

from collections.abc import Iterator
from typing import Final

import torch
from torch import Tensor

from fnloop._checkpoint.format import codec
from fnloop._state.kinds import ATOMS

_MOST_UNPACKED: Final = 256
_LARGEST_PACKED: Final = 2**14
_BLOCK: Final = 2**17
"""Its bytes. The unused end of the last block is in the file too."""


class Packing:
    """A `Keep` whose copies are views. To `torch.load` they are ordinary tensors."""

    def __init__(self, otherwise: codec.Keep = codec.copied) -> None:
        self._otherwise, self._seen = otherwise, 0
        self._free: dict[torch.dtype, tuple[Tensor, int]] = {}
        self._copies: dict[int, tuple[object, Tensor]] = {}

    def __call__(self, tensor: Tensor, path: codec.Path) -> object:
        if id(tensor) in self._copies:
            return self._copies[id(tensor)][0]
        is_small = _is_plain(tensor) and 0 < tensor.nbytes <= _LARGEST_PACKED
        self._seen += is_small
        if not is_small:
            return self._otherwise(tensor, path)
        is_one_of_many = self._seen > _MOST_UNPACKED
        copy = self._packed(tensor) if is_one_of_many else self._otherwise(tensor, path)
        self._copies[id(tensor)] = (copy, tensor)  # The source keeps its id from being reused.
        return copy

    def _packed(self, tensor: Tensor) -> Tensor:
        kind, count = tensor.dtype, tensor.numel()
        block, used = self._free.get(kind) or (None, 0)
        if block is None or used + count > _BLOCK // kind.itemsize:
            block, used = torch.zeros(_BLOCK // kind.itemsize, dtype=kind, device="cpu"), 0
        self._free[kind] = (block, used + count)
        view = block.as_strided(tensor.shape, tensor.stride(), used)
        return view.copy_(tensor.detach() if tensor.requires_grad else tensor)


def packed_in(plain: object) -> Iterator[Tensor]:
    """The views of blocks in a file's data."""
    if isinstance(plain, Tensor):
        is_small = _is_plain(plain) and plain.nbytes <= _LARGEST_PACKED
        yield from [plain] * (is_small and plain.untyped_storage().nbytes() == _BLOCK)
    elif isinstance(plain, dict | list | tuple):
        items = plain.values() if isinstance(plain, dict) else plain
        for each in () if ATOMS.issuperset(map(type, items)) else items:
            yield from packed_in(each)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) is Tensor and tensor.is_cpu and is_dense and tensor.is_contiguous()
