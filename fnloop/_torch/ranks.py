"""Which rank this process is, and which tensors are spread over several."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch.distributed as dist
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

_alone = ContextVar("fnloop.alone", default=False)


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if _alone.get() or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


class Alone:
    """Inside this context, the process acts as if it were the only one."""

    def __enter__(self) -> None:
        self._token = _alone.set(True)

    def __exit__(self, *error: object) -> None:
        _alone.reset(self._token)


def alone(fn: Callable[P, T]) -> Callable[P, T]:
    def called_alone(*arguments: P.args, **keywords: P.kwargs) -> T:
        with Alone():
            return fn(*arguments, **keywords)

    return called_alone


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a sharded tensor. Any other tensor is returned as it is."""
    own: Tensor = getattr(tensor, "to_local", lambda: tensor)()
    return own
