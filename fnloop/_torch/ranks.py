"""Talking to the other processes, on gloo groups of our own so that no accelerator waits."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Literal, ParamSpec, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist

from fnloop._torch import compat
from fnloop._torch.nested import map_tensors

P = ParamSpec("P")
T = TypeVar("T")

Sizes: TypeAlias = Callable[[], list[int]]
"""Waits for each rank's size of its batch."""

_alone = ContextVar("fnloop.alone", default=False)
_latest_sizes = ContextVar[tuple[int, Sizes | None]]("fnloop.sizes", default=(0, None))
_groups: dict[str, tuple[object, dist.ProcessGroup]] = {}
"""By purpose: the default group that it was made under, and ours."""


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if _alone.get() or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


class Alone:
    """Inside this, the process acts as if it were the only one."""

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
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def group(purpose: Literal["agreeing", "writing"] = "agreeing") -> dist.ProcessGroup:
    """Made when first needed, which all ranks must do together."""
    held = _groups.get(purpose)
    if held is None or held[0] is not dist.group.WORLD:
        held = _groups[purpose] = (dist.group.WORLD, _new_group(purpose))
    return held[1]


def _new_group(purpose: str) -> dist.ProcessGroup:
    # Writing shards waits for the slowest disk, which says nothing about a rank's health.
    timeout = None if purpose == "writing" else _users_timeout()
    try:
        made: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise RuntimeError(
            "The ranks could not connect over gloo, which fnloop uses beside your own backend. Set "
            "GLOO_SOCKET_IFNAME to a network interface that reaches all machines, as in "
            "GLOO_SOCKET_IFNAME=eth0, and check that every rank runs this loop. "
            f"torch says: {error}"
        ) from error
    return made


def _users_timeout() -> timedelta | None:
    """The timeout that was passed to `init_process_group`, or `None` for gloo's default."""
    timeouts = compat.timeouts_of(cast("dist.ProcessGroup", dist.group.WORLD))
    # NCCL's own default is shorter than gloo's, and the user did not ask for it.
    unasked = dist.constants.default_pg_nccl_timeout if "nccl" in dist.get_backend() else None
    return max((each for each in timeouts if each != unasked), default=None)


def gather(value: T) -> list[T]:
    """Each rank's value, by rank. With several, its tensors arrive on the CPU."""
    if world()[1] == 1:
        return [value]
    group()  # A failure to connect has its own message.
    with _hearing_of_failures():
        return gather_on(group(), map_tensors(_for_the_wire, value))


def _for_the_wire(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)  # A view would take all of its base along.


def gather_on(among: dist.ProcessGroup, value: T) -> list[T]:
    values: list[object] = [None] * among.size()
    dist.all_gather_object(values, value, group=among)
    return cast("list[T]", values)


def exchange(row: Sequence[float]) -> list[list[float]]:
    """Each rank's row of numbers, by rank. Far cheaper than `gather`."""
    return _begin_exchange(row)()


def _begin_exchange(row: Sequence[float]) -> Callable[[], list[list[float]]]:
    mine = torch.tensor(row, dtype=torch.float64, device="cpu")
    rows = mine.new_empty(group().size(), len(row))
    work = dist.all_gather([*rows], mine, group=group(), async_op=True)

    def result() -> list[list[float]]:
        nonlocal work
        if work is not None:
            waiting, work = [work], None  # It would keep the group's connections open.
            with _hearing_of_failures():
                waiting.pop().wait()
        return cast("list[list[float]]", rows.tolist())

    return result


def exchange_sizes(size: int, step: object = None) -> Sizes:
    """Send off this rank's size of its batch. `step` can share the answer, by `sizes_for`."""
    rows = _begin_exchange([size])

    def sizes() -> list[int]:
        return [int(each) for (each,) in rows()]

    return share_sizes(sizes, step)


def share_sizes(sizes: Sizes, step: object) -> Sizes:
    _latest_sizes.set((id(step), sizes))
    return sizes


def sizes_for(step: object) -> Sizes | None:
    """What the loop has just sent off on behalf of this step, if anything."""
    meant_for, sizes = _latest_sizes.get()
    _latest_sizes.set((0, None))
    return sizes if meant_for == id(step) else None


def give_up(error: BaseException) -> None:
    """Leave word of this rank's error and hang up, so that no rank waits for this one."""
    _latest_sizes.set((0, None))
    if "agreeing" in _groups:
        with suppress(RuntimeError, ValueError):  # The store may have gone with its rank.
            told = f"Rank {dist.get_rank()} raised {type(error).__name__}: {error}"
            compat.store_of(group()).compare_set(_failure_key(), "", told[:2000])
    while _groups:
        with suppress(RuntimeError, ValueError, AssertionError):
            dist.destroy_process_group(_groups.popitem()[1][1])


@contextmanager
def _hearing_of_failures() -> Iterator[None]:
    key = _failure_key()
    try:
        yield
    except RuntimeError as error:
        told = (
            "Another rank has died or stopped answering. Look in its output for the cause, then "
            "start all ranks again. If it was only slow, raise init_process_group's timeout."
        )
        with suppress(RuntimeError):
            if compat.store_of(group()).check([key]):
                told = compat.store_of(group()).get(key).decode()
        # Without its traceback, which would keep the group, and so its connections, alive.
        raise RuntimeError(f"This rank cannot go on. {told}") from error.with_traceback(None)


def _failure_key() -> str:
    # torchrun keeps its store when it restarts the ranks.
    return f"fnloop/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
