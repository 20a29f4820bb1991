"""Telling what belongs to one process from state: caches, open files and a stream's position."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Final

import numpy as np
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fnloop._state import code, kinds
from fnloop._state.libraries import Role, by_class, role_of_class
from fnloop._state.traversal import Node, is_looked_into
from fnloop._torch import compat

if TYPE_CHECKING:
    from fnloop._state.baseline import Change

_LOADING: Final = ("__getitem__", "__getitems__", "__len__")
_OWN_STATE: Final = ("state_dict", "load_state_dict")


def without_hidden(node: Node, attributes: dict[str, object]) -> dict[str, object]:
    """The attributes that can be state."""
    value, kind = node.value, type(node.value)
    role = role_of_class(kind)
    if issubclass(kind, nn.Module):
        is_lazy = isinstance(value, LazyModuleMixin)  # Its first batch or a load completes it.
        if is_lazy or role < Role.FRAMEWORK:
            shown = ("training", *compat.MODULE_MEMBERS)
            return {name: attributes[name] for name in shown if name in attributes}
        return attributes
    if not node.in_data and role is Role.USER:
        return attributes
    # A stream's position comes back through its own `state_dict`.
    own = names_used_by(kind, _OWN_STATE) if node.in_data and not node.is_listed else frozenset()
    return {k: v for k, v in attributes.items() if k not in own and "cache" not in k.lower()}


@by_class
def names_used_by(kind: type, methods: tuple[str, ...]) -> frozenset[str]:
    """The attributes that these methods mention, and those that they call."""
    waiting, names = [*methods], set[str]()
    for name in waiting:  # The list grows.
        if isinstance(method := getattr(kind, name, None), FunctionType):
            fresh = {*code.names_in(method.__code__).mentioned} - names
            waiting += fresh
            names |= fresh
    return frozenset(names)


def without_caches(found: list[Change], nodes: Collection[Node]) -> list[Change]:
    """Where loading fills a cache, the flags and counts beside it are left out too."""
    datasets = set()
    for start, now in [change for change in found if change.start.node.in_data]:
        node = start.node
        if start.kind is kinds.ATTRIBUTES:
            empty = [name for name in now if start.held.get(name) is None]
            if any(_is_filled_by_loading(node, n, [now[n]], nodes) for n in empty):
                datasets.add(id(node.value))
        elif node.parent and start.kind in (kinds.ITEMS, kinds.SEQUENCE):
            new = now.values() if start.kind is kinds.ITEMS else now
            if _is_filled_by_loading(node.parent, node.step[1:], new, nodes):
                datasets.add(id(node.parent.value))
    if not datasets:
        return found

    def is_of_loading(holder: Node | None, name: str) -> bool:
        return bool(holder and id(holder.value) in datasets and _is_private(holder, name, nodes))

    kept = [
        c._replace(now={k: v for k, v in c.now.items() if not is_of_loading(c.start.node, k)})
        if c.start.kind is kinds.ATTRIBUTES
        else c
        for c in found
    ]
    return [c for c in kept if not is_of_loading(c.start.node.parent, c.start.node.step[1:])]


def _is_filled_by_loading(
    dataset: Node, name: str, new: Iterable[object], nodes: Iterable[Node]
) -> bool:
    """Whether the attribute has got samples or a file from the dataset's own loading."""
    are_numbers = all(type(each) in kinds.ATOMS or isinstance(each, np.generic) for each in new)
    return not are_numbers and _is_private(dataset, name, nodes)


def _is_private(dataset: Node, name: str, nodes: Iterable[Node]) -> bool:
    """Whether `__getitem__` mentions the attribute, and no other code of the user's does."""
    if name not in (loading := names_used_by(type(dataset.value), _LOADING)):
        return False
    functions = (node.value for node in nodes if type(node.value) is FunctionType)
    functions = (each for each in functions if is_looked_into(each, kinds.ATTRIBUTES))
    others = (each for each in functions if each.__name__ not in (*loading, *_LOADING))
    return not any(name in code.names_in(each.__code__).mentioned for each in others)
