"""Which rank this process is, and which tensors are spread over several."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from fnloop import _arguments as arguments

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

P = ParamSpec("P")
T = TypeVar("T")

DataParallel: TypeAlias = "DeviceMesh | dist.ProcessGroup"


class _Level(NamedTuple):
    depth: int
    replicas: Replicas | None


_OUTSIDE = _Level(0, None)
_level = ContextVar("fnloop.level", default=_OUTSIDE)
_alone = ContextVar("fnloop.alone", default=False)


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if _alone.get() or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


class Replicas(NamedTuple):
    """The ranks that the data is split over. Any others have the same batches as one of these."""

    members: list[int]
    own: int
    """This rank's index among them."""
    is_a_mesh: bool


def replicas_of(data_parallel: DataParallel) -> Replicas:
    if is_a_mesh := hasattr(data_parallel, "mesh_dim_names"):
        members = cast("DeviceMesh", data_parallel).mesh.flatten().tolist()
    elif dist.is_available() and isinstance(data_parallel, dist.ProcessGroup):
        members = dist.get_process_group_ranks(data_parallel)
    else:
        members = []
    if not (members and dist.get_rank() in members):
        raise TypeError(
            "data_parallel must be a device mesh or process group that includes this rank, got "
            f'{arguments.shown(data_parallel)}. For example: data_parallel=mesh["dp"]'
        )
    return Replicas(members, members.index(dist.get_rank()), is_a_mesh)


def replicas() -> Replicas | None:
    """How the run under way, or one around it, has said that the data is split."""
    return _level.get().replicas if world()[1] > 1 else None


def data_share(replicas: Replicas | None = None) -> tuple[int, int]:
    """Which of how many shares of the data this rank has."""
    replicas = replicas or _level.get().replicas
    return (replicas.own, len(replicas.members)) if replicas and world()[1] > 1 else world()


def of_replicas(by_rank: list[T]) -> list[T]:
    """Of each rank's value, one for each share of the data."""
    replicas = _level.get().replicas
    return [by_rank[n] for n in replicas.members] if replicas and len(by_rank) > 1 else by_rank


def depth() -> int:
    """The number of runs under way in this call stack."""
    return _level.get().depth


class InRun:
    """A context around one run. An inner run inherits the replicas, unless it has its own."""

    def __init__(self, replicas: Replicas | None) -> None:
        self._replicas = replicas

    def __enter__(self) -> None:
        outer = _level.get()
        self._token = _level.set(_Level(outer.depth + 1, self._replicas or outer.replicas))

    def __exit__(self, *error: object) -> None:
        _level.reset(self._token)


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


def whole(tensor: Tensor) -> Tensor:
    """All of a sharded tensor, for which all ranks call this. Any other is returned as it is."""
    if is_sharded(tensor) and tensor.device != (device := device_for_work(tensor)):
        tensor = tensor.to(device)
    return cast("Tensor", getattr(tensor, "full_tensor", lambda: tensor)())


def device_for_work(tensor: Tensor) -> torch.device:
    """Its device. But FSDP's CPU offload keeps shards on the host, and computes on the mesh."""
    if not (tensor.is_cpu and is_sharded(tensor)):
        return tensor.device
    return torch.empty(0, device=cast("Any", tensor).device_mesh.device_type).device
