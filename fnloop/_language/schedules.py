"""The filters that users start from."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import overload

import attrs

from fnloop import _arguments as arguments
from fnloop._language.clock import Tick
from fnloop._language.filters import (
    NEVER,
    Filter,
    Reads,
    never,
    require_count_only,
    require_filter,
)


@overload
def every(n: int, /) -> Filter: ...
@overload
def every(*, seconds: float) -> Filter: ...
@overload
def every(*, samples: int) -> Filter: ...
def every(
    n: int | None = None, /, *, seconds: float | None = None, samples: int | None = None
) -> Filter:
    """At counts n, 2n, 3n, ...; or when the seconds or samples have reached a new multiple.

    Raises:
        TypeError: It is given no period, or several.

    Example:
        >>> fl.every(3).counts(10)
        (3, 6, 9)
    """
    if sum(given is not None for given in (n, seconds, samples)) != 1:
        raise TypeError(
            "every() takes exactly one period: every(10), every(seconds=60) or "
            "every(samples=1000). Join several with |."
        )
    if seconds is not None:
        return EverySeconds(arguments.real(seconds, "seconds", "every(seconds=60)", above=0))
    if samples is not None:
        return EverySamples(arguments.whole(samples, "samples", "every(samples=1000)"))
    return Every(arguments.whole(n, "The n of every(n)", "every(10), or every(seconds=0.5)"))


def at(*counts: int) -> Filter:
    """At exactly these counts.

    Example:
        >>> fl.at(4, 2).counts(5)
        (2, 4)
    """
    chosen = {arguments.whole(n, "A count of at()", "at(1, 10), or at(*counts)") for n in counts}
    return At(tuple(sorted(chosen))) if chosen else never


def before(n: int, /) -> Filter:
    """While the count is below `n`.

    Example:
        >>> fl.before(3).counts(5)
        (1, 2)
    """
    return Between(None, arguments.whole(n, "The n of before(n)", "before(100)") - 1)


def after(n: int, /) -> Filter:
    """Once the count is above `n`.

    Example:
        >>> fl.after(3).counts(5)
        (4, 5)
    """
    return Between(arguments.whole(n, "The n of after(n)", "after(100)", least=0) + 1, None)


def between(first: int, last: int, /) -> Filter:
    """From count `first` to count `last`, both included.

    Raises:
        ValueError: `last` is below `first`.

    Example:
        >>> fl.between(2, 4).counts(9)
        (2, 3, 4)
    """
    first = arguments.whole(first, "The first count of between()", "between(10, 20)")
    last = arguments.whole(last, "The last count of between()", "between(10, 20)", least=first)
    return Between(first, last)


def geometric(start: int, factor: float) -> Filter:
    """At `start`, `start * factor`, `start * factor**2`, ..., rounded, each count once.

    Example:
        >>> fl.geometric(1, 2).counts(10)
        (1, 2, 4, 8)
    """
    example = "geometric(1, 2)"
    return Geometric(
        arguments.whole(start, "start", example), arguments.real(factor, "factor", example, above=1)
    )


def per_epoch(inner: Filter, /) -> Filter:
    """A count-only filter, counted from the start of each epoch.

    Raises:
        TypeError: The filter reads the clock.

    Example:
        >>> first = Events.ITERATION_COMPLETED(fl.per_epoch(fl.at(1)))
        >>> result = fl.Loop(abs).run([1, 2], fl.on(first, lambda m: print(m.iteration)), epochs=2)
        1
        3
    """
    require_filter(inner, "The argument of per_epoch()")
    require_count_only(inner, "per_epoch()")
    return PerEpoch(inner)


def where(predicate: Callable[[Tick], bool], /) -> Filter:
    """Wherever a pure predicate of the tick holds. It is tested at every occurrence.

    Example:
        >>> fl.where(lambda tick: tick.count % 7 == 3)(fl.Tick(10))
        True
    """
    example = "where(lambda tick: tick.count % 7 == 3)"
    arguments.function(predicate, "The predicate", ("tick",), example)
    return Where(predicate)


class _OfCount(Filter):
    __slots__ = ()

    @property
    def _reads(self) -> Reads:
        return Reads.COUNT


@attrs.frozen(repr=False)
class Every(_OfCount):
    n: int

    def __call__(self, tick: Tick, /) -> bool:
        return tick.count % self.n == 0

    def __repr__(self) -> str:
        return f"every({self.n})"

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        if answer:
            return count + -count % self.n
        return NEVER if self.n == 1 else count


@attrs.frozen(repr=False)
class At(_OfCount):
    chosen: tuple[int, ...]

    def __call__(self, tick: Tick, /) -> bool:
        return self._next(tick.count, 0, True) == tick.count

    def __repr__(self) -> str:
        return f"at({', '.join(map(str, self.chosen))})"

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        if not answer:
            return count
        index = bisect_left(self.chosen, count)
        return self.chosen[index] if index < len(self.chosen) else NEVER


@attrs.frozen(repr=False)
class Between(_OfCount):
    first: int | None
    last: int | None

    def __call__(self, tick: Tick, /) -> bool:
        return (self.first or 1) <= tick.count and (self.last is None or tick.count <= self.last)

    def __repr__(self) -> str:
        if self.first is None:
            return f"before({(self.last or 0) + 1})"
        if self.last is None:
            return f"after({self.first - 1})"
        return f"between({self.first}, {self.last})"

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        first, last = self.first or 1, NEVER if self.last is None else self.last
        if answer:
            return max(count, first) if count <= last else NEVER
        return last + 1 if first <= count <= last else count


@attrs.frozen(repr=False)
class Geometric(_OfCount):
    start: int
    factor: float

    def __call__(self, tick: Tick, /) -> bool:
        return self._next(tick.count, 0, True) == tick.count

    def __repr__(self) -> str:
        return f"geometric({self.start}, {self.factor!r})"

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        if not answer:
            return count
        # The logarithm lands just short of the term, however slowly the series grows.
        power = max(int(math.log((count - 0.5) / self.start, self.factor)) - 1, 0)
        while (term := round(min(self.start * self.factor**power, NEVER))) < min(count, NEVER):
            power += 1
        return term


@attrs.frozen(repr=False)
class PerEpoch(Filter):
    inner: Filter

    def __call__(self, tick: Tick, /) -> bool:
        return self.inner(Tick(tick.epoch_count))

    def __repr__(self) -> str:
        return f"per_epoch({self.inner!r})"

    @property
    def _reads(self) -> Reads:
        return Reads.EPOCH

    def _next(self, count: int, epoch_base: int, answer: bool) -> int:
        return self.inner._next(count - epoch_base, 0, answer) + epoch_base


@attrs.frozen(repr=False)
class EverySeconds(Filter):
    period: float

    def __call__(self, tick: Tick, /) -> bool:
        return tick.now.seconds // self.period > tick.previous.seconds // self.period

    def __repr__(self) -> str:
        return f"every(seconds={self.period!r})"

    @property
    def _reads(self) -> Reads:
        return Reads.SECONDS


@attrs.frozen(repr=False)
class EverySamples(Filter):
    period: int

    def __call__(self, tick: Tick, /) -> bool:
        return (tick.now.samples or 0) // self.period > (tick.previous.samples or 0) // self.period

    def __repr__(self) -> str:
        return f"every(samples={self.period})"

    @property
    def _reads(self) -> Reads:
        return Reads.SAMPLES


@attrs.frozen(repr=False)
class Where(Filter):
    predicate: Callable[[Tick], bool]

    def __call__(self, tick: Tick, /) -> bool:
        return bool(self.predicate(tick))

    def __repr__(self) -> str:
        return f"where({arguments.label_of(self.predicate)})"
