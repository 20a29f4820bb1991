"""The second half of a training step: clipping, and stepping optimizers and schedulers."""

from collections.abc import Iterable
from typing import Protocol

import attrs
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from fnloop._distributed import collectives
from fnloop._state.objects.stateful import Stateful, parameters_of
from fnloop._torch import ranks


class Scheduler(Stateful, Protocol):
    """One of torch's, or anything else that steps without arguments and has a state."""

    def step(self) -> object: ...


@attrs.define(eq=False, repr=False)
class Update:
    optimizers: tuple[Optimizer, ...]
    schedulers: tuple[Scheduler, ...]
    clip_norm: float | None
    scaler: GradScaler | None
    has_own_parameters: bool = False
    """Whether each rank trains some by itself beside shared ones, so that their norms differ."""
    watchers: int = 0
    """The number of plans that read `norm` and `was_skipped`, which are not free to know."""
    norm: Tensor | None = None
    """The latest total norm of the gradients, before clipping."""
    was_skipped: bool = False

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def make(self, loss: Tensor | None, *, agree: bool) -> bool:
        """Update the weights. Given the loss, first check it and the norm, and say if they pass.

        `agree` says that ranks train together. The check then fails on all if it does on one.
        """
        scaler = self.scaler if self.scaler and self.scaler.is_enabled() else None
        # A scaler refuses an optimizer without gradients.
        scaled = [each for each in self.optimizers if _has_gradients(each)] if scaler else []
        if scaler:
            for optimizer in scaled:
                scaler.unscale_(optimizer)
        # Left to itself, a scaler would skip only the optimizer whose own gradients overflowed.
        checks = loss is not None or len(scaled) > 1
        if checks or self.watchers or self.clip_norm is not None:
            groups = _by_kind(p for each in self.optimizers for p in parameters_of(each))
            norm = _total_norm(groups)
            if self.has_own_parameters and agree:  # The shared weights must be scaled alike.
                norm = norm.new_tensor(collectives.exchange([float(norm)])).max()
            self.norm = norm
            if checks and not _are_finite(norm, loss, agree=agree and loss is not None):
                if scaler and scaled:
                    scaler.update()
                self.zero_grad()
                self.was_skipped = True
                return loss is None
            if self.clip_norm is not None:
                _clip(groups, self.clip_norm, norm)
        self.was_skipped = False
        for optimizer in self.optimizers:
            if not scaled or optimizer not in scaled:
                optimizer.step()
        if scaler and scaled:
            must_know = bool(self.schedulers or self.watchers)
            self.was_skipped = not _scaled_step(scaler, scaled, must_know=must_know)
        for scheduler in () if self.was_skipped else self.schedulers:
            scheduler.step()
        return True


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(each.grad is not None for each in parameters_of(optimizer))


def _are_finite(norm: Tensor, loss: Tensor | None, *, agree: bool) -> bool:
    finite = bool(norm.isfinite()) and (loss is None or bool(loss.isfinite()))
    return all(each for (each,) in collectives.exchange([finite])) if agree else finite


def _by_kind(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Those with gradients. One call cannot mix sparse and dense ones, or several meshes."""
    groups: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
            kind = (gradient.is_sparse, getattr(gradient, "device_mesh", None))
            groups.setdefault(kind, []).append(parameter)
    return [*groups.values()]


def _values(group: list[Tensor]) -> list[Tensor]:
    gradients = [each.grad for each in group if each.grad is not None]
    return [each.values() for each in gradients] if gradients[0].is_sparse else gradients


def _total_norm(groups: list[list[Tensor]]) -> Tensor:
    norms = [ranks.whole(nn.utils.get_total_norm(_values(group))) for group in groups]
    return norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)


def _clip(groups: list[list[Tensor]], most: float, norm: Tensor) -> None:
    for group in groups:
        if group[0].grad is not None and group[0].grad.is_sparse:
            for values in _values(group):
                values.mul_(torch.clamp(most / (norm + 1e-6), max=1.0).to(values.device))
        else:
            nn.utils.clip_grads_with_norm_(group, most, norm)


def _scaled_step(scaler: GradScaler, optimizers: list[Optimizer], *, must_know: bool) -> bool:
    """Step through the scaler, and say whether the update was made."""
    # A fused optimizer skips inside its kernel. Only the scale tells, and reading it waits.
    scale = scaler.get_scale() if must_know and optimizers[0].defaults.get("fused") else None
    updates: list[object] = []
    with optimizers[0].register_step_post_hook(lambda *called: updates.append(called)):
        for optimizer in optimizers:
            scaler.step(optimizer)
    scaler.update()
    return bool(updates) if scale is None else scaler.get_scale() >= scale
