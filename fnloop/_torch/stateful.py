"""Objects with a `state_dict`, and putting them back exactly as they were."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._torch import compat

T = TypeVar("T")


class Stateful(Protocol):
    """A model, optimizer, scheduler, scaler, or anything else that can give and take its state."""

    def state_dict(self) -> object: ...
    @property
    def load_state_dict(self) -> Callable[..., object]: ...


class Updater:
    """The base of a step that says which objects it updates."""

    __slots__ = ()

    def updated_objects(self) -> list[object]:
        raise NotImplementedError

    def steps_left_out(self) -> int | None:
        """How many of its calls metrics should leave out, or `None` if they never should."""
        raise NotImplementedError


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def require_stateful(value: T, what: str) -> T:
    if not is_stateful(value):
        is_a_state = isinstance(value, dict | type)
        remedy = "Pass the object itself, as in model, not model.state_dict(). " * is_a_state
        remedy += "Give each of several objects its own key. " * isinstance(value, list | tuple)
        raise TypeError(
            f"{what} must have state_dict() and load_state_dict(), got {arguments.shown(value)}. "
            f"{remedy}Keep a tensor in a module, as a parameter or buffer, and plain values in a "
            "fold or in an object with those two methods."
        )
    return value


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def kept_objects(objects: Iterable[Stateful]) -> Iterator[None]:
    """On exit the objects are bit for bit as on entry, gradients and unsaved buffers included."""
    parameters: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for held in {id(each): each for each in objects}.values():
            if isinstance(held, nn.Module):
                parameters |= {id(each): each for each in held.parameters()}
                for module in held.modules():
                    _keep_module(stack, module)
            elif isinstance(held, Optimizer):
                own = {id(each): each for each in parameters_of(held)}
                parameters |= own
                # load_state_dict is avoided, as it casts the state to each parameter's dtype.
                saved = copy.deepcopy((dict(held.state), held.param_groups), dict(own))
                stack.callback(_put_back_optimizer, held, *saved)
            else:
                stack.callback(held.load_state_dict, copy.deepcopy(held.state_dict()))
                if isinstance(held, GradScaler) and held.is_enabled():
                    # An error may leave it between unscaling and stepping.
                    stack.callback(compat.forget_unscaling, held)
        for parameter in parameters.values():
            _keep_values(stack, parameter)
            if parameter.grad is not None:
                _keep_values(stack, parameter.grad)
            stack.callback(setattr, parameter, "grad", parameter.grad)
        yield


def saved_buffers(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Copy the modules' own buffers on their devices. The result puts them back."""
    saved = [
        (module, name, buffer, buffer if buffer is None else buffer.clone())
        for module in modules
        for name, buffer in compat.buffers_of(module).items()
        if buffer is None or buffer.dtype is not torch.bool  # Those are masks, and often large.
    ]

    def put_back() -> None:
        for module, name, buffer, values in saved:
            setattr(module, name, buffer)
            if buffer is not None and values is not None:
                _put_back_values(buffer, values)

    return put_back


def _keep_module(stack: ExitStack, module: nn.Module) -> None:
    stack.callback(setattr, module, "training", module.training)
    for name, buffer in compat.buffers_of(module).items():
        if buffer is not None:
            _keep_values(stack, buffer)
        stack.callback(setattr, module, name, buffer)  # A forward pass may replace it.
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        stack.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))


def _keep_values(stack: ExitStack, tensor: Tensor) -> None:
    # The copy is on the host, so that a trial has as much GPU memory as the real run.
    plain = type(tensor) in (Tensor, nn.Parameter)
    saved = tensor.detach().to("cpu", copy=True) if plain else tensor.detach().clone()
    stack.callback(_put_back_values, tensor, saved)


def _put_back_values(tensor: Tensor, saved: Tensor) -> None:
    with torch.no_grad():
        if tensor.shape != saved.shape:  # Quantisation's observers resize their buffers.
            tensor.resize_(saved.shape)
        tensor.copy_(saved)


def _put_back_optimizer(
    optimizer: Optimizer, state: dict[Tensor, object], groups: list[dict[str, object]]
) -> None:
    optimizer.state.clear()
    optimizer.state.update(state)
    for group, before in zip(optimizer.param_groups, groups, strict=False):
        for key, value in before.items():
            group[key] = group[key].copy_(value) if isinstance(value, Tensor) else value
