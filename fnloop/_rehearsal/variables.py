"""Summaries of the plain variables that a run can reach, to name the one that a resumption lost."""

import argparse
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, GeneratorType, SimpleNamespace
from typing import Any, Final

import numpy as np
from torch import Tensor, nn

from fnloop._rehearsal.records import Variables
from fnloop._torch import find_state
from fnloop._torch.digests import digest, sample_of
from fnloop._torch.randomness import ListedGenerator, is_generator_type

_ITEMS: Final = 50
_HOLDERS: Final = 2_000
_MODULE_INTERNALS: Final = frozenset(vars(nn.Module()))


def summaries(roots: Iterable[tuple[str, object]]) -> Variables:
    def holds_variables(kind: type) -> bool:
        plain = kind in (FunctionType, type, SimpleNamespace, argparse.Namespace)
        return plain or issubclass(kind, nn.Module) or find_state.is_users(str(kind.__module__))

    found: dict[str, tuple[str, int]] = {}
    holders = find_state.search(roots, holds_variables).found
    holders.sort(key=lambda each: type(each.value).__module__.startswith("torch."))
    for name, holder, _ in holders[:_HOLDERS]:
        for variable, value in _variables_in(name, holder):
            keyed = type(value) is dict and len(value) <= _ITEMS
            items = [(f"{variable}[{k!r}]", v) for k, v in value.items()] if keyed else []
            for each, held in [*items, (variable, [*value] if keyed else value)]:
                with suppress(Exception):  # This is only a hint, and must not end the run.
                    if (summary := _summary(held, depth=2)) is not None:
                        found.setdefault(each, summary)
    return found


def _variables_in(name: str, holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, FunctionType | type):
        if not find_state.is_users(str(holder.__module__)):
            return
        name = holder.__name__
    if isinstance(holder, FunctionType):
        yield from (each for each in find_state.variables_of(holder) if each[0])
    skipped = _MODULE_INTERNALS if isinstance(holder, nn.Module) else ()
    for key, value in [*getattr(holder, "__dict__", {}).items()]:
        if key not in skipped and not key.startswith(("__", "_fnloop")):
            yield f"{name}.{key}", value


def _summary(value: Any, depth: int) -> tuple[str, int] | None:
    """It is `None` for an object whose state is not plain to see."""
    if value is None or isinstance(value, int | float | str | np.generic | itertools.count):
        return (text if len(text := repr(value)) <= 40 else ""), digest(text)
    if isinstance(value, Tensor):
        return "", digest(sample_of(value))
    if isinstance(value, np.ndarray):
        return "", digest(value.flat[:: value.size // _ITEMS + 1])
    if is_generator_type(type(value)):
        return "", digest(ListedGenerator(value).state_dict())
    if isinstance(value, GeneratorType) and value.gi_frame:
        return "", digest([value.gi_frame.f_lasti, _inside(value.gi_frame.f_locals.values(), 1)])
    if isinstance(value, list | tuple | dict | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return f"of length {len(value)}", digest([len(value), _inside(items, depth - 1)])
    if isinstance(value, Iterator) and type(value).__module__ == "builtins":
        return "", operator.length_hint(value)
    return None


def _inside(items: Iterable[object], depth: int) -> list[object]:
    return [_summary(each, depth) for each in itertools.islice(items, _ITEMS if depth >= 0 else 0)]
