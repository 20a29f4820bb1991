"""What shipped handlers tell the interpreter about themselves, and what it tells them."""

from collections.abc import Sequence
from typing import Final, TypeVar

T = TypeVar("T")

_QUIET: Final = "_fnloop_quiet"
_UPDATES: Final = "_fnloop_updates"
_GUARDS: Final = "_fnloop_guards_weights"


class Suspendable:
    """A scope's value that is told of a suspension before it closes, as no event tells of that."""

    suspended = False


def labelled(label: str, fn: T) -> T:
    """Give a local function the name that tables, notes and profiles show."""
    setattr(fn, "__qualname__", label)  # noqa: B010 - T does not declare the attribute
    return fn


def quiet(fn: T) -> T:
    """It gives no command on an iteration, so ranks need not meet after it."""
    setattr(fn, _QUIET, True)
    return fn


def is_quiet(fn: object) -> bool:
    return getattr(fn, _QUIET, None) is True


def updating(model: object, fn: T) -> T:
    """It changes the model, so a checkpoint must not leave that out."""
    setattr(fn, _UPDATES, (model,))
    return fn


def updated_by(fn: object) -> Sequence[object]:
    models = getattr(fn, _UPDATES, None)
    return models if isinstance(models, tuple) else ()


def guarding_weights(fn: T) -> T:
    """Beside it, each checkpoint checks that its weights are finite."""
    setattr(fn, _GUARDS, True)
    return fn


def guards_weights(fn: object) -> bool:
    return getattr(fn, _GUARDS, None) is True
