"""How all that a run can reach began: what has changed since, and putting it back."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any, Final, NamedTuple

import attrs
import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fnloop._state import caches, frames, kinds
from fnloop._state.kinds import (
    ATOMS,
    MISSING,
    UNKNOWN,
    Content,
    Keyed,
    Kind,
    Ordered,
    same,
    write_slots,
)
from fnloop._state.leftovers import Leftovers
from fnloop._state.libraries import Role, is_ours, role_of_class
from fnloop._state.objects import wrapped
from fnloop._state.objects.stateful import parameters_of
from fnloop._state.rows import LARGE, ROWS, Rows
from fnloop._state.traversal import Links, Node, Traversal, is_looked_into, key_of
from fnloop._torch import randomness, ranks

READ_IN_FULL: Final = 2**28
"""A tensor or array of more bytes is compared by its version and a sample of its values."""
READ_IN_FULL_IF_CONSTANT: Final = 2**22
"""The same for a frozen parameter and for a dataset's."""
_MOST_ROWS_COPIED: Final = 2**17
_LARGEST_FROZEN_COPY: Final = 2**20
_LARGEST_COPY_IN_DATA: Final = 2**26
_LARGEST_COPY_IN_A_ROW: Final = 2**10
"""These are in bytes. They take in a dataset's labels, and leave out its images."""


@attrs.define(eq=False)
class Start:
    """One kind of one value, as it began."""

    node: Node
    kind: Kind
    held: Any
    """Its slots or items; or a copy of its content, which may be `UNKNOWN`."""
    mark: Any = None
    has_changed: bool = False
    """Content that was once seen to differ is not read again."""


class Change(NamedTuple):
    start: Start
    now: Any
    """The slots that differ, all the items, or the content."""


class Baseline:
    """It holds references, and copies no tensor unless it is told to.

    Args:
        saved: The memory of tensors that are saved otherwise, and so need no watching.
        copies: Whether to copy what `reset` needs. A large frozen model is still left out.
        earlier: What an earlier run in this process has left of its own start.
        one_shot: Whether the data is an iterator, whose position the run finds by reading it.
    """

    def __init__(
        self,
        roots: Links,
        *,
        data: Links = (),
        listed: Links = (),
        without: Iterable[object] = (),
        saved: Collection[Hashable] = (),
        copies: bool = False,
        largest_copy: float = math.inf,
        earlier: Leftovers | None = None,
        one_shot: bool = False,
    ) -> None:
        self._earlier, self._copies = earlier or Leftovers(()), copies
        self._largest_copy = largest_copy
        self._held: dict[tuple[Hashable, str], Any] = {}
        self._without = {id(each): each for each in without}
        self.graph = Traversal(
            roots, data=data, listed=listed, read=self._read, without=self._without.values()
        )
        nodes = self.graph.nodes.values()
        caches.note_those_with_state(nodes)
        optimizers = [node.value for node in nodes if issubclass(type(node.value), Optimizer)]
        self.trained = {id(p): p for each in optimizers for p in parameters_of(each)}
        self._shapes = {p.shape for p in self.trained.values() if kinds.has_values(p)}
        self.starts = {
            (key, start.kind.name): start
            for key, node in self.graph.nodes.items()
            for start in self._starts_of(node, saved)
            if not (one_shot and node.in_data and start.kind in (kinds.COUNT, kinds.ITERATOR))
        }
        self.rows = [start.node for start in self.starts.values() if start.kind is ROWS]
        self._in_data = [start for start in self.starts.values() if start.node.in_data]
        self._types = {key: type(node.value) for key, node in self.graph.nodes.items()}
        del self._held

    def _read(self, value: object, kind: Keyed | Ordered) -> Any:
        if (key := (key_of(value), kind.name)) not in self._held:
            self._held[key] = self._earlier.undone(value, kind, kind.read(value))
        return self._held[key]

    def _starts_of(self, node: Node, saved: Collection[Hashable]) -> Iterator[Start]:
        value = node.value
        if self._is_hidden(node):
            return
        own: list[Kind] = [kinds.OWN_STATE] * _needs_its_own_state(node)
        own += [ROWS] * (type(value) is Rows)
        if node.is_state or issubclass(type(value), nn.Module):
            own += [each for each in kinds.kinds_of(type(value)) if is_looked_into(value, each)]
        for kind in own:
            if not isinstance(kind, Content):
                yield Start(node, kind, _shown(node, kind, self._read(value, kind)))
            elif not (memory_of(value) in saved or _is_global(value, kind)):
                start = Start(node, kind, UNKNOWN, kind.mark(value, _most_bytes(node)))
                if start.mark is not None or kind is kinds.RUNNING:
                    if kind not in LARGE or self._is_worth_a_copy(node):
                        start.held = self._copy_of(start)
                    self._earlier.amend(start)
                    yield start

    def _copy_of(self, start: Start) -> object:
        value = start.node.value
        if start.kind is ROWS:  # Setting them back in place needs each one's own start.
            roots = [("", each) for each in value.items() if type(each) not in ATOMS]
            most = _LARGEST_COPY_IN_A_ROW if start.node.in_data else math.inf
            return Baseline(roots, without=self.values(), copies=True, largest_copy=most)
        content = start.kind.read(value)
        # A tensor's copy is on the host, so that the device has as much memory as without it.
        if isinstance(content, Tensor):
            return content.to("cpu", copy=True)
        shared = frames.objects_in(value) if start.kind is kinds.FRAME else ()
        return copy.deepcopy(content, {id(each): each for each in shared})

    def before_loading(self, start: Start) -> None:
        """A replay needs the data as its pass began, which may be as the script has made it."""
        if start.node.in_data and start.held is UNKNOWN and not start.has_changed:
            start.held = self._copy_of(start)
        start.has_changed = True

    def _is_hidden(self, node: Node) -> bool:
        """Whether it is in an attribute that cannot be state."""
        while (parent := node.parent) is not None:
            if node.step[0] == "." and _is_plain(node.value) and node.step != ".=":
                slot = {node.step[1:]: None}
                is_a_member = isinstance(parent.value, nn.Module) and isinstance(node.value, Tensor)
                if not (is_a_member or caches.without_hidden(parent, dict(slot))):
                    return True
            if not _is_plain(parent.value):
                break
            node = parent
        return False

    def _is_worth_a_copy(self, node: Node) -> bool:
        """A frozen parameter in the shape of a trained one may be its average."""
        value = node.value
        if type(value) is Rows:
            return self._copies and len(value.held) <= _MOST_ROWS_COPIED
        most = _LARGEST_COPY_IN_DATA if node.in_data else self._largest_copy
        if _is_frozen(value) and value.shape not in self._shapes:
            most = _LARGEST_FROZEN_COPY
        is_a_frame = frames.is_frame_type(type(value))
        return self._copies and (8 * value.size if is_a_frame else kinds.size_of(value)) <= most

    def changes(self, *, in_data: bool = False, contents: bool = True) -> list[Change]:
        """What differs from the start: all of it, or only the data's side."""
        return self._changes(self._in_data if in_data else self.starts.values(), contents)

    def slots_outside_the_data(self) -> list[Change]:
        """This is quick however large the data and the tensors are."""
        return self._changes([s for s in self.starts.values() if not s.node.in_data], False)

    def _changes(self, starts: Iterable[Start], contents: bool) -> list[Change]:
        found = []
        for start in starts:
            value, kind = start.node.value, start.kind
            if isinstance(kind, Content):
                if contents and not start.has_changed:
                    start.has_changed = kind.mark(value, _most_bytes(start.node)) != start.mark
                if contents and start.has_changed and kind.write:
                    is_a_frame = isinstance(start.mark, frames.Mark)
                    read = frames.plain(value, start.mark) if is_a_frame else kind.read(value)
                    found.append(Change(start, read))
            elif (
                now := _difference(start, _shown(start.node, kind, kind.read(value)))
            ) is not None:
                found.append(Change(start, now))
        return caches.without_caches(found, self.graph.nodes.values())

    def other_classes(self) -> list[Node]:
        """The values whose class was replaced, as a parametrization does to a module."""
        found = (
            node
            for key, node in self.graph.nodes.items()
            if type(node.value) is not self._types[key]
        )
        return [
            node
            for node in found
            if "Lazy" not in self._types[key_of(node.value)].__name__
            and not isinstance(node.value, Tensor)
        ]

    def is_left_out(self, value: object) -> bool:
        return id(value) in self._without

    def values(self) -> list[object]:
        """All that it has found or left out."""
        return [*self._without.values(), *(node.value for node in self.graph.nodes.values())]

    def start_at(self, route: list[str], kind: str) -> Start | None:
        node = self.graph.find(route)
        return self.starts.get((key_of(node.value), kind)) if node else None

    def start_of(self, value: object, kind: Kind) -> Start | None:
        return self.starts.get((key_of(value), kind.name))

    def reset(self, *, in_data: bool = False) -> list[Start]:
        """Put back all that has changed. It returns the contents for which that was impossible."""
        lost = []
        # Rows come last, as writing a tensor also raises the versions of its views among them.
        for start, now in sorted(self.changes(in_data=in_data), key=lambda c: c.start.kind is ROWS):
            value, kind = start.node.value, start.kind
            if isinstance(kind, Keyed):
                write_slots(
                    value, kind, {key: start.held.get(key, MISSING) for key in now}, start.held
                )
            elif isinstance(kind, Ordered):
                kind.write(value, start.held)
            elif kind is kinds.COUNT:
                self._replace(start, itertools.count(*start.held))
            elif start.held is UNKNOWN or not _puts_back(start):
                lost.append(start)
        return lost

    def _replace(self, start: Start, new: object) -> None:
        """Put another object wherever this one is held, as it cannot go back itself."""
        old = start.node.value
        for each in self.starts.values():
            if isinstance(each.kind, Keyed):
                for key in [key for key, item in each.held.items() if item is old]:
                    each.held[key] = new
                    each.kind.write(each.node.value, key, new)
        start.node.value, start.has_changed = new, False
        self.graph.nodes[id(new)] = self.graph.nodes.pop(id(old))
        self.starts[id(new), start.kind.name] = self.starts.pop((id(old), start.kind.name))
        self._types[id(new)] = type(new)


@contextmanager
def kept(*roots: object, data: object = None) -> Iterator[list[str]]:
    """On exit, all that the roots reach is as on entry, but what the list then names."""
    baseline = Baseline([("", root) for root in roots], data=[("", data)], copies=True)
    lost: list[str] = []
    try:
        yield lost
    finally:
        lost += [start.node.name for start in baseline.reset() if start.kind in LARGE]


def memory_of(value: object) -> Hashable:
    """What a tensor or array shares with its views, or `None`."""
    if type(value) is Tensor and value.is_cpu:  # A replay buffer may have a million of these.
        with suppress(RuntimeError):
            if address := value.untyped_storage().data_ptr():
                return (value.device, address)
    if isinstance(value, np.ndarray):
        return id(value if value.base is None else value.base)
    if (
        isinstance(value, Tensor)
        and ranks.is_sharded(value)
        and not ranks.local_part(value).numel()
    ):
        return "an empty shard"
    if not isinstance(value, Tensor) or not kinds.has_values(value):
        return None
    own = ranks.local_part(value)
    try:
        return (own.device, own.untyped_storage().data_ptr() or id(value))
    except RuntimeError:  # It is sparse, or a wrapper around other tensors.
        return id(value)


def _difference(start: Start, now: Any) -> Any:
    held = start.held
    if isinstance(start.kind, Ordered):
        alike = len(now) == len(held) and (_identical(now, held) or all(map(same, now, held)))
        return None if alike else now
    if len(now) == len(held) and _identical(now.values(), held.values()) and _identical(now, held):
        return None
    slots = {key: MISSING for key in held if key not in now}
    slots |= {key: item for key, item in now.items() if not same(item, held.get(key, MISSING))}
    slots = {k: v for k, v in slots.items() if not (_is_managed(v) or _is_managed(held.get(k)))}
    is_reordered = (
        start.kind is kinds.ITEMS and now.keys() == held.keys() and not all(map(same, now, held))
    )
    return slots if slots or is_reordered else None


def _identical(some: Iterable[object], others: Iterable[object]) -> bool:
    return all(map(operator.is_, some, others))


def _is_managed(value: Any) -> bool:
    """fnloop and FSDP add and remove their own hooks, and FSDP swaps a module's parameters."""
    if callable(value) and role_of_class(type(value)) is Role.FRAMEWORK:
        value = kinds.ATTRIBUTES.read(value).get("__wrapped__", value)  # torch wraps some hooks.
    if type(value) in (FunctionType, MethodType, functools.partial):
        module = str(getattr(getattr(value, "func", value), "__module__", ""))
        return is_ours(module) or module.startswith("torch.distributed.fsdp")
    return ranks.is_sharded(value) and isinstance(value, nn.Parameter)


def _shown(node: Node, kind: Kind, held: Any) -> Any:
    return caches.without_hidden(node, held) if kind is kinds.ATTRIBUTES and held else held


def _puts_back(start: Start) -> bool:
    kind, value = start.kind, start.node.value
    assert isinstance(kind, Content)
    assert kind.write
    try:
        if kind is not ROWS:
            kind.write(value, start.held)
        elif start.held.reset():
            return False
        else:
            value.digests = None
    except ValueError:
        return False
    start.mark, start.has_changed = kind.mark(value, _most_bytes(start.node)), False
    return True


def _is_plain(value: object) -> bool:
    is_built_in = issubclass(type(value), dict | list | set | tuple | Tensor | np.ndarray)
    return is_built_in or frames.is_frame_type(type(value))


def _is_frozen(value: object) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def _is_global(value: Any, kind: Kind) -> bool:
    return kind is kinds.GENERATOR and randomness.is_global(value)


def _most_bytes(node: Node) -> int:
    return READ_IN_FULL_IF_CONSTANT if node.in_data or _is_frozen(node.value) else READ_IN_FULL


def _needs_its_own_state(node: Node) -> bool:
    """Whether it has a `state_dict`, and holds something that its attributes do not show."""
    value, kind = node.value, type(node.value)
    if node.is_listed or node.in_data:
        return False
    if wrapped.is_accelerator_type(kind):
        return True
    if not all(hasattr(kind, name) for name in ("state_dict", "load_state_dict")):
        return False
    if issubclass(kind, nn.Module | Optimizer | LRScheduler | DataLoader) or hasattr(
        kind, "compute"
    ):
        return False
    if role_of_class(kind) is Role.CARRIER:
        return issubclass(kind, Iterator)
    held = [type(each) for each in kinds.ATTRIBUTES.read(value).values()]
    is_opaque = (
        {*kinds.kinds_of(each)} <= {kinds.RUNNING} for each in held if each not in (*ATOMS, tuple)
    )
    return role_of_class(kind) > Role.OPAQUE and (
        not held or issubclass(kind, Iterator) or any(is_opaque)
    )
