"""What a run has left changed, so that a second run in the process knows the script's own start.

It must not keep the user's model alive, so it knows values by their ids and holds them weakly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fnloop._state import frames, kinds
from fnloop._state.kinds import ATOMS, MISSING, UNKNOWN, Keyed, Ordered
from fnloop._state.rows import LARGE, ROWS
from fnloop._state.sampling import MOST_FOLLOWED
from fnloop._state.traversal import Node, key_of

if TYPE_CHECKING:
    from fnloop._state.baseline import Change, Start


class Leftovers:
    def __init__(self, changes: Iterable[Change]) -> None:
        self._left: dict[tuple[Hashable, str], Any] = {}
        for start, now in changes:
            value, kind, held = start.node.value, start.kind, start.held
            left: object
            if isinstance(kind, Keyed):
                slots = {
                    _tag(k): (_weak(k), _weak(held.get(k, MISSING)), _tag(now[k])) for k in now
                }
                left = slots, [*map(_tag, held)]
            elif isinstance(kind, Ordered):
                items = held if _is_kept_whole(kind, held) else [*map(_weak, held)]
                left = items, hash(tuple(map(_tag, now)))
            elif kind is ROWS:
                left = len(value.held), value.digests
            else:
                left = UNKNOWN if kind in LARGE else held, kind.mark(value, 0)
            self._left[key_of(value), kind.name] = _owner_of(start.node), left

    def _of(self, value: object, kind: kinds.Kind) -> Any:
        """Once its owner is gone, a value's id may be another's."""
        owner, left = self._left.get((key_of(value), kind.name), (None, None))
        return None if owner and owner() is None else left

    def undone(self, value: object, kind: Keyed | Ordered, now: Any) -> Any:
        """What the value held at first. A slot that was edited since the run keeps its edit."""
        if (left := self._of(value, kind)) is None:
            return now
        if isinstance(kind, Ordered):
            if hash(tuple(map(_tag, now))) != left[1]:
                return now
            items = left[0] if _is_kept_whole(kind, left[0]) else [each() for each in left[0]]
            return [each for each in items if each is not UNKNOWN]
        slots, order = left
        for held_key, first, last in slots.values():
            if (key := held_key()) is not UNKNOWN and _tag(now.get(key, MISSING)) == last:
                now[key] = first()
        places = {tag: index for index, tag in enumerate(order)}
        keys = sorted(now, key=lambda key: places.get(_tag(key), len(places)))
        return {key: now[key] for key in keys if now[key] is not MISSING}

    def amend(self, start: Start) -> None:
        """Content that is as the earlier run left it counts as changed."""
        value, kind = start.node.value, start.kind
        left = self._of(value, kind)
        if left and kind is ROWS and left[0] == len(value.held):
            start.held, start.has_changed, value.digests = UNKNOWN, True, left[1]
        elif left and isinstance(kind, kinds.Content) and kind.mark(value, 0) == left[1]:
            start.held, start.has_changed = left[0], True


def _is_kept_whole(kind: Ordered, items: list[object]) -> bool:
    """A frame's saved content refers to its objects by their index."""
    return kind is kinds.CELLS or len(items) > MOST_FOLLOWED


def _owner_of(node: Node | None) -> Callable[[], object] | None:
    """A weak reference to the value, or to the nearest one on its route that allows it."""
    while node is not None:
        with suppress(TypeError):
            return weakref.ref(node.value)
        node = node.parent
    return None


def _tag(value: object) -> Hashable:
    return repr(value) if type(value) in ATOMS else id(value)


def _weak(value: object) -> Callable[[], object]:
    if frames.is_frame_type(type(value)) and frames.objects_in(value):
        return lambda: value  # A frame that has replaced it may have been saved with its objects.
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: UNKNOWN if (found := reference()) is None else found
