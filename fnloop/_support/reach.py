"""Finding the optimizers, schedulers and scalers that a function uses."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Final, TypeAlias

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Trainer: TypeAlias = Optimizer | LRScheduler | GradScaler

_DEEPEST: Final = 4
_LARGEST_CONTAINER: Final = 32


def trainers_in(*functions: object) -> list[Trainer]:
    """Those that the functions name, close over or hold as attributes, a few levels down."""
    found: list[Trainer] = []
    seen: dict[int, object] = {}
    level = list(functions)
    for _ in range(_DEEPEST + 1):
        deeper: list[object] = []
        for value in level:
            if id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, Trainer):
                    found.append(value)
                else:
                    deeper += _referents(value)
        level = deeper
    return [each for each in found if not isinstance(each, GradScaler) or each.is_enabled()]


def _referents(value: object) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values())
    if inspect.ismethod(value):
        return (value.__func__, *_attributes(value.__self__, _names(value.__func__)))
    if isinstance(value, FunctionType):
        return _variables(value)
    if isinstance(value, tuple | list | Mapping) and len(value) <= _LARGEST_CONTAINER:
        return list(value.values() if isinstance(value, Mapping) else value)
    if callable(value) and not isinstance(value, type):
        body = "forward" if isinstance(value, nn.Module) else "__call__"
        slots = getattr(type(value), "__slots__", ())
        return _attributes(value, {*slots, *_names(getattr(type(value), body, None))})
    return ()


def _variables(function: FunctionType) -> Iterator[object]:
    names = sorted(_names(function))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for value in values:
        yield value
        if not inspect.ismodule(value) and not isinstance(value, Trainer):
            yield from _attributes(value, names)


def _attributes(holder: object, names: Iterable[str]) -> Iterator[object]:
    """Without running any property of the user's."""
    for name in sorted(names):
        value = inspect.getattr_static(holder, name, None)
        if inspect.ismemberdescriptor(value) and not isinstance(holder, type):
            value = getattr(holder, name, None)
        elif isinstance(value, FunctionType) and name not in getattr(holder, "__dict__", ()):
            value = value.__get__(holder)
        yield value


def _names(function: object) -> set[str]:
    """The globals and attributes that a function's code mentions."""
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return set()
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
