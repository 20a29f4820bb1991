"""Turning published values into named numbers, without waiting for an accelerator."""

import numbers
from collections import defaultdict
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor


class Pending:
    """A number that stays on its device until somebody reads it."""

    __slots__ = ("held",)

    def __init__(self, tensor: Tensor) -> None:
        self.held: Tensor | float = tensor

    def __float__(self) -> float:
        if isinstance(self.held, Tensor):
            fetch([self])
        return float(self.held)


class Whole(NamedTuple):
    """A value that is not a number, kept as it is."""

    value: object


Number: TypeAlias = float | Pending
Leaf: TypeAlias = Number | Whole


def fetch(values: Iterable[object]) -> None:
    """Bring the pending numbers among `values` to the host, in one transfer for each device."""
    by_device: defaultdict[torch.device, dict[Pending, Tensor]] = defaultdict(dict)
    for value in values:
        if isinstance(value, Pending) and isinstance(value.held, Tensor):
            by_device[value.held.device][value] = value.held
    for waiting in by_device.values():
        for value, number in zip(waiting, torch.stack([*waiting.values()]).tolist(), strict=True):
            value.held = number


def widened(tensor: Tensor) -> Tensor:
    """A detached copy in the widest float type of its device."""
    return tensor.detach().to(torch.float32 if tensor.is_mps else torch.float64, copy=True)


def leaves(name: str, value: object) -> list[tuple[str, Leaf]]:
    """Dicts flatten to `name/key` and 1-D tensors to `name/0`. All else but numbers stays whole."""
    if type(value) is float:
        return [(name, value)]
    if isinstance(value, Tensor):
        if value.ndim > 1 or value.is_complex():
            return [(name, Whole(value.detach().clone()))]
        if value.ndim == 0:
            return [(name, float(value.item()) if value.is_cpu else Pending(widened(value)))]
        if value.is_cpu:
            return _indexed(name, map(float, value.tolist()))
        return _indexed(name, map(Pending, widened(value).unbind()))
    if isinstance(value, numbers.Real | np.bool_):
        return [(name, float(value))]
    if isinstance(value, np.ndarray):
        if value.ndim > 1 or value.dtype.kind not in "biuf":
            return [(name, Whole(value.copy()))]
        return _indexed(name, map(float, value)) if value.ndim else [(name, float(value))]
    if isinstance(value, Mapping):
        prefix = f"{name}/" if name else ""
        return [leaf for key, item in value.items() for leaf in leaves(f"{prefix}{key}", item)]
    return [(name, Whole(value))]


def _indexed(name: str, values: Iterable[Number]) -> list[tuple[str, Leaf]]:
    return [(f"{name}/{index}", value) for index, value in enumerate(values)]


class Numbers(Mapping[str, float]):
    """Named numbers. Reading one that is on a device fetches all of them together."""

    __slots__ = ("_on_the_host", "_values")

    def __init__(self, values: dict[str, Number], *, on_the_host: bool = False) -> None:
        self._values = values
        self._on_the_host = on_the_host

    def items(self) -> ItemsView[str, float]:
        """Direct where it can be, as a log may ask on every iteration."""
        plain: Mapping[str, Any] = self._values
        return plain.items() if self._on_the_host else super().items()

    def __getitem__(self, name: str) -> float:
        value = self._values.get(name)
        if value is None:
            raise KeyError(f"There is no metric {name!r} at this point. There are: {[*self]}.")
        if isinstance(value, Pending) and isinstance(value.held, Tensor):
            fetch(self._values.values())
        return float(value)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))
