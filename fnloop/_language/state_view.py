"""An immutable mapping that takes a new version in constant time.

A state view is a dict that nobody changes, or the first changes in a `Journal`. Every fold makes a
version for the handlers after it, so copying a dict each time would be quadratic in their number.

Its keys are folds (to a `Folded`), scopes (to their value) and names (to a final value).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Never, TypeAlias, TypeVar, cast

if TYPE_CHECKING:
    from fnloop._language.plan import Fold, Resource

T = TypeVar("T")


class Journal(NamedTuple):
    """Changes to a dict. It only grows, and holds each key once."""

    base: dict[object, object]
    places: dict[object, int]
    values: list[object]


StateView: TypeAlias = dict[object, object] | tuple[Journal, int]
Folded: TypeAlias = tuple[object, bool]
"""A fold's state, and whether its published value is still running."""


def flattened(view: StateView) -> dict[object, object]:
    if isinstance(view, dict):
        return view
    (base, places, values), count = view
    return base | dict(zip(list(places), values[:count], strict=False))


def state(view: StateView, fold: Fold[T, Never, Never]) -> T:
    if not hasattr(fold, "initial"):
        raise TypeError(f"state() takes the very value that fl.fold() returned, got {fold!r}.")
    remedy = "Add this same fold to the loop, with using(), attach() or run()."
    return cast("tuple[T, bool]", _find(view, fold, remedy))[0]


def resource(view: StateView, scope: Resource[T, Never]) -> T:
    if not hasattr(scope, "factory"):
        raise TypeError(
            f"resource() takes the very value that fl.scope() or fl.during() returned, "
            f"got {scope!r}."
        )
    remedy = (
        "Add this same scope to the loop, before any scope that reads it. "
        "The value of a during() exists only after the steps that it chose."
    )
    return cast("T", _find(view, scope, remedy))


def _find(view: StateView, key: object, remedy: str) -> object:
    if isinstance(view, tuple):
        (view, places, values), count = view
        if (place := places.get(key, count)) < count:
            return values[place]
    try:
        return view[key]
    except KeyError:
        raise LookupError(f"{key!r} has no value at this point of the run. {remedy}") from None
