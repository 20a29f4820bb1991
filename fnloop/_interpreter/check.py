"""Finding wiring mistakes, before the first step wherever that is possible."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import Final

from fnloop import _arguments as arguments
from fnloop._interpreter.board import Board, running_in
from fnloop._interpreter.job import Job
from fnloop._interpreter.snapshot import Phase
from fnloop._language.clock import Tick
from fnloop._language.events import ITERATION_EVENTS, Events, Improvement, Publication, Trigger
from fnloop._language.filters import AllOf, AnyOf, Filter, Reads, always, candidates, never
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, Handler, triggers_of
from fnloop._language.schedules import EverySamples, EverySeconds, PerEpoch
from fnloop._support import ranks, sources

_SIMILAR: Final = 0.7
_MOST_PROBES: Final = 20_000
"""A filter that has not held after this many tests gets the benefit of the doubt."""


def data(job: Job) -> None:
    sources.require_iterable(job.data, "loop.run(DataLoader(dataset, batch_size=32), epochs=10)")
    if not any(length != 0 for length in ranks.gather(sources.length_of(job.data))):
        raise sources.no_batches()
    epochs = job.limits.epochs or 1
    passes = epochs - job.start.clock.epoch + (job.start.phase is Phase.IN_EPOCH)
    if passes > 1 and job.epoch_length is None and sources.is_one_shot(job.data):
        raise ValueError(
            f"The data is a {type(job.data).__name__}, which can be read only once, but "
            f"epochs={epochs}. Pass data that can be read again, as in loop.run(list(data), "
            f"epochs={epochs}), or cut the stream into epochs with epoch_length=."
        )


def before_the_run(parts: Sequence[AnyPlan], job: Job) -> None:
    names(parts, list)
    declared = _declared(parts)
    for part in parts:
        for name in part.reads if isinstance(part, Handler) else ():
            is_stem = any(_within(known, name) for known in declared)
            if not is_stem and (near := _near_miss(name, declared)):
                arguments.warn(_misspelt(part, name, near, declared))
        for when in triggers_of(part):
            if problem := _problem_with(when, job):
                arguments.warn(f"In {part!r}, {problem}")


def names(parts: Sequence[AnyPlan], others: Callable[[], Iterable[AnyPlan]]) -> None:
    """Refuse a needed metric whose name is close to, but not, a declared one."""
    needs = [(part, name) for part in parts for name in _needed_by(part)]
    declared = _declared([*parts, *others()]) if needs else {}
    for part, name in needs:
        if near := _near_miss(name, declared):
            raise ValueError(_misspelt(part, name, near, declared))


def at_the_end(parts: Sequence[AnyPlan], board: Board) -> None:
    known = f"These were: {[*board.history]}."
    for part in parts:
        for name in _needed_by(part):
            if name not in board.history:
                whole = " as a number" if name in board.live else ""
                raise ValueError(
                    f"{part!r} needs the metric {name!r}, which was never published{whole}. "
                    f"{known} Correct the name, or have what publishes it fire before the end."
                )
        for name in part.reads if isinstance(part, Handler) else ():
            seen = [*board.finals(), *running_in(board.live)]
            missing = not any(_within(metric, name) for metric in seen)
            if missing and not _near_miss(name, _declared(parts)):
                arguments.warn(
                    f"{part!r} shows the metric {name!r}, never published. {known} "
                    "Correct the name, or add what publishes it."
                )


def _needed_by(part: AnyPlan) -> list[str]:
    events = [event for when in triggers_of(part) for event in when.events]
    return [e.metric for e in events if isinstance(e, Publication | Improvement) and e.metric]


def _declared(parts: Iterable[AnyPlan]) -> dict[str, None]:
    return dict.fromkeys(name for part in parts for name in part.publishes)


def _within(name: str, stem: str) -> bool:
    return name == stem or name.startswith(f"{stem}/")


def _near_miss(name: str, declared: Collection[str]) -> str | None:
    if name in declared or any(_within(name, known) for known in declared):
        return None
    # Only as much of the name as was declared is compared: a dict's keys come after that.
    likeness = {
        known: max(
            difflib.SequenceMatcher(None, form.casefold(), known.casefold()).ratio()
            for form in (name, "/".join(name.split("/")[: known.count("/") + 1]))
        )
        for known in declared
    }
    near = [
        known for known in declared if likeness[known] >= _SIMILAR or known.endswith(f"/{name}")
    ]
    return max(near, key=likeness.__getitem__, default=None)


def _misspelt(part: AnyPlan, name: str, near: str, declared: Iterable[str]) -> str:
    return (
        f"{part!r} names the metric {name!r}, which nothing declares. Did you mean {near!r}? "
        f"The declared ones are {[*declared]}. If a handler of yours publishes it, say so with "
        f"fl.on(..., publishes={name!r})."
    )


def _problem_with(when: Trigger[Moment], job: Job) -> str | None:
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
    if epoch_end and ITERATION_EVENTS.isdisjoint(events) and _has_no_epochs(job):
        return (
            "the trigger waits for an epoch to end, but the data has no length and may never. "
            "Pass epoch_length= to run(), or use Events.ITERATION_COMPLETED(every(n))."
        )
    most = _most_occurrences(job)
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


def _has_no_epochs(job: Job) -> bool:
    unbounded = job.limits.epochs is None and job.epoch_length is None
    return unbounded and sources.length_of(job.data) is None and not sources.varies(job.data)


def _most_occurrences(job: Job) -> dict[Trigger[Moment], tuple[int, int | None]]:
    """How often each built-in event can occur: in the run, and in one epoch."""
    length = job.epoch_length or (None if sources.varies(job.data) else sources.length_of(job.data))
    epochs, iterations = job.limits.epochs, job.limits.iterations
    most: dict[Trigger[Moment], tuple[int, int | None]] = dict.fromkeys(
        (Events.STARTED, Events.COMPLETED, Events.FAILED), (1, 1)
    )
    if job.start.clock.iteration:
        return {}  # The earlier run's epochs may have been of any length.
    if by_length := [n for n in (iterations, epochs and length and epochs * length) if n]:
        most |= dict.fromkeys(ITERATION_EVENTS, (min(by_length), length))
    for event, partial in ((Events.EPOCH_STARTED, True), (Events.EPOCH_COMPLETED, False)):
        bounds = [] if epochs is None else [epochs]
        if iterations and length:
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
