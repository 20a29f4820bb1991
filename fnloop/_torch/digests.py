"""Telling whether two values are alike, without keeping both."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

import numpy as np
import torch

from fnloop._torch.nested import children
from fnloop._torch.ranks import local_part

SAMPLE: Final = 256
"""A tensor of up to this many values is its own sample."""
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


def sample_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The bytes of evenly spaced values, on the tensor's device; or `None` if it has none."""
    # Sparse, lazy and quantised tensors, and many subclasses, each refuse in their own way.
    with suppress(RuntimeError, TypeError, ValueError):
        own = local_part(tensor).detach()
        if own.untyped_storage().nbytes() and not (own.is_meta or own.is_quantized):
            step = 1 if own.numel() <= SAMPLE else own.numel() // SAMPLE | 1
            if own.is_contiguous():
                values = own.view(-1)[::step]
            else:
                values = own.take(torch.arange(0, own.numel(), step, device=own.device))
            return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return None


def digests_of_samples(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A digest of each tensor's sample, with one transfer from each device."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, sample in enumerate(map(sample_of, tensors)):
        if sample is not None:
            by_device.setdefault(sample.device, {})[index] = sample
    digests = [0] * len(tensors)
    for samples in by_device.values():
        joined = torch.cat([*samples.values()]).cpu()
        on_the_host = torch.split(joined, [*map(len, samples.values())])
        for index, sample in zip(samples, on_the_host, strict=True):
            digests[index] = zlib.crc32(sample.numpy().data)
    return digests


def _framed(value: object, so_far: int) -> int:
    """Each value gets a terminator, or 1 and 11 would read the same as 11 and 1."""
    return zlib.crc32(f"{value!r};".encode(), so_far)
