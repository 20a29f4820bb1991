"""Telling weights that training has made NaN or infinite from constants that are so on purpose."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fnloop._state.objects import state_dicts
from fnloop._torch import ranks


class NotFiniteError(FloatingPointError):
    """Weights that are not worth saving."""


class _Start(NamedTuple):
    is_parameter: bool
    bad_values: int


class Weights:
    """How many values of each parameter and buffer were not finite when the run began."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self._objects = objects
        self._at_the_start = {
            name: count
            for name, tensor, is_parameter in self._tensors()
            # A trained tensor without a single finite value is no mask.
            if (count := _bad_values(tensor, is_parameter))
            and not (tensor.requires_grad and count == ranks.local_part(tensor).numel())
        }

    def limits(self) -> dict[str, _Start]:
        """What `first_fault` needs, for the tensors that the models have now."""
        return {
            name: _Start(is_parameter, self._at_the_start.get(name, 0))
            for name, _, is_parameter in self._tensors()
        }

    def _tensors(self) -> list[tuple[str, Tensor, bool]]:
        found = []
        for key, model in self._objects.items():
            if isinstance(model, nn.Module):
                parameters = state_dicts.saved_parameters(model)
                for name, tensor in (state_dicts.buffers_of(model) | parameters).items():
                    found.append((f"{key}/{name}", tensor, name in parameters))
        return found


def first_fault(copies: Mapping[str, object], limits: Mapping[str, _Start]) -> str | None:
    """The first tensor with more bad values than at the start. Names are as `model/fc.weight`."""
    for name, (is_parameter, allowed) in limits.items():
        copy = copies.get(name)
        if isinstance(copy, Tensor) and _bad_values(copy, is_parameter) > allowed:
            return name
    return None


def _bad_values(tensor: Tensor, is_parameter: bool) -> int:
    """A buffer may well be infinite, as a best score or an observer's minimum is."""
    with suppress(RuntimeError):  # It may be empty, sparse, or of eight bits.
        own = ranks.local_part(tensor).detach()
        if own.is_floating_point() and not torch.stack(own.aminmax()).isfinite().all():
            return int((~own.isfinite() if is_parameter else own.isnan()).sum())
    return 0
