"""Refusing a `train_step` that would not train as its author expects."""

import inspect
import numbers
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, Final, cast

from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fnloop import _arguments as arguments
from fnloop._state import code
from fnloop._state.objects.state_dicts import bare_modules
from fnloop._state.objects.stateful import is_stateful, parameters_of

EXAMPLE: Final = "fl.train_step(forward, model, optimizer, scheduler=scheduler, clip_norm=1.0)"


def refuse_eval_mode(model: nn.Module) -> None:
    """The whole model counts, and a pretrained one inside it that trains. Other parts do not."""
    for path, module in bare_modules(model):
        if path:
            is_loaded = hasattr(type(module), "from_pretrained") and [*module.children()]
            is_left = is_loaded and any(p.requires_grad for p in module.parameters())
        else:
            is_left = not any(each.training for each in module.modules())
        within = _in_trained_parts(module) if is_left and not module.training else ()
        for layer in (each for each in within if not each.training and _depends_on_its_mode(each)):
            raise ValueError(
                f"The model{f'.{path}' * bool(path)} is in eval mode, as from_pretrained() or an "
                f"evaluation leaves it, so its {type(layer).__name__} would not act as in "
                "training. Call model.train() first. If eval mode is meant, pass "
                "allow_eval_mode=True to train_step."
            )


def _in_trained_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all within it, except the parts whose parameters are all frozen."""
    trains = [each.requires_grad for each in module.parameters()]
    if any(trains) or not trains:
        yield module
        for child in module.children():
            yield from _in_trained_parts(child)


def _depends_on_its_mode(module: nn.Module) -> bool:
    """Whether it has running statistics, or dropout at a rate above zero."""
    if vars(module).get("track_running_stats") or isinstance(module, nn.RReLU):
        return True
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    names = code.names_in(forward.__code__).mentioned if isinstance(forward, FunctionType) else ()
    rates = [*_dropout_rates(module)]
    return "training" in names and (any(rates) if rates else "drop" in " ".join(names).lower())


def _dropout_rates(module: nn.Module) -> Iterator[object]:
    is_dropout = "drop" in type(module).__name__.lower()
    for name, value in [*vars(module).items(), *module.named_children()]:
        if "drop" in name or (is_dropout and name == "p"):
            rate = getattr(value, "p", value)
            yield from [rate] if isinstance(rate, numbers.Real) else ()


class GradientCheck:
    """Follows each optimizer until one of its parameters has had a gradient."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self.waiting = [*optimizers]
        self._has_looked = False

    def look(self) -> None:
        """A parameter of the model may be on a branch that only later batches take."""
        self.waiting = [o for o in self.waiting if all(p.grad is None for p in parameters_of(o))]
        if self.waiting and not self._has_looked:
            own = {id(p): p for p in self._model.parameters()}
            is_bypassed = all(p.grad is None for p in own.values())
            for optimizer in self.waiting:
                is_foreign = own.keys().isdisjoint(map(id, parameters_of(optimizer)))
                if is_foreign or (is_bypassed and _has_trainable(optimizer)):
                    raise _no_gradient(optimizer)
        self._has_looked = True

    def at_the_end(self) -> None:
        for optimizer in self.waiting if self._has_looked else ():
            if _has_trainable(optimizer):
                raise _no_gradient(optimizer)


def _has_trainable(optimizer: Optimizer) -> bool:
    return any(each.requires_grad for each in parameters_of(optimizer))


def _no_gradient(optimizer: Optimizer) -> ValueError:
    return ValueError(
        f"The loss gave none of the {type(optimizer).__name__}'s parameters a gradient, so they "
        "do not train. If the model was copied or a part of it replaced, build the forward "
        "function and the optimizer from the same model afterwards. Parameters that are not meant "
        "to train yet need requires_grad_(False)."
    )


def require_optimizer(optimizer: Optimizer, model: nn.Module, example: str) -> None:
    arguments.instance(optimizer, Optimizer, "The optimizer", "a torch optimizer", example)
    if set(map(id, model.parameters())).isdisjoint(map(id, parameters_of(optimizer))):
        raise ValueError(
            "The optimizer holds none of the model's parameters, so nothing would train. Build it "
            "from model.parameters(), after the model is made and sharded."
        )


def require_optimizers(optimizers: Sequence[Optimizer], model: nn.Module) -> None:
    for optimizer in optimizers or [cast("Optimizer", optimizers)]:
        require_optimizer(optimizer, model, EXAMPLE)
        if isinstance(optimizer, LBFGS):
            raise TypeError(
                "LBFGS needs a closure. Write its step by hand, and pass that to fl.Loop."
            )
    held = [{*map(id, parameters_of(each))} for each in optimizers]
    if sum(map(len, held)) > len(set().union(*held)):
        raise ValueError("Two of the optimizers hold the same parameter. Give each to just one.")


def require_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> None:
    steps = is_stateful(scheduler) and callable(getattr(scheduler, "step", None))
    if not steps or isinstance(scheduler, Optimizer):
        raise TypeError(
            "scheduler must be a torch scheduler, or have step(), state_dict() and "
            f"load_state_dict(), got {arguments.shown(scheduler)}. For example: {EXAMPLE}"
        )
    if isinstance(getattr(scheduler, "scheduler", scheduler), ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau steps on a metric, not with each update. Add it to the plan: "
            'fl.schedule(scheduler, Events.EPOCH_COMPLETED, metric="val/loss").'
        )
    by_hand = (
        "fl.on(Events.EPOCH_COMPLETED, lambda m: scheduler.step(m.epoch), updates=[scheduler])"
    )
    arguments.function(scheduler.step, "The scheduler's step", (), by_hand)
    # A wrapper, such as Accelerate's, shares its groups with the optimizer inside.
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    if groups is not None and not any(groups is each.param_groups for each in optimizers):
        raise ValueError("The scheduler belongs to another optimizer. Build it from this one.")
