"""Telling whether two values are alike, without keeping both."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch

from fnloop._torch.nested import children
from fnloop._torch.ranks import local_part

_SIMPLE = (int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)


def digest(value: object, so_far: int = 0) -> int:
    """A checksum of the numbers, strings and tensors in it, which any process would agree on."""
    if isinstance(value, torch.Tensor) and not value.is_meta:
        own = local_part(value).detach().cpu()
        if own.is_nested:
            return digest(own.unbind(), so_far)
        if own.layout != torch.strided:
            own = own.to_sparse().coalesce()
            return digest([own.shape, own.indices(), own.values()], so_far)
        # A lone element counts as contiguous, whatever its stride.
        flat = own.resolve_conj().contiguous().as_strided([own.numel()], [1]).view(torch.uint8)
        return zlib.crc32(flat.numpy().data, _framed((own.dtype, own.shape), so_far))
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return zlib.crc32(value.tobytes(), _framed((value.dtype.str, value.shape), so_far))
    if value is None or isinstance(value, _SIMPLE):
        return _framed(value, so_far)
    inside = value.items() if isinstance(value, Mapping) else (children(value) or {}).values()
    so_far = _framed([len(inside)], so_far)
    for item in inside:
        so_far = digest(item, so_far)
    return so_far


def _framed(value: object, so_far: int) -> int:
    """Each value gets a terminator, or 1 and 11 would read the same as 11 and 1."""
    return zlib.crc32(f"{value!r};".encode(), so_far)
