"""Gradients that no update has used yet, as a step that accumulates by hand leaves them."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from fnloop._state.objects.stateful import parameters_of
from fnloop._torch import compat
from fnloop._torch.ranks import is_sharded, local_part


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
                    version = compat.version_of(gradient)
                    self._at_the_update = (parameter, weakref.ref(gradient), version)
                    return

    def copies(self) -> dict[int, Tensor | None]:
        """Copy this rank's gradients, keyed by the parameter's index in the optimizer.

        `None` is one that is zero or used up. It still counts: optimizers skip a parameter that
        has no gradient, and `zero_grad(set_to_none=False)` leaves each that it finds.
        """
        used, copies = self._are_used(), dict[int, Tensor | None]()
        for index, parameter in enumerate(parameters_of(self._optimizer)):
            if parameter.grad is not None:
                own = local_part(parameter.grad.detach())
                if not used and own.any():
                    copies[index] = own.to("cpu", copy=True)
                elif own.layout == torch.strided:
                    copies[index] = None
        return copies

    def _are_used(self) -> bool:
        if self._at_the_update is None:
            return False
        parameter, used, version = self._at_the_update
        gradient = parameter.grad
        return (
            gradient is not None and gradient is used() and compat.version_of(gradient) == version
        )


def restore(optimizer: Optimizer, saved: Mapping[int, Tensor | None]) -> None:
    for index, parameter in enumerate(parameters_of(optimizer)):
        own = saved.get(index)
        if index not in saved:
            parameter.grad = None
        elif own is not None and not is_sharded(parameter):
            parameter.grad = own.to(parameter.device)
        else:
            parameter.grad = torch.zeros_like(parameter, dtype=compat.gradient_dtype(parameter))
            if own is not None:
                local_part(parameter.grad).copy_(own)
