"""Telling what belongs to one process from state: caches, open files and a stream's position."""

from collections.abc import Iterable
from types import FunctionType
from typing import Final

import numpy as np
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fnloop._state import code, kinds
from fnloop._state.libraries import Role, by_class, role_of_class
from fnloop._state.traversal import Node, is_looked_into
from fnloop._torch import compat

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


def is_filled_by_loading(
    dataset: Node, name: str, new: Iterable[object], nodes: Iterable[Node]
) -> bool:
    """Whether the attribute has got samples or a file from the dataset's own loading."""
    are_numbers = all(type(each) in kinds.ATOMS or isinstance(each, np.generic) for each in new)
    return not are_numbers and is_private(dataset, name, nodes)


def is_private(dataset: Node, name: str, nodes: Iterable[Node]) -> bool:
    """Whether `__getitem__` mentions the attribute, and no other code of the user's does."""
    if name not in (loading := names_used_by(type(dataset.value), _LOADING)):
        return False
    functions = (node.value for node in nodes if type(node.value) is FunctionType)
    functions = (each for each in functions if is_looked_into(each, kinds.ATTRIBUTES))
    others = (each for each in functions if each.__name__ not in (*loading, *_LOADING))
    return not any(name in code.names_in(each.__code__).mentioned for each in others)
