"""Digests of one moment of a run: its batch, its random states, its output and its objects."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import islice
from typing import Any, Final, TypeAlias, cast

from torch import Tensor

from fnloop._language.groups import Group
from fnloop._state.kinds import ATOMS
from fnloop._state.objects.state_dicts import state_of
from fnloop._state.objects.stateful import Stateful
from fnloop._torch.digests import digest, digests_of_tensors
from fnloop._torch.nested import children, map_tensors, walk
from fnloop._torch.randomness import GlobalsWatch, RandomState

Parts: TypeAlias = dict[str, int]
"""Digests under names such as `batch` or `model/fc.weight`, with causes before their effects."""

_LEAVES: Final = ATOMS | {Tensor}
_MOST_ITEMS: Final = 64
"""A longer list of dicts is one part."""


class Fingerprinter:
    """Its own state is what the global generators were when the original run began."""

    def __init__(self, objects: Mapping[str, Stateful]) -> None:
        self._objects = objects
        self._watch, self._numpy = GlobalsWatch(), (object(), 0)
        self._unused = self._random_parts()

    def parts(
        self, before: Mapping[str, object], after: Mapping[str, object], *last: Mapping[str, object]
    ) -> Parts:
        """In this order: `before`, the random states, `after`, the objects, and `last`."""
        named = [*before.items(), *after.items()]
        for key, held in self._objects.items():
            named += _flattened(key, state_of(held))
        named += [item for values in last for item in values.items()]
        pieces = [(name, *_split(value)) for name, value in named]
        digests = iter(digests_of_tensors([each for _, _, tensors in pieces for each in tensors]))
        parts = {
            name: reduce(_joined, islice(digests, len(tensors)), plain)
            for name, plain, tensors in pieces
        }
        # Most scripts leave unseeded the generators that they do not use.
        random = {k: 0 if self._unused.get(k) == v else v for k, v in self._random_parts().items()}
        return {name: parts[name] for name in before} | random | parts

    def _random_parts(self) -> Parts:
        state = RandomState.capture(watch=self._watch)
        if state.numpy is not self._numpy[0]:  # The watch gives the same dict until it moves.
            self._numpy = (state.numpy, digest(state.numpy))
        devices = ((k, n, s) for k, each in state.accelerators.items() for n, s in enumerate(each))
        return {
            "random/torch": digest(state.cpu),
            **{f"random/{kind}:{number}": digest(own) for kind, number, own in devices},
            "random/numpy": self._numpy[1],
            "random/python": hash(state.python[1]) & 0xFFFFFFFF,  # Integers hash alike everywhere.
        }

    def state_dict(self) -> dict[str, Any]:
        return {"unused": self._unused}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unused = state["unused"]


def _joined(so_far: int, following: int) -> int:
    return zlib.crc32(following.to_bytes(4), so_far)


def _flattened(name: str, state: object) -> Iterator[tuple[str, object]]:
    if isinstance(state, Mapping):
        for key, value in state.items():
            if type(value) in _LEAVES:
                yield f"{name}/{key}", value
            else:
                yield from _flattened(f"{name}/{key}", value)
    elif isinstance(state, list) and 0 < len(state) <= _MOST_ITEMS and isinstance(state[0], dict):
        yield from _flattened(name, dict(enumerate(state)))
    else:
        yield name, state


def _split(value: object) -> tuple[int, list[Tensor]]:
    """A digest of all but the value's tensors, and those."""
    if isinstance(value, Tensor):
        return 0, [value]
    if value is None or isinstance(value, int | float | str):
        return digest(value), []
    items = cast("list[object]", value) if type(value) in (tuple, list) else ()
    if items and ATOMS.issuperset(map(type, items)):
        return digest(items), []
    if isinstance(value, Group | deque):
        value = [*value]
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, value)  # Unlike `walk`, it looks into objects such as a graph batch.
    plain = [
        sorted(map(repr, each)) if isinstance(each, set | frozenset) else each
        for each in walk(value)
        if isinstance(each, set | frozenset) or not (isinstance(each, Tensor) or children(each))
    ]
    return digest(plain), tensors
