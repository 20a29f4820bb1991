"""Collectives on fnloop's own gloo groups, so that the host never waits for an accelerator."""

from __future__ import annotations

import atexit
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Final, Literal, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist

from fnloop._process import background
from fnloop._torch import compat, ranks
from fnloop._torch.nested import map_tensors
from fnloop._torch.outputs import Amount

T = TypeVar("T")

Sizes: TypeAlias = Callable[[], list[int]]
"""Waits for the batch size of each rank that the data is split over."""

_CANNOT_GO_ON: Final = "This rank cannot go on."
_ONLY_SOME: Final = (
    "If only some ranks run a loop, as under `if moment.rank == 0:`, put its handler in "
    "fl.main_only(...), or build it with fl.Loop(step, distributed=False)."
)
LOST_CONTACT: Final = (
    "A rank has died or stopped answering, or the network to it is down. Look in its output for "
    "the cause, then start all again. If it was only slow, raise init_process_group's timeout."
)
_FIRST_FAILURE: Final = "fnloop: before this, another rank failed. "
_NO_ANSWER: Final = f"{LOST_CONTACT} {_ONLY_SOME}"
_SECONDS_FOR_THE_STORE: Final = 3
_WIDTH: Final = 16
"""All rows are padded to this, as gloo ends the process if their sizes differ."""
_GATHER: Final = -1
_BROADCAST: Final = -2
_LOST: Final = -3

_groups: dict[str, tuple[object, dist.ProcessGroup]] = {}
"""For each purpose, torch's default group and the group that fnloop made under it."""


class BatchLostError(RuntimeError):
    """Another rank has lost its batch, as a signal has killed its loader's workers."""


def group(purpose: Literal["agreeing", "writing"] = "agreeing") -> dist.ProcessGroup:
    """The group for a purpose. It is made when first needed, which all ranks must do together."""
    held = _groups.get(purpose)
    if held is None or held[0] is not dist.group.WORLD:
        held = _groups[purpose] = (dist.group.WORLD, _new_group(purpose))
        atexit.register(_close_groups, os.getpid())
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
    if (
        int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
        and "TORCH_GLOO_LAZY_INIT" not in os.environ
    ):
        # torchrun keeps its store over a restart, and new ranks would read old addresses.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=made)
        if dist.get_rank() == 0:
            compat.delete_gloo_addresses()
        dist.all_reduce(torch.zeros(1, device="cpu"), group=made)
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
    own = pickle.dumps(map_tensors(_host_copy, value))
    lengths = [int(length) for (length,) in _begin_exchange([len(own)], _GATHER)()]
    rows = torch.empty(len(lengths), max(lengths), dtype=torch.uint8, device="cpu")
    padded = torch.frombuffer(bytearray(own.ljust(max(lengths))), dtype=torch.uint8)
    with _with_other_ranks_errors():
        dist.all_gather([*rows], padded, group=group())
    return [pickle.loads(row.numpy().data) for row in rows]


def broadcast(block: bytes) -> bytes:
    """Rank 0's bytes."""
    if not (length := int(_begin_exchange([len(block)], _BROADCAST)()[0][0])):
        return b""
    buffer = bytearray(block.ljust(length))
    with _with_other_ranks_errors():
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=group())
    return bytes(buffer)


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)  # A view would take all of its base along.


def gather_on(among: dist.ProcessGroup, value: T) -> list[T]:
    values: list[object] = [None] * among.size()
    dist.all_gather_object(values, value, group=among)
    return cast("list[T]", values)


def exchange(row: Sequence[float]) -> list[list[float]]:
    """All-gather a row of numbers, by rank. This is far cheaper than `gather`."""
    return _begin_exchange(row)()


def _begin_exchange(row: Sequence[float], kind: int = 0) -> Callable[[], list[list[float]]]:
    """Every collective begins so, and so ranks that are in different ones can tell."""
    label = [ranks.depth(), kind or len(row)]
    mine = torch.tensor(
        [*label, *row, *[0] * (_WIDTH - len(row))], dtype=torch.float64, device="cpu"
    )
    rows = mine.new_empty(group().size(), len(mine))
    work = dist.all_gather([*rows], mine, group=group(), async_op=True)

    def result() -> list[list[float]]:
        nonlocal work
        if work is not None:
            waiting, work = [work], None  # A finished work would keep the connections open.
            with _with_other_ranks_errors():
                waiting.pop().wait()
        found = rows.tolist()
        if any(each[1] == _LOST for each in found):
            raise BatchLostError("A signal has killed the loader's workers on another rank.")
        if any(each[:2] != label for each in found):
            raise RuntimeError(f"The ranks are at different points of the program. {_ONLY_SOME}")
        return [each[2 : 2 + len(row)] for each in found]

    return result


def exchange_sizes(size: int) -> Sizes:
    """Begin to all-gather this rank's batch size, without waiting for the others'.

    A negative size stands for no batch. If any rank has none, the result has all ranks' sizes.
    """
    rows = _begin_exchange([size])

    def sizes() -> list[int]:
        by_rank = [int(each) for (each,) in rows()]
        return by_rank if min(by_rank) < 0 else ranks.of_replicas(by_rank)

    return sizes


def begin_sum(row: Sequence[Amount], device: torch.device) -> Callable[[], Sequence[Amount]]:
    """Begin to sum each number over the shares of the data. An accelerator's stay on it."""
    if device.type == "cpu" or device.type not in dist.get_backend_config():
        rows = _begin_exchange([*map(float, row)])
        return lambda: [sum(column) for column in zip(*ranks.of_replicas(rows()), strict=True)]
    blank = torch.zeros((), dtype=torch.float64, device=device)
    totals = torch.stack([blank + each for each in row])
    dist.all_reduce(totals)
    return (totals * ranks.data_share()[1] / ranks.world()[1]).unbind


def report_a_lost_batch() -> None:
    """Whichever collective the other ranks are in, it raises `BatchLostError` there."""
    with suppress(BatchLostError):
        _begin_exchange([], _LOST)()


def abort(error: BaseException) -> None:
    """Store this rank's error for the others, and close the groups so that none of them waits."""
    if "agreeing" in _groups:
        told = f"Rank {ranks.world()[0]} raised {type(error).__name__}: {error}"
        if str(error) == f"{_CANNOT_GO_ON} {_NO_ANSWER}":
            told = f"Rank {ranks.world()[0]} gave up waiting. {_NO_ANSWER}"
        first = _ask_the_store(lambda store: store.compare_set(_failure_key(), "", told[:2000]))
        is_anothers = first and not first.startswith(f"Rank {ranks.world()[0]} ".encode())
        # DDP's own collective says only that a connection was closed.
        if first and is_anothers and "gloo" in str(error) and _CANNOT_GO_ON not in str(error):
            error.add_note(f"{_FIRST_FAILURE}{first.decode(errors='replace')}")
    _close_groups(os.getpid())


def first_failure(error: BaseException) -> str:
    """The error's text, or that of the other rank's error which caused it."""
    notes = (each for each in getattr(error, "__notes__", ()) if each.startswith(_FIRST_FAILURE))
    return next(notes, f"{type(error).__name__}: {error}").removeprefix(_FIRST_FAILURE)


def _close_groups(owner: int) -> None:
    """A gloo thread that frees a tensor while Python shuts down would abort the process."""
    while _groups and os.getpid() == owner:  # A forked child does not have the threads.
        with suppress(RuntimeError, ValueError, AssertionError):
            compat.destroy_group(_groups.popitem()[1][1])


@contextmanager
def _with_other_ranks_errors() -> Iterator[None]:
    key = _failure_key()
    try:
        yield
    except RuntimeError as error:
        found = _ask_the_store(lambda store: store.check([key]) and store.get(key).decode())
        told = found or _NO_ANSWER
        # The cause's traceback is dropped, as it would keep the group's connections open.
        raise RuntimeError(f"{_CANNOT_GO_ON} {told}") from error.with_traceback(None)


def _ask_the_store(ask: Callable[[Any], T]) -> T | None:
    """The store may have gone with its rank. Behind a broken link, a call to it never returns."""
    with suppress(RuntimeError, ValueError):
        store = compat.store_of(group())
        answer = background.Worker("fnloop-store").submit(lambda: ask(store))
        if background.wait(lambda tick: futures.wait([answer], tick).done, _SECONDS_FOR_THE_STORE):
            return answer.result()
    return None


def _failure_key() -> str:
    # torchrun keeps its store when it restarts the ranks.
    return f"fnloop/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
