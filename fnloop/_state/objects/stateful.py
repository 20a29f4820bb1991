"""Objects with a `state_dict`."""

from collections.abc import Callable, Iterable
from typing import Any, Final, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._torch import compat

T = TypeVar("T")

SHARES: Final = "shares"
"""A scope's state has this key if it covers only one rank's share of the data. On other ranks it
is loaded with a list there, of the states that this rank takes over."""


class Stateful(Protocol):
    """A model, optimizer, scheduler, scaler, or anything else that can give and take its state."""

    def state_dict(self) -> object: ...
    @property
    def load_state_dict(self) -> Callable[..., object]: ...


class Reducer(Protocol):
    """Gives what a step should keep of an output, until the iteration's last one has come."""

    def of_a_batch(self, group: Any, index: int, output: Any) -> Any: ...
    def of_a_piece(self, piece: Any, pieces: int, output: Any) -> Any: ...


class Updater:
    """The base of a step that may skip an update."""

    reducer: Reducer | None = None
    """A run sets it."""

    def forward(self, batch: Any) -> object:
        """The output for a batch, without an update."""
        raise NotImplementedError

    def at_the_end(self) -> None:
        """Raise if a whole run has shown a mistake."""

    def steps_left_out(self) -> int | None:
        """How many of its calls metrics should leave out, or `None` if they never should."""
        raise NotImplementedError


class Host:
    """The base of a scope's value of fnloop's that runs a user's handlers."""

    def hosted(self) -> tuple[list[object], list[object]]:
        """Those handlers, and the objects that its own `state_dict` covers."""
        raise NotImplementedError


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def require_stateful(value: T, what: str) -> T:
    if not is_stateful(value):
        remedy = "Pass the object itself, as in model, not model.state_dict(). " * isinstance(
            value, dict | type
        )
        raise TypeError(
            f"{what} must have state_dict() and load_state_dict(), got {arguments.shown(value)}. "
            f"{remedy}A dict, list, tensor or array may be listed too. A plain value need not be."
        )
    return value


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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


def _put_back_values(tensor: Tensor, saved: Tensor) -> None:
    with torch.no_grad():
        if tensor.shape != saved.shape:  # Quantisation's observers resize their buffers.
            tensor.resize_(saved.shape)
        tensor.copy_(saved)
