"""Cheap measures of the trained weights and the optimizers' state, on this rank."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop._state.objects.stateful import parameters_of
from fnloop._state.objects.wrapped import inner_optimizer
from fnloop._torch import compat, ranks

_SQUARED_GRADIENTS = ("exp_avg_sq", "square_avg", "sum")


def norm_of(optimizers: Sequence[Optimizer], masks: set[int]) -> float:
    """`masks` has the ids of the parameters that are infinite on purpose."""
    trained = (p for each in optimizers for p in parameters_of(each) if p.requires_grad)
    return _norm(each for each in trained if id(each) not in masks)


def variances_of(layers: Sequence[nn.Module]) -> float:
    found = (compat.buffers_of(each).get("running_var") for each in layers)
    return _norm(each for each in found if each is not None)


def masks_in(optimizers: Sequence[Optimizer]) -> set[int]:
    parameters = [p for each in optimizers for p in parameters_of(each)]
    if math.isfinite(_norm(parameters)):
        return set()
    return {id(each) for each in parameters if not math.isfinite(_norm([each]))}


def squared_gradients_of(optimizers: Sequence[Optimizer]) -> float:
    """Adam and its kin divide by these. One huge gradient stalls them for thousands of steps."""
    states = (state for each in optimizers for state in inner_optimizer(each).state.values())
    found = (s.get(key) for s in states if isinstance(s, dict) for key in _SQUARED_GRADIENTS)
    return _norm(each for each in found if isinstance(each, Tensor))


def _norm(tensors: Iterable[Tensor]) -> float:
    """It takes one transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point():
            own = ranks.local_part(tensor)
            if own.layout == torch.strided:
                groups.setdefault((own.device, own.dtype), []).append(own)
    with torch.no_grad():
        norms = (
            torch.stack([*compat.norms(group, torch.promote_types(dtype, torch.float32))]).tolist()
            for (_, dtype), group in groups.items()
        )
        return math.hypot(*(each for group in norms for each in group))
