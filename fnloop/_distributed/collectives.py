"""Collectives on fnloop's own gloo groups, so that the host never waits for an accelerator."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Final, Literal, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist

from fnloop._torch import compat, ranks
from fnloop._torch.nested import map_tensors

T = TypeVar("T")

Sizes: TypeAlias = Callable[[], list[int]]
"""Waits for each rank's size of its batch."""

_CANNOT_GO_ON: Final = "This rank cannot go on."
_NO_ANSWER: Final = (
    "A rank has died or stopped answering. Look in its output for the cause, then start all ranks "
    "again. If it was only slow, raise init_process_group's timeout."
)

_groups: dict[str, tuple[object, dist.ProcessGroup]] = {}
"""For each purpose, torch's default group and the group that fnloop made under it."""


def group(purpose: Literal["agreeing", "writing"] = "agreeing") -> dist.ProcessGroup:
    """The group for a purpose. It is made when first needed, which all ranks must do together."""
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
    if ranks.world()[1] == 1:
        return [value]
    group()  # A failure to connect has its own message.
    with _with_other_ranks_errors():
        return gather_on(group(), map_tensors(_host_copy, value))


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)  # A view would take all of its base along.


def gather_on(among: dist.ProcessGroup, value: T) -> list[T]:
    values: list[object] = [None] * among.size()
    dist.all_gather_object(values, value, group=among)
    return cast("list[T]", values)


def exchange(row: Sequence[float]) -> list[list[float]]:
    """All-gather a row of numbers, by rank. This is far cheaper than `gather`."""
    return _begin_exchange(row)()


def _begin_exchange(row: Sequence[float]) -> Callable[[], list[list[float]]]:
    mine = torch.tensor(row, dtype=torch.float64, device="cpu")
    rows = mine.new_empty(group().size(), len(row))
    work = dist.all_gather([*rows], mine, group=group(), async_op=True)

    def result() -> list[list[float]]:
        nonlocal work
        if work is not None:
            waiting, work = [work], None  # A finished work would keep the connections open.
            with _with_other_ranks_errors():
                waiting.pop().wait()
        return cast("list[list[float]]", rows.tolist())

    return result


def exchange_sizes(size: int) -> Sizes:
    """Begin to all-gather this rank's batch size, without waiting for the others'."""
    rows = _begin_exchange([size])
    return lambda: [int(each) for (each,) in rows()]


def abort(error: BaseException) -> None:
    """Store this rank's error for the others, and close the groups so that none of them waits."""
    if "agreeing" in _groups:
        with suppress(RuntimeError, ValueError):  # The store may have gone with its rank.
            told = f"Rank {dist.get_rank()} raised {type(error).__name__}: {error}"
            if str(error) == f"{_CANNOT_GO_ON} {_NO_ANSWER}":
                told = f"Rank {dist.get_rank()} gave up waiting. {_NO_ANSWER}"
            compat.store_of(group()).compare_set(_failure_key(), "", told[:2000])
    while _groups:
        with suppress(RuntimeError, ValueError, AssertionError):
            compat.destroy_group(_groups.popitem()[1][1])


@contextmanager
def _with_other_ranks_errors() -> Iterator[None]:
    key = _failure_key()
    try:
        yield
    except RuntimeError as error:
        told = _NO_ANSWER
        with suppress(RuntimeError):
            if compat.store_of(group()).check([key]):
                told = compat.store_of(group()).get(key).decode()
        # The cause's traceback is dropped, as it would keep the group's connections open.
        raise RuntimeError(f"{_CANNOT_GO_ON} {told}") from error.with_traceback(None)


def _failure_key() -> str:
    # torchrun keeps its store when it restarts the ranks.
    return f"fnloop/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
