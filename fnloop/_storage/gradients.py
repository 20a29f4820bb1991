"""Gradients that no update has used yet, as a step that accumulates by hand leaves them."""

import weakref
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from fnloop._support.ranks import is_sharded
from fnloop._support.stateful import parameters_of


class Unused:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._at_the_update: tuple[Tensor, weakref.ref[Tensor], int] | None = None
        self.close = optimizer.register_step_post_hook(self._note).remove

    def _note(self, optimizer: Optimizer, *called: object) -> None:
        # One gradient stands for all, to keep each update cheap.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._at_the_update = (parameter, weakref.ref(gradient), gradient._version)
                    return

    def copies(self) -> dict[int, Tensor]:
        """By the parameter's place in the optimizer."""
        if self._at_the_update:
            parameter, used, version = self._at_the_update
            gradient = parameter.grad
            if gradient is not None and gradient is used() and gradient._version == version:
                return {}
        return {
            index: parameter.grad.detach().to("cpu", copy=True)
            for index, parameter in enumerate(parameters_of(self._optimizer))
            if parameter.grad is not None and not is_sharded(parameter) and parameter.grad.any()
        }


def restore(optimizer: Optimizer, saved: Mapping[int, Tensor]) -> None:
    for index, parameter in enumerate(parameters_of(optimizer)):
        parameter.grad = saved[index].to(parameter.device) if index in saved else None
