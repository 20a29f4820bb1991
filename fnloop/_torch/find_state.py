"""Finding the optimizers, schedulers and scalers that a function uses."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Final, TypeAlias, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop._torch import compat

T = TypeVar("T")

Trainer: TypeAlias = Optimizer | LRScheduler | GradScaler

_DEEPEST: Final = 4
_LARGEST_CONTAINER: Final = 32


def trainers_in(*functions: object) -> list[Trainer]:
    return [
        *reached(Optimizer, *functions),
        *reached(LRScheduler, *functions),
        *(scaler for scaler in reached(GradScaler, *functions) if scaler.is_enabled()),
    ]


def schedulers_within(objects: Iterable[object]) -> list[LRScheduler]:
    """The schedulers among the objects, and those that they chain."""
    outer = [each for each in objects if isinstance(each, LRScheduler)]
    inner = [each for scheduler in outer for each in compat.chained_schedulers(scheduler)]
    return outer + schedulers_within(inner) if inner else outer


def reached(kind: type[T], *functions: object) -> list[T]:
    """Those that the functions name, close over or hold as attributes, a few levels down."""
    found: list[T] = []
    seen: dict[int, object] = {}
    level = list(functions)
    for _ in range(_DEEPEST + 1):
        deeper: list[object] = []
        for value in level:
            if id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, kind):
                    found.append(value)
                elif not isinstance(value, Trainer):
                    deeper += _referents(value)
        level = deeper
    return found


def _referents(value: object) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values())
    if inspect.ismethod(value):
        return (value.__func__, *_attributes(value.__self__, _names(value.__func__)))
    if isinstance(value, FunctionType):
        if value.__globals__.get("__name__", "").startswith(
            ("torch.", "fnloop._interpreter", "fnloop._language")
        ):
            return [getattr(value, "__wrapped__", None)]  # Under no_grad or compile, say.
        return _variables(value)
    if isinstance(value, tuple | list | Mapping) and len(value) <= _LARGEST_CONTAINER:
        return list(value.values() if isinstance(value, Mapping) else value)
    if callable(value) and not isinstance(value, type):
        body = "forward" if isinstance(value, nn.Module) else "__call__"
        slots = getattr(type(value), "__slots__", ())
        return _attributes(value, {*slots, *_names(getattr(type(value), body, None))})
    return ()


def _variables(function: FunctionType) -> Iterator[object]:
    names = _names(function)
    loaded = (
        op.argval
        for code in _codes(function)
        for op in dis.get_instructions(code)
        if op.opname == "LOAD_GLOBAL"
    )
    values = [function.__globals__.get(name) for name in loaded]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for value in values:
        yield value
        if not inspect.ismodule(value) and not isinstance(value, Trainer):
            yield from _attributes(value, names)


def _attributes(holder: object, names: Iterable[str], depth: int = 3) -> Iterator[object]:
    """Without running any property of the user's."""
    for name in sorted(names):
        value = inspect.getattr_static(holder, name, None)
        if inspect.ismemberdescriptor(value) and not isinstance(holder, type):
            value = getattr(holder, name, None)
        elif isinstance(value, FunctionType) and name not in getattr(holder, "__dict__", ()):
            value = value.__get__(holder)
        elif (
            depth > 1
            and hasattr(value, "__dict__")
            and not (callable(value) or isinstance(value, Trainer) or inspect.ismodule(value))
        ):
            yield from _attributes(value, names, depth - 1)
        yield value


def _names(function: object) -> set[str]:
    """The globals and attributes that a function's code mentions."""
    return {name for code in _codes(function) for name in code.co_names}


def _codes(function: object) -> Iterator[CodeType]:
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is not None:
        yield code
        for constant in code.co_consts:
            yield from _codes(constant)
