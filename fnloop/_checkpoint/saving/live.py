"""Reading a store while its run writes and deletes files."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Final, ParamSpec, TypeVar

from fnloop._checkpoint.stores.protocol import VanishedError

P = ParamSpec("P")
T = TypeVar("T")

_ATTEMPTS: Final = 50


def while_it_writes(read: Callable[P, T]) -> Callable[P, T]:
    """Begin the function again whenever a file that it has listed is deleted under it."""

    @functools.wraps(read)
    def repeating(*given: P.args, **keywords: P.kwargs) -> T:
        for _ in range(_ATTEMPTS):
            with suppress(VanishedError):
                return read(*given, **keywords)
        return read(*given, **keywords)

    return repeating
