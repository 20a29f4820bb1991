"""Telling whether two values are alike, without keeping both."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from fnloop._support.nested import field_names


def digest(value: object, so_far: int = 0) -> int:
    """A checksum of the numbers, strings and tensors in it, which any process would agree on."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        own = getattr(value, "to_local", lambda: value)().detach().cpu().contiguous()
        return zlib.crc32(own.view(-1).view(torch.uint8).numpy().data, so_far)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return zlib.crc32(value.tobytes(), so_far)
    if isinstance(value, bool | int | float | str | bytes | np.generic):
        return zlib.crc32(repr(value).encode(), so_far)
    inside: Iterable[object] = [getattr(value, name) for name in field_names(value)]
    if isinstance(value, Mapping | tuple | list):
        inside = value.items() if isinstance(value, Mapping) else value
    for item in inside:
        so_far = digest(item, so_far)
    return so_far
