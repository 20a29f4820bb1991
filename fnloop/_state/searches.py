"""Telling quickly whether a traversal would still find the same values."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Final, Generic, TypeVar

from fnloop._state import kinds
from fnloop._state.code import Global
from fnloop._state.sampling import ARRAYS, MOST_FOLLOWED
from fnloop._state.traversal import Node, Traversal

T = TypeVar("T")

_MOST_KEPT: Final = 3
_CONTAINERS: Final = (dict, list, deque, set)
_PLAIN_CONTAINERS: Final = {*_CONTAINERS, tuple}
_MOST_PLAIN: Final = 64
_LEADS_NOWHERE: Final = kinds.ATOMS | ARRAYS


class Search(Generic[T]):
    """A traversal that is made again only if something that it followed has changed."""

    def __init__(self) -> None:
        self._latest: tuple[_Followed, T] | None = None
        self._count = 0

    def found(self, traverse: Callable[[], Traversal], pick: Callable[[list[Node]], T]) -> T:
        """What `pick` makes of the nodes. `traverse` must have the same roots each time."""
        if self._latest is not None and not self._latest[0].is_outdated():
            return self._latest[1]
        traversal, self._count = traverse(), self._count + 1
        result = pick([*traversal.nodes.values()])
        # Where objects keep being replaced, holding the old ones would only cost memory.
        self._latest = (_Followed(traversal), result) if self._count <= _MOST_KEPT else None
        return result


class _Followed:
    """The references that a traversal has followed, which `gc` reads all at once."""

    def __init__(self, traversal: Traversal) -> None:
        # Holding the values keeps their ids from being given to others.
        self._nodes = nodes = [*traversal.nodes.values()]
        self._variables = [node.value for node in nodes if type(node.value) is Global]
        parents = (node.parent for node in nodes if node.parent)
        holders = {id(each.value): each.value for each in parents if _is_long(each.value)}
        holders |= {id(each): each for node in nodes for each in _holders_in(node.value)}
        holders |= {id(each): each for each in traversal.skipped}
        self._holders = [*holders.values()]
        held = self._held()
        self._noted, self._leading_on = [*map(id, held)], _leading_on(held)

    def is_outdated(self) -> bool:
        held = self._held()
        return [*map(id, held)] != self._noted and _leading_on(held) != self._leading_on

    def _held(self) -> list[object]:
        held = gc.get_referents(*self._holders)
        held += [namespace.get(name) for namespace, name in self._variables]
        return [each for each in held if type(each) not in _LEADS_NOWHERE]


def _leading_on(held: list[Any]) -> list[int]:
    """Leaves out short containers of plain values, such as a list of rates that each step makes."""
    return [
        id(each)
        for each in held
        if type(each) not in _PLAIN_CONTAINERS
        or len(each) > _MOST_PLAIN
        or (each and not _LEADS_NOWHERE.issuperset(map(type, gc.get_referents(each))))
    ]


def _holders_in(value: Any) -> Iterator[object]:
    """The value, and the containers that are part of it."""
    own = kinds.kinds_of(type(value))
    if type(value) is FunctionType:
        yield from value.__closure__ or ()
    if type(value) is Global or not (own or issubclass(type(value), tuple)) or _is_long(value):
        return
    yield value
    if kinds.CLASS in own:
        yield from gc.get_referents(vars(value))
    elif (attributes := kinds.own_dict(value)) is not None:
        yield attributes
        yield from (e for e in attributes.values() if _is_a_container(e) and not _is_long(e))


def _is_a_container(value: object) -> bool:
    return issubclass(type(value), _CONTAINERS)


def _is_long(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, (*_CONTAINERS, tuple)):
        return False
    base: Any = next(base for base in (*_CONTAINERS, tuple) if issubclass(kind, base))
    return bool(base.__len__(value) > MOST_FOLLOWED)
