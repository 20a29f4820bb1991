"""A dict, list, tensor or array in a checkpoint's state."""

from collections import deque
from typing import Any, Final

import attrs
import numpy as np
import torch
from torch import Tensor

from fnloop._state import frames
from fnloop._state.objects.stateful import is_stateful

CONTAINERS: Final = (dict, list, deque, set, Tensor, np.ndarray)


@attrs.frozen(eq=False)
class ListedValue:
    """Gives it the usual two methods. It is restored in place, and so are the tensors in it."""

    value: Any

    def state_dict(self) -> object:
        return _state_of(self.value)

    def load_state_dict(self, state: object) -> None:
        if _restored(self.value, state) is not self.value:
            raise ValueError(
                f"A listed {type(self.value).__name__} cannot take the saved value, which has "
                "another type or shape. Make it as before."
            )


def _state_of(value: Any) -> object:
    if is_stateful(value):
        return value.state_dict()
    if frames.is_frame_type(type(value)):
        return frames.plain(value)
    if type(value) in (list, tuple):
        return type(value)(map(_state_of, value))
    if isinstance(value, dict):
        return {key: _state_of(item) for key, item in value.items()}
    return [*value] if type(value) is deque else value


def _restored(live: Any, saved: Any) -> object:
    """The live value with the saved content, or else the saved value."""
    if is_stateful(live):
        live.load_state_dict(saved)
    elif frames.is_frame_type(type(live)):
        frames.refill(live, saved)
    elif isinstance(live, Tensor) and isinstance(saved, Tensor) and live.shape == saved.shape:
        with torch.no_grad():
            live.copy_(saved)
    elif isinstance(live, np.ndarray) and live.shape == getattr(saved, "shape", None):
        live[...] = saved
    elif isinstance(live, dict) and isinstance(saved, dict):
        items = {key: _restored(live.get(key), item) for key, item in saved.items()}
        live.clear()
        live.update(items)
    elif (
        isinstance(live, list | tuple)
        and isinstance(saved, list | tuple)
        and len(live) == len(saved)
    ):
        # A list that grows may hold views of the data, so only its objects load in place.
        found = [
            _restored(a, b) if is_stateful(a) or _is_whole(a) else b
            for a, b in zip(live, saved, strict=True)
        ]
        if isinstance(live, tuple):
            return tuple(found) if type(live) is tuple else saved
        live[:] = found
    elif isinstance(live, list | deque | set) and isinstance(saved, list | set):
        live.clear()
        live.update(saved) if isinstance(live, set) else live.extend(saved)
    else:
        return saved
    return live


def _is_whole(value: object) -> bool:
    return isinstance(value, Tensor) and value.untyped_storage().nbytes() == value.nbytes
