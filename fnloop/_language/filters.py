"""Filters, and the algebra that combines them."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Final, NoReturn

import attrs

from fnloop import _arguments as arguments
from fnloop._language.clock import Tick

NEVER: Final = 2**62
"""A count that no run reaches."""


class Reads(enum.Flag):
    """What a filter looks at, besides the count."""

    COUNT = 0
    EPOCH = enum.auto()
    SECONDS = enum.auto()
    SAMPLES = enum.auto()
    ANYTHING = enum.auto()
    CLOCK = SECONDS | SAMPLES | ANYTHING


class Filter(ABC):
    """A pure function of a `Tick` that says whether a handler fires.

    Combine filters with `&`, `|` and `~`. For one of your own, use `where`, or subclass this as a
    frozen attrs class with a `__call__`.
    """

    __slots__ = ()

    @abstractmethod
    def __call__(self, tick: Tick, /) -> bool: ...

    def __and__(self, other: Filter) -> Filter:
        return AllOf.of(self, other)

    def __or__(self, other: Filter) -> Filter:
        return AnyOf.of(self, other)

    def __invert__(self) -> Filter:
        return Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A filter has no truth value, so `and`, `or` and `not` cannot combine filters. "
            "Write f & g, f | g or ~f."
        )

    def shift(self, by: int, /) -> Filter:
        """This filter, `by` occurrences later (or earlier, if negative)."""
        by = arguments.whole(by, "The shift", "every(10).shift(1)", least=None)
        require_count_only(self, "shift()")
        # Shifts add up, except that counts moved to before the start do not come back.
        if isinstance(self, Shifted) and not self.by < 0 < by:
            return self.inner.shift(self.by + by)
        return Shifted(self, by) if by else self

    def counts(self, up_to: int, /) -> tuple[int, ...]:
        """The counts from 1 to `up_to` at which this count-only filter holds."""
        up_to = arguments.whole(up_to, "The last count", "every(10).counts(100)", least=0)
        require_count_only(self, "counts()")
        return tuple(count for count in candidates(self, up_to) if self(Tick(count)))

    @property
    def _reads(self) -> Reads:
        return Reads.ANYTHING

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        """The first count from `count` on at which this filter may give `answer`.

        Too low is safe and only costs a test, so nothing here searches, and a filter that never
        holds cannot hang. `epoch_base` is the number of occurrences before this epoch.
        """
        return count


def candidates(count_only: Filter, up_to: int) -> Iterator[int]:
    """Every count up to `up_to` at which the filter may hold."""
    count = 0
    while (count := count_only._next(count + 1, 0, True)) <= up_to:
        yield count


def require_filter(value: object, what: str) -> None:
    if isinstance(value, Filter):
        return
    if isinstance(value, int):
        remedy = f"Write every({value}) or at({value})."
    elif callable(value) and not hasattr(value, "events"):
        remedy = "Call it if it builds a filter, as in every(10); wrap a predicate in where(...)."
    else:
        remedy = "A filter goes inside its event: Events.ITERATION_COMPLETED(every(2) | at(1))."
    raise TypeError(f"{what} must be a filter, got {arguments.shown(value)}. {remedy}")


def require_count_only(candidate: Filter, what: str) -> None:
    if candidate._reads:
        raise TypeError(
            f"{what} needs a filter of the count alone, but {candidate!r} reads more than that. "
            "Apply it to the count-only part, and combine the result with & or |."
        )


def _operand(inner: Filter) -> str:
    return f"({inner!r})" if isinstance(inner, _Combination) else repr(inner)


@attrs.frozen(repr=False)
class Constant(Filter):
    holds: bool

    def __call__(self, tick: Tick, /) -> bool:
        return self.holds

    def __invert__(self) -> Filter:
        return never if self.holds else always

    def __repr__(self) -> str:
        return "always" if self.holds else "never"

    @property
    def _reads(self) -> Reads:
        return Reads.COUNT

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        return count if answer == self.holds else NEVER


always: Final[Filter] = Constant(True)
"""Holds at every occurrence."""
never: Final[Filter] = Constant(False)
"""Holds at none."""


@attrs.frozen(repr=False)
class Not(Filter):
    inner: Filter

    def __call__(self, tick: Tick, /) -> bool:
        return not self.inner(tick)

    def __invert__(self) -> Filter:
        return self.inner

    def __repr__(self) -> str:
        return f"~{_operand(self.inner)}"

    @property
    def _reads(self) -> Reads:
        return self.inner._reads

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        return self.inner._next(count, epoch_base, not answer)


@attrs.frozen(repr=False)
class Shifted(Filter):
    inner: Filter
    by: int

    def __call__(self, tick: Tick, /) -> bool:
        return tick.count > self.by and self.inner(Tick(tick.count - self.by))

    def __repr__(self) -> str:
        inner = f"({self.inner!r})" if isinstance(self.inner, Not) else _operand(self.inner)
        return f"{inner}.shift({self.by})"

    @property
    def _reads(self) -> Reads:
        return Reads.COUNT

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        if count <= self.by and not answer:
            return count
        return self.inner._next(max(count - self.by, 1), 0, answer) + self.by


@attrs.frozen(repr=False, eq=False)
class _Combination(Filter):
    """A flat set of filters. Their order is kept for the repr, and is not part of the value."""

    _members: dict[Filter, None]

    _symbol: ClassVar[str]
    _decisive: ClassVar[bool]
    """The answer that a single member can force."""

    @classmethod
    def of(cls, left: Filter, right: Filter) -> Filter:
        require_filter(right, f"The right side of {cls._symbol}")
        members: dict[Filter, None] = {}
        for side in (left, right):
            members.update(side._members if isinstance(side, cls) else {hashable(side): None})
        if Constant(cls._decisive) in members:
            return Constant(cls._decisive)
        members.pop(Constant(not cls._decisive), None)
        return cls(members) if len(members) > 1 else next(iter(members), left)

    @property
    def members(self) -> tuple[Filter, ...]:
        return tuple(self._members)

    def __call__(self, tick: Tick, /) -> bool:
        for member in self._members:
            if bool(member(tick)) is self._decisive:
                return self._decisive
        return not self._decisive

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._members == other._members

    def __hash__(self) -> int:
        return hash((self._decisive, frozenset(self._members)))

    def __repr__(self) -> str:
        return f" {self._symbol} ".join(map(_operand, self._members))

    @property
    def _reads(self) -> Reads:
        reads = Reads.COUNT
        for each in {member._reads for member in self._members}:
            reads |= each
        return reads

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        pick = min if answer is self._decisive else max
        return pick([member._next(count, epoch_base, answer) for member in self._members])


class AllOf(_Combination):
    __slots__ = ()
    _symbol = "&"
    _decisive = False


class AnyOf(_Combination):
    __slots__ = ()
    _symbol = "|"
    _decisive = True


def hashable(candidate: Filter) -> Filter:
    try:
        hash(candidate)
    except TypeError as error:
        raise TypeError(
            f"Filters are values and must be hashable, but {candidate!r} is not ({error}). "
            "Make its class frozen, with tuples in place of lists."
        ) from None
    return candidate
