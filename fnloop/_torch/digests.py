"""Telling whether two values are alike, without keeping both."""

import ctypes
import functools
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final, cast

import numpy as np
import torch

from fnloop._torch.nested import children
from fnloop._torch.ranks import local_part

SAMPLE: Final = 256
"""A tensor of up to this many values is its own sample."""
_COLUMNS: Final = 509
"""It is odd, or flipping the top bit of every word would leave the rows' sums as they are."""
_FEWEST_ROWS: Final = 16
_PLAIN: Final = (torch.Tensor, torch.nn.Parameter)
_NUMBERS: Final = frozenset({bool, int, float, type(None)})
_SIMPLE = (int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)


def digest(value: object, so_far: int = 0) -> int:
    """A checksum of the numbers, strings and tensors in it, which any process would agree on."""
    if type(value) in _NUMBERS:
        return _framed(value, so_far)
    if isinstance(value, torch.Tensor) and not value.is_meta:
        own = local_part(value).detach().cpu()
        if own.is_nested:
            return digest(own.unbind(), so_far)
        if own.layout != torch.strided:
            own = own.to_sparse().coalesce()
            return digest([own.shape, own.indices(), own.values()], so_far)
        # A lone element counts as contiguous, whatever its stride.
        flat = own.resolve_conj().contiguous().as_strided([own.numel()], [1]).view(torch.uint8)
        return _checksum(flat, _with_the_layout(own, so_far))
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
    return _checksums([[] if sample is None else [sample] for sample in map(sample_of, tensors)])


def digests_of_tensors(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A digest of all of each tensor's values. A large one is reduced on its device first."""
    quick = [*map(_digest_in_place, tensors)]
    if None not in quick:
        return cast("list[int]", quick)
    owns = [local_part(each) for each, done in zip(tensors, quick, strict=True) if done is None]
    sums = _checksums([_reduced(own) if _is_dense(own) else [] for own in owns])
    rest = (
        _with_the_layout(own, total) if _is_dense(own) else _digest_if_readable(own)
        for own, total in zip(owns, sums, strict=True)
    )
    return [next(rest) if done is None else done for done in quick]


def _digest_in_place(tensor: torch.Tensor) -> int | None:
    """The same digest for a small tensor on the CPU, which is read without any copy."""
    with suppress(RuntimeError):  # It is sparse or nested, or has no memory of its own.
        is_small = type(tensor) in _PLAIN and tensor.nbytes < 8 * _COLUMNS * _FEWEST_ROWS
        if is_small and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_quantized:
            is_as_stored = not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
            return _with_the_layout(tensor, _checksum(tensor)) if is_as_stored else None
    return None


def _checksum(tensor: torch.Tensor, so_far: int = 0) -> int:
    """Of a contiguous tensor on the CPU. After `numpy()`, its storage could never be resized."""
    size, storage = tensor.nbytes, tensor.untyped_storage()
    if not size:
        return so_far
    begin = tensor.data_ptr()
    if not 0 < storage.data_ptr() <= begin <= storage.data_ptr() + storage.nbytes() - size:
        raise RuntimeError("The tensor's memory has been freed.")
    return zlib.crc32((ctypes.c_char * size).from_address(begin), so_far)


def _with_the_layout(tensor: torch.Tensor, so_far: int) -> int:
    return zlib.crc32(_layout_text(tensor.dtype, tensor.shape), so_far)


@functools.lru_cache(maxsize=1024)
def _layout_text(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return f"{(dtype, shape)!r};".encode()


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in _PLAIN and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def _digest_if_readable(tensor: torch.Tensor) -> int:
    with suppress(RuntimeError, TypeError, ValueError):  # A subclass may not show its bytes.
        return digest(tensor.int_repr() if tensor.is_quantized else tensor)
    return 0


def _reduced(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its bytes; or, as a matrix of words, the sums of its rows and of its columns.

    Two values that swap places differ in their row or their column, so some sum changes.
    """
    whole = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = whole.as_strided([whole.numel()], [1]).view(torch.uint8)
    rows = flat.shape[0] // (8 * _COLUMNS)
    if rows < _FEWEST_ROWS:
        return [flat]
    flat = flat.clone() if flat.storage_offset() % 8 else flat
    words = flat[: rows * 8 * _COLUMNS].view(torch.int64).view(rows, _COLUMNS)
    sums = (words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8))
    return [*sums, flat[rows * 8 * _COLUMNS :]]


def _checksums(groups: Sequence[Sequence[torch.Tensor]]) -> list[int]:
    """A checksum of each group of byte tensors, with one transfer from each device."""
    by_device: dict[torch.device, list[int]] = {}
    for index, group in enumerate(groups):
        if group:
            by_device.setdefault(group[0].device, []).append(index)
    checksums = [0] * len(groups)
    for indices in by_device.values():
        data = torch.cat([each for index in indices for each in groups[index]]).cpu().numpy().data
        end = 0
        for index in indices:
            begin, end = end, end + sum(each.shape[0] for each in groups[index])
            checksums[index] = zlib.crc32(data[begin:end])
    return checksums


def _framed(value: object, so_far: int) -> int:
    """Each value gets a terminator, or 1 and 11 would read the same as 11 and 1."""
    return zlib.crc32(f"{value!r};".encode(), so_far)
