"""Turning published values into named numbers, without waiting for an accelerator."""

import numbers
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fnloop._language.readings import Leaf, NonNumber, Number, Pending, fetch

__all__ = ["NonNumber", "Number", "fetch", "leaves", "pending", "widened"]


def pending(tensor: Tensor) -> Pending:
    """A tensor of one element, as a number that is read later."""
    return Pending(tensor, _to_host)


def _to_host(tensors: list[Tensor]) -> list[float]:
    return torch.stack(tensors).tolist()


def widened(tensor: Tensor) -> Tensor:
    """A detached copy in the widest float type of its device."""
    return tensor.detach().to(torch.float32 if tensor.is_mps else torch.float64, copy=True)


def leaves(name: str, value: object) -> list[tuple[str, Leaf]]:
    """Dicts flatten to `name/key` and 1-D tensors to `name/0`. All else but numbers stays whole.

    A list or tuple of numbers is both flattened and kept whole.
    """
    if type(value) is float or type(value) is NonNumber:
        return [(name, value)]
    if type(value) in (list, tuple) and all(
        map(_is_a_number, items := cast("list[object]", value))
    ):
        return [(name, NonNumber(value)), *leaves(name, dict(enumerate(items)))]
    if isinstance(value, Tensor):
        if value.ndim > 1 or value.is_complex():
            return [(name, NonNumber(value.detach().clone()))]
        if value.ndim == 0:
            return [(name, float(value.item()) if value.is_cpu else pending(widened(value)))]
        if value.is_cpu:
            return _indexed(name, map(float, value.tolist()))
        return _indexed(name, map(pending, widened(value).unbind()))
    if isinstance(value, numbers.Real | np.bool_):
        return [(name, float(value))]
    if isinstance(value, np.ndarray):
        if value.ndim > 1 or value.dtype.kind not in "biuf":
            return [(name, NonNumber(value.copy()))]
        return _indexed(name, map(float, value)) if value.ndim else [(name, float(value))]
    if isinstance(value, Mapping):
        prefix = f"{name}/" if name else ""
        return [leaf for key, item in value.items() for leaf in leaves(f"{prefix}{key}", item)]
    return [(name, NonNumber(value))]


def _is_a_number(value: object) -> bool:
    is_a_scalar = isinstance(value, Tensor) and not value.ndim and not value.is_complex()
    return is_a_scalar or isinstance(value, numbers.Real)


def _indexed(name: str, values: Iterable[Number]) -> list[tuple[str, Leaf]]:
    return [(f"{name}/{index}", value) for index, value in enumerate(values)]
