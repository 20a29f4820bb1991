"""Data that a run shares with those around it, which must be left in the epoch that it is in."""

import threading
from collections.abc import Callable
from typing import Protocol

from fnloop._data import sources
from fnloop._language.moments import RunInfo
from fnloop._torch.randomness import kept_random_state


class Reader(Protocol):
    def retell_epoch(self, only: set[int]) -> None: ...


_running: dict[Reader, tuple[RunInfo, int]] = {}
"""Each run under way, with its thread."""


def share(reader: Reader, setting: RunInfo) -> Callable[[], None]:
    """Note a run as under way. The result ends that, and gives the shared data back."""
    outer = _around(setting)
    pieces = {id(piece): piece for _, data in outer for piece in sources.pieces(data)}
    made = {key: vars(p).copy() for key, p in pieces.items() if isinstance(p, sources.Wrapper)}
    _running[reader] = (setting, threading.get_ident())

    def give_back() -> None:
        del _running[reader]
        shared = [piece for piece in sources.pieces(setting.data) if id(piece) in pieces]
        for piece in shared:
            if id(piece) in made:  # Its source is not made anew, which might give another.
                vars(piece).update(made[id(piece)])
        told = {id(p) for p in shared if id(p) not in made and sources.takes_epochs(p)}
        for other, data in outer if told else ():
            with kept_random_state(sources.generators_of(data)):
                other.retell_epoch(told)

    return give_back


def _around(setting: RunInfo) -> list[tuple[Reader, object]]:
    """The runs that this one is inside, with their data: on this thread, or named as parents."""
    parents = set()
    while setting.parent is not None:
        setting = setting.parent._frame.setting
        parents.add(id(setting))
    here = threading.get_ident()
    return [
        (reader, each.data)
        for reader, (each, thread) in _running.copy().items()
        if thread == here or id(each) in parents
    ]
