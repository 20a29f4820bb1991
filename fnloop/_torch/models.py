"""What counts as a model in a public signature."""

from collections.abc import Callable
from typing import TypeAlias, cast

from torch import nn

from fnloop import _arguments as arguments

Model: TypeAlias = nn.Module | Callable[..., object]
"""A `torch.nn.Module`. To a type checker, what `torch.compile` makes of one is only a function."""


def module_of(model: object, what: str, example: str) -> nn.Module:
    arguments.instance(model, nn.Module, what, "a torch.nn.Module", example)
    return cast("nn.Module", model)
