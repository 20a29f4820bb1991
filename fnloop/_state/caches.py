"""Telling what belongs to one process from state: caches, open files and a stream's position."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Final

import numpy as np
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fnloop._state import code, kinds
from fnloop._state.libraries import Role, by_class, role_of_class
from fnloop._state.sampling import is_data
from fnloop._state.traversal import Node, is_looked_into
from fnloop._torch import compat

if TYPE_CHECKING:
    from fnloop._state.baseline import Change

_LOADING: Final = ("__getitem__", "__getitems__", "__len__")
_EMPTIES: Final = re.compile("(clear|empty|flush|free).*cache|cache_clear")
"""A method of such a name makes no state of a cache."""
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
    hidden = own | {k for k in attributes if "cache" in k.lower() and k not in node.no_caches}
    return {k: v for k, v in attributes.items() if k not in hidden}


def note_those_with_state(nodes: Collection[Node]) -> None:
    """A dataset's "cache" is state if it begins with contents, or the training code uses it."""
    for node in [each for each in nodes if each.in_data and is_data(type(each.value))]:
        named = {k: v for k, v in kinds.ATTRIBUTES.read(node.value).items() if "cache" in k.lower()}
        if named and role_of_class(type(node.value)) is Role.USER:
            used = _used_by_others(node, nodes)
            node.no_caches = {k for k, v in named.items() if k in used or _has_contents(v)}


def _used_by_others(dataset: Node, nodes: Iterable[Node]) -> set[str]:
    """What the user's code mentions outside the dataset, and in the methods that it calls."""
    kind = type(dataset.value)
    loading = {*_LOADING, *names_used_by(kind, _LOADING)}
    functions = (node.value for node in nodes if type(node.value) is FunctionType)
    outside = {
        name
        for each in functions
        if is_looked_into(each, kinds.ATTRIBUTES)
        and each.__name__ not in loading
        and inspect.getattr_static(kind, each.__name__, None) is not each
        for name in code.names_in(each.__code__).mentioned
    }
    called = sorted(name for name in outside - loading if not _EMPTIES.search(name))
    return outside | names_used_by(kind, tuple(called))


def _has_contents(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return not _is_blank(next(iter(items), None))


def _is_blank(value: object) -> bool:
    """Whether it can stand for a sample that is yet to be loaded, as `None` or a path does."""
    return value is kinds.MISSING or type(value) in kinds.ATOMS or isinstance(value, os.PathLike)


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
    datasets, states = set(), set()
    for start, now in [change for change in found if change.start.node.in_data]:
        node = start.node
        if start.kind is kinds.ATTRIBUTES:
            empty = [name for name in now if start.held.get(name) is None]
            if any(_is_filled_by_loading(node, n, [now[n]], nodes) for n in empty):
                datasets.add(id(node.value))
        elif node.parent and start.kind in (kinds.ITEMS, kinds.SEQUENCE):
            is_keyed = start.kind is kinds.ITEMS
            new = [*now.values()] if is_keyed else now
            old = [start.held.get(key) for key in now] if is_keyed else start.held
            # Loading that replaces a value with one of its kind may well have read the old one.
            pairs = zip(old, new, strict=False)
            if any(a is not b and type(a) is type(b) and not _is_blank(a) for a, b in pairs):
                states.add(id(node))
                continue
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
    nodes_of = ((change, change.start.node) for change in kept)
    return [c for c, n in nodes_of if id(n) in states or not is_of_loading(n.parent, n.step[1:])]


def _is_filled_by_loading(
    dataset: Node, name: str, new: Iterable[object], nodes: Iterable[Node]
) -> bool:
    """Whether the attribute has got samples or a file from the dataset's own loading."""
    are_numbers = all(type(each) in kinds.ATOMS or isinstance(each, np.generic) for each in new)
    return not are_numbers and _is_private(dataset, name, nodes)


def _is_private(dataset: Node, name: str, nodes: Iterable[Node]) -> bool:
    """Whether `__getitem__` mentions the attribute, and no other code that is in use does."""
    is_loaded = name in names_used_by(type(dataset.value), _LOADING)
    return is_loaded and name not in _used_by_others(dataset, nodes)
