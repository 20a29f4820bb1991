"""Checks on what users pass in. Each error names the cause and shows a corrected call."""

import functools
import inspect
import math
import numbers
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Literal, ParamSpec, SupportsIndex, TypeAlias, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Mode: TypeAlias = Literal["min", "max"]
"""Whether lower or higher values of a metric are better."""


class LoopWarning(UserWarning):
    """The category of every warning that fnloop gives."""


def warn(message: str) -> None:
    """Warn at the nearest line of the user's code."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    message = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    warnings.warn(message, LoopWarning, stacklevel=level)


def hinting(**ours: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function, so that another library's keywords get an error that names ours."""

    def decorate(fn: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(fn)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            for theirs in ours.keys() & keywords:
                corrected = f"{ours[theirs]}={shown(keywords[theirs])}"
                raise TypeError(f"{fn.__name__}() has no argument {theirs}. Write {corrected}.")
            return fn(*arguments, **keywords)

        return checked

    return decorate


def shown(value: object) -> str:
    """A value for a message: its repr if that is short, otherwise its type."""
    if inspect.isroutine(value):
        return f"the function {label_of(value)}"
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"a {type(value).__name__}"


def label_of(fn: object) -> str:
    """What tables, notes and profiles call a function."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]
    code = getattr(fn, "__code__", None)
    if name.endswith("<lambda>") and code:
        return f"<lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}>"
    return name


def whole(value: object, what: str, example: str, *, least: int | None = 1) -> int:
    if type(value) is int and (least is None or value >= least):
        return value
    bound = "" if least is None else f" of at least {least}"
    message = f"{what} must be a whole number{bound}, got {shown(value)}. For example: {example}"
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(message)
    try:
        number = operator.index(value)
    except TypeError:  # Every tensor and array has `__index__`, whatever it holds.
        raise TypeError(message) from None
    if least is not None and number < least:
        raise ValueError(message)
    return number


def real(
    value: object,
    what: str,
    example: str,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
) -> float:
    bounds = {"above": above, "at least": least, "below": below}
    wanted = " and ".join(f"{word} {n}" for word, n in bounds.items() if n is not None)
    message = f"{what} must be a finite number {wanted}, got {shown(value)}. For example: {example}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not (
        math.isfinite(number)
        and (above is None or number > above)
        and (least is None or number >= least)
        and (below is None or number < below)
    ):
        raise ValueError(message)
    return number


def text(value: object, what: str, example: str) -> str:
    if isinstance(value, str) and value:
        return value
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{what} must be a non-empty string, got {shown(value)}. For example: {example}")


def texts(values: object, what: str, example: str) -> tuple[str, ...]:
    """One string or several, as a tuple."""
    items = values if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    return tuple(text(item, what, example) for item in items)


def direction(value: object) -> Mode:
    if value == "min":
        return "min"
    if value == "max":
        return "max"
    raise ValueError(
        f'mode must be "min" or "max", got {shown(value)}. '
        'Use mode="min" for a loss and mode="max" for an accuracy.'
    )


def instance(value: object, kind: type, what: str, wanted: str, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be {wanted}, got {shown(value)}. For example: {example}")


def function(fn: object, what: str, parameters: tuple[str, ...], example: str) -> None:
    """Refuse `fn` unless a plain call with these positional arguments would run its body."""
    wanted = f"{what} must be a function of ({', '.join(parameters)})"
    if not callable(fn):
        raise TypeError(f"{wanted}, got {shown(fn)}. For example: {example}")
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{wanted}, but {label_of(fn)} is async and would never run. Drop `async`.")
    try:
        # A decorator may change the parameters, so the wrapper's own signature decides.
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # Some built-ins have no signature.
    try:
        signature.bind(*parameters)
    except TypeError:
        names = ", ".join(signature.parameters)
        raise TypeError(
            f"{wanted}, but {label_of(fn)} takes ({names}). For example: {example}"
        ) from None
