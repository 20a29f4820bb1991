"""Other libraries' objects that hold an optimizer, a scheduler or a count of steps."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop._torch import compat

T = TypeVar("T")


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that really steps, inside a wrapper of Accelerate's or Fabric's."""
    inner = getattr(optimizer, "optimizer", None)
    is_a_wrapper = isinstance(inner, Optimizer) and not compat.takes_step_hooks(optimizer)
    return inner_optimizer(inner) if inner and is_a_wrapper else optimizer


def inner_scheduler(scheduler: T) -> T | LRScheduler:
    inner = getattr(scheduler, "scheduler", None) if _is_accelerates(type(scheduler)) else None
    return inner if isinstance(inner, LRScheduler) else scheduler


def is_zero_redundancy(optimizer: object) -> bool:
    module = sys.modules.get("torch.distributed.optim")  # It is slow to import.
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


def is_accelerator_type(kind: type) -> bool:
    return _is_accelerates(kind) and hasattr(kind, "accumulate")


def _is_accelerates(kind: type) -> bool:
    return any(str(base.__module__).startswith("accelerate.") for base in kind.__mro__)


@attrs.frozen(eq=False)
class ListedAccelerator:
    """Gives an `Accelerator` the usual two methods. What it has prepared is listed separately."""

    accelerator: Any

    def state_dict(self) -> dict[str, object]:
        scaler = self.accelerator.scaler
        return {
            "step": self.accelerator.step % self.accelerator.gradient_accumulation_steps,
            "sync_gradients": self.accelerator.sync_gradients,
            "scaler": scaler and scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.accelerator.step = state["step"]
        self.accelerator.sync_gradients = state["sync_gradients"]
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])
