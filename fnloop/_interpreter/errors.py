"""Saying where an error happened, while leaving its type and traceback alone."""

import traceback
from contextlib import AbstractContextManager, suppress
from types import TracebackType
from typing import TypeVar

from fnloop import _arguments as arguments

T = TypeVar("T")


def note(error: BaseException, text: str) -> None:
    with suppress(AttributeError):  # A frozen exception takes no notes.
        error.add_note(f"fnloop: {text}")


def note_second(first: BaseException, second: BaseException, culprit: str) -> None:
    """Report an error from handling another. The first is the one that the caller gets."""
    if second is not first:
        details = "".join(traceback.format_exception(second, chain=False)).rstrip()
        note(first, f"while this error was handled, {culprit} raised too:\n{details}")


class Guarded(AbstractContextManager[T]):
    """A user's context manager, which sees an error but can neither swallow nor replace it."""

    def __init__(self, manager: AbstractContextManager[T], label: str) -> None:
        arguments.instance(
            manager,
            AbstractContextManager,
            f"What the factory {label} returns",
            "a context manager",
            "lambda moment: contextlib.nullcontext(value)",
        )
        self._manager = manager
        self._label = label

    def __enter__(self) -> T:
        return self._manager.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            self._manager.__exit__(kind, error, trace)
        except Exception as second:
            if error is None:
                note(second, f"raised while closing {self._label}")
                raise
            note_second(error, second, f"closing {self._label}")
