"""Triggers that will not fire as their author expects."""

from collections.abc import Sequence
from itertools import islice
from typing import Final

from fnloop import _arguments as arguments
from fnloop._checks.metrics import needed_by
from fnloop._data import sources
from fnloop._data.skipping import SkipSpec
from fnloop._interpreter.config import RunConfig
from fnloop._language.clock import Tick
from fnloop._language.events import ITERATION_EVENTS, Events, Trigger
from fnloop._language.filters import AllOf, AnyOf, Filter, Reads, always, candidates, never
from fnloop._language.moments import Moment
from fnloop._language.names import is_under
from fnloop._language.plan import AnyPlan, Fold, triggers_of
from fnloop._language.schedules import EverySamples, EverySeconds, PerEpoch

_MOST_PROBES: Final = 20_000
"""A filter that has not held after this many tests gets the benefit of the doubt."""


def before_the_run(parts: Sequence[AnyPlan], config: RunConfig) -> None:
    skips = any(isinstance(part, SkipSpec) for part in parts)
    for part in parts:
        for when in triggers_of(part):
            if problem := _problem_with(when, config, skips=skips):
                arguments.warn(f"In {part!r}, {problem}")
    needed = dict.fromkeys(name for part in parts for name in needed_by(part))
    for name in needed if needed and _has_no_epochs(config) else ():
        publishers = [p for p in parts if any(is_under(name, stem) for stem in p.publishes)]
        if publishers and all(map(_runs_until_the_epochs_end, publishers)):
            arguments.warn(
                f"The plan waits for final values of {name!r}, which come when an epoch ends, but "
                "the data has no length and may never. Pass epoch_length= to run(), or per= to "
                "fl.mean."
            )


def _runs_until_the_epochs_end(part: AnyPlan) -> bool:
    return (
        isinstance(part, Fold)
        and part.per is None
        and ITERATION_EVENTS.issuperset(part.when.events)
    )


def _problem_with(when: Trigger[Moment], config: RunConfig, *, skips: bool) -> str | None:
    events = when.events
    unfiltered = all(only is always for only in events.values())
    if unfiltered and Events.EPOCH_COMPLETED not in events:
        return None
    for only in events.values():
        if (mixed := _clock_and_count(only)) is not None:
            return (
                f"{mixed!r} drops most firings: it holds only if the clock reaches a new multiple "
                "on just such a count. Use one of the two, or join them with |."
            )
    epoch_end = Events.EPOCH_COMPLETED in events or (
        Events.EPOCH_STARTED in events and not _can_hold(events[Events.EPOCH_STARTED], 1, 1)
    )
    if epoch_end and ITERATION_EVENTS.isdisjoint(events) and _has_no_epochs(config):
        return (
            "the trigger waits for an epoch to end, but the data has no length and may never. "
            "Pass epoch_length= to run(), or use Events.ITERATION_COMPLETED(every(n))."
        )
    most = _most_occurrences(config, skips=skips)
    if not any(_can_hold(only, *most.get(event, (None, None))) for event, only in events.items()):
        bounds = ", ".join(f"{e!r} occurs at most {most[e][0]} times" for e in events if e in most)
        return (
            f"the trigger cannot fire in this run{f' ({bounds})' if bounds else ''}. "
            "Change its filter, or raise the run's limit."
        )
    return None


def _clock_and_count(only: Filter) -> Filter | None:
    if isinstance(only, AnyOf):
        return next((f for f in map(_clock_and_count, only.members) if f is not None), None)
    if isinstance(only, AllOf):
        clocked = any(isinstance(f, EverySeconds | EverySamples) for f in only.members)
        if clocked and any(_is_sparse(f) for f in only.members):
            return only
    return None


def _is_sparse(only: Filter) -> bool:
    """Whether a filter picks single counts, as `every(n)` does and `after(n)` does not."""
    inner = only.inner if isinstance(only, PerEpoch) else only
    if inner._reads:
        return False
    first = inner._next(1, 0, True)
    return inner._next(first + 1, 0, True) > first + 1


def _has_no_epochs(config: RunConfig) -> bool:
    unbounded = config.limits.epochs is None and config.epoch_length is None
    return unbounded and sources.length_of(config.data) is None and not sources.varies(config.data)


def _most_occurrences(
    config: RunConfig, *, skips: bool
) -> dict[Trigger[Moment], tuple[int, int | None]]:
    """How often each built-in event can occur: in the run, and in one epoch."""
    length = config.epoch_length or (
        None if sources.varies(config.data) else sources.length_of(config.data)
    )
    epochs, iterations = config.limits.epochs, config.limits.iterations
    most: dict[Trigger[Moment], tuple[int, int | None]] = dict.fromkeys(
        (Events.STARTED, Events.COMPLETED, Events.FAILED), (1, 1)
    )
    if config.start.clock.iteration:
        return {}  # The earlier run's epochs may have been of any length.
    if by_length := [n for n in (iterations, epochs and length and epochs * length) if n]:
        most |= dict.fromkeys(ITERATION_EVENTS, (min(by_length), length))
    for event, partial in ((Events.EPOCH_STARTED, True), (Events.EPOCH_COMPLETED, False)):
        bounds = [] if epochs is None else [epochs]
        if iterations and length and not skips:  # Skipped batches make epochs shorter.
            bounds.append(-(-iterations // length) if partial else iterations // length)
        if bounds:
            most[event] = (min(bounds), 1)
    return most


def _can_hold(only: Filter, in_run: int | None, in_epoch: int | None) -> bool:
    if only == never or in_run == 0:
        return False
    if isinstance(only, PerEpoch):
        return _can_hold(only.inner, min(filter(None, (in_run, in_epoch)), default=None), None)
    if only._reads != Reads.COUNT:
        members = only.members if isinstance(only, AllOf | AnyOf) else ()
        pick = any if isinstance(only, AnyOf) else all
        return pick(_can_hold(member, in_run, in_epoch) for member in members)
    counts = candidates(only, in_run or 2**61)
    return any(only(Tick(n)) for n in islice(counts, _MOST_PROBES)) or next(counts, 0) > 0
