"""Metrics that are plain functions of all of an epoch's items, such as scikit-learn's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._language.plan import Plan
from fnloop._metrics.collect import collecting


def of_all_items(
    name: str, function: Callable[..., object], select: Callable[[object, object], object]
) -> Plan[Any, Any]:
    def checked(batch: object, output: object) -> object:
        if not isinstance(inputs := select(batch, output), tuple):
            raise TypeError(
                f"The function of {name!r} must return a tuple of {arguments.label_of(function)}'s "
                f"arguments, got {arguments.shown(inputs)}. For example: "
                "lambda out: (out.target, out.prediction.argmax(1))"
            )
        return inputs

    def computed(items: list[Any]) -> object:
        inputs = [_joined(name, column) for column in zip(*items, strict=True)]
        try:
            return function(*inputs)
        except Exception as error:
            if any(isinstance(each, Tensor) for each in inputs):
                error.add_note(
                    f"fnloop: {arguments.label_of(function)} was given tensors on the CPU. If it "
                    "expects NumPy arrays, begin it with np.asarray on each."
                )
            raise

    return collecting(name, checked, computed)


def _joined(name: str, values: Sequence[Any]) -> object:
    if not isinstance(values[0], Tensor | np.ndarray):
        return [
            item for each in values for item in (each if isinstance(each, list | tuple) else [each])
        ]
    if len(shapes := {tuple(each.shape[1:]) for each in values}) > 1:
        raise ValueError(
            f"The batches' values for {name!r} cannot be joined, as their rows have the shapes "
            f"{sorted(shapes)[:3]}. Flatten them, as in labels[labels != -100], or give lists."
        )
    if isinstance(values[0], np.ndarray):
        return np.concatenate([*map(np.atleast_1d, values)])
    joined = torch.cat([*map(torch.atleast_1d, values)])
    return joined.float() if joined.dtype is torch.bfloat16 else joined  # NumPy has no such type.
