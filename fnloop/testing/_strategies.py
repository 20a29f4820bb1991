"""hypothesis strategies for the values of the language."""

from __future__ import annotations

import functools
import importlib.util
import operator
from typing import TYPE_CHECKING, TypeVar

import fnloop as fl
from fnloop import Events

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

T = TypeVar("T")


def require_hypothesis() -> None:
    if importlib.util.find_spec("hypothesis") is None:
        raise ModuleNotFoundError(
            "This part of fnloop.testing needs hypothesis. Install it with: pip install hypothesis"
        )


def _opaque(strategy: SearchStrategy[T]) -> SearchStrategy[T]:
    """The same strategy with a short repr. hypothesis warns of a nested one's, at 100 kB."""
    from hypothesis import strategies as st

    @st.composite
    def nested(draw: DrawFn) -> T:
        return draw(strategy)

    return nested()


def ticks(*, max_count: int = 1_000_000) -> SearchStrategy[fl.Tick]:
    """Ticks of an iteration's event, with clocks that a run could have. Small counts are common.

    Example:
        >>> from hypothesis import find
        >>> find(testing.ticks(), lambda tick: tick.count > 2).count
        3
    """
    require_hypothesis()
    from hypothesis import strategies as st

    seconds = st.floats(0, 100) | st.integers(0, 10_000).map(float)
    return st.builds(
        tick_at,
        st.integers(1, min(40, max_count)) | st.integers(1, max_count),
        st.integers(1, 20) | st.integers(1, max_count),
        st.integers(1, 64),
        seconds,
        seconds,
    )


def tick_at(count: int, length: int, size: int, earlier: float, gap: float) -> fl.Tick:
    def clock(iteration: int, seconds: float) -> fl.Clock:
        if not iteration:
            return fl.Clock(samples=0)
        epochs, within = divmod(iteration - 1, length)
        return fl.Clock(iteration, epochs + 1, within + 1, length, seconds, iteration * size)

    now = clock(count, earlier + gap)
    return fl.Tick(count, now, clock(count - 1, earlier), now.epoch_iteration)


def odd_epoch(tick: fl.Tick) -> bool:
    return tick.now.epoch % 2 == 1


def square_count(tick: fl.Tick) -> bool:
    return round(float(tick.count**0.5)) ** 2 == tick.count


def filters(*, count_only: bool = False, max_count: int = 30) -> SearchStrategy[fl.Filter]:
    """Filters of every kind, nested with `&`, `|`, `~` and `shift`.

    Args:
        count_only: Leave out those that read the clock, the epoch or a predicate.
        max_count: The largest number that appears in them.

    Example:
        >>> from hypothesis import find
        >>> find(testing.filters(count_only=True), lambda each: each.counts(1) == ()).counts(1)
        ()
    """
    require_hypothesis()
    from hypothesis import strategies as st

    def combined(inner: SearchStrategy[fl.Filter]) -> SearchStrategy[fl.Filter]:
        return st.one_of(
            st.builds(operator.and_, inner, inner),
            st.builds(operator.or_, inner, inner),
            st.builds(operator.invert, inner),
        )

    n = st.integers(1, max_count)
    simple = st.one_of(
        st.builds(fl.every, n),
        st.lists(n, min_size=1, max_size=4).map(lambda counts: fl.at(*counts)),
        st.builds(fl.before, n),
        st.builds(fl.after, st.integers(0, max_count)),
        st.lists(n, min_size=2, max_size=2).map(lambda ends: fl.between(min(ends), max(ends))),
        st.builds(fl.geometric, n, st.sampled_from([1.01, 1.5, 2, 10])),
        st.sampled_from([fl.always, fl.never]),
    )
    by = st.integers(-max_count, max_count)
    of_count = st.recursive(
        simple, lambda inner: combined(inner) | st.builds(fl.Filter.shift, inner, by), max_leaves=5
    )
    of_count = _opaque(of_count)
    if count_only:
        return of_count
    of_clock = st.one_of(
        st.builds(fl.per_epoch, of_count),
        n.map(lambda period: fl.every(seconds=period / 2)),
        n.map(lambda period: fl.every(samples=period)),
        st.sampled_from([fl.where(odd_epoch), fl.where(square_count)]),
    )
    return _opaque(st.recursive(of_count | of_clock, combined, max_leaves=4))


def triggers(
    *, count_only: bool = False, max_count: int = 30
) -> SearchStrategy[fl.Trigger[fl.Moment]]:
    """Unions of the events of a successful run, bare or under `filters` of these arguments.

    Example:
        >>> from hypothesis import find
        >>> len(find(testing.triggers(), lambda each: len(each.events) == 2).events)
        2
    """
    require_hypothesis()
    from hypothesis import strategies as st

    choices: list[fl.Trigger[fl.Moment]] = [
        Events.ITERATION_COMPLETED,
        Events.ITERATION_STARTED,
        Events.EPOCH_COMPLETED,
        Events.EPOCH_STARTED,
        Events.COMPLETED,
        Events.STARTED,
    ]
    events = st.sampled_from(choices)
    filtered = st.builds(operator.call, events, filters(count_only=count_only, max_count=max_count))
    some = st.lists(filtered | events, min_size=1, max_size=3)
    return some.map(lambda parts: functools.reduce(operator.or_, parts))
