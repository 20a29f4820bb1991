"""Telling quickly whether a traversal would still find the same values."""

import gc
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Final, Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from fnloop._state import kinds
from fnloop._state.code import Global
from fnloop._state.traversal import MOST_FOLLOWED, Traversal

T = TypeVar("T")

_CONTAINERS: Final = (dict, list, deque, set)
_LEADS_NOWHERE: Final = kinds.ATOMS | {Tensor, nn.Parameter, np.ndarray}


class Search(Generic[T]):
    """A traversal's result, and the references that it followed, which `gc` reads all at once."""

    def __init__(self, traversal: Traversal, result: T) -> None:
        self.result = result
        # Holding the values keeps their ids from being given to others.
        self._values = [node.value for node in traversal.nodes.values()]
        self._variables = [each for each in self._values if type(each) is Global]
        holders = {id(each): each for value in self._values for each in _holders_in(value)}
        self._holders = [*holders.values()]
        self._noted = self._now()

    def is_outdated(self) -> bool:
        return self._now() != self._noted

    def _now(self) -> list[int]:
        held = gc.get_referents(*self._holders)
        held += [namespace.get(name) for namespace, name in self._variables]
        return [id(each) for each in held if type(each) not in _LEADS_NOWHERE]


def _holders_in(value: Any) -> Iterator[object]:
    """The value and its own containers, which a search skips while they are empty."""
    own = kinds.kinds_of(type(value))
    if type(value) is FunctionType:
        yield from value.__closure__ or ()
    if type(value) is Global or not (own or issubclass(type(value), tuple)) or _is_long(value):
        return
    yield value
    if kinds.CLASS in own:
        yield from gc.get_referents(vars(value))
    elif kinds.ATTRIBUTES in own and type(value).__dictoffset__:
        yield (attributes := object.__getattribute__(value, "__dict__"))
        yield from (e for e in attributes.values() if _is_a_container(e) and not _is_long(e))
    if type(value) is not FunctionType:
        yield from (e for e in gc.get_referents(value) if type(e) in _CONTAINERS and not e)


def _is_a_container(value: object) -> bool:
    return issubclass(type(value), _CONTAINERS)


def _is_long(value: Any) -> bool:
    bases = (base for base in (*_CONTAINERS, tuple) if issubclass(type(value), base))
    return any(base.__len__(value) > MOST_FOLLOWED for base in bases)
