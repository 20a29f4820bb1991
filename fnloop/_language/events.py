"""Events, and the triggers that choose among their occurrences."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Final, Generic, Never, NoReturn, TypeVar, cast, final

import attrs

from fnloop import _arguments as arguments
from fnloop._arguments import Mode
from fnloop._language.filters import Filter, always, hashable, never, require_filter
from fnloop._language.moments import AfterStep, BeforeStep, Emitted, Failure, Moment, Published

M_co = TypeVar("M_co", bound=Moment, covariant=True)
N = TypeVar("N", bound=Moment)
P = TypeVar("P")


class Trigger(ABC, Generic[M_co]):
    """When a handler fires: an event, an event with a filter, or a union of those.

    The type parameter is the kind of moment that the handler gets.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def events(self) -> Mapping[Trigger[Moment], Filter]:
        """Each event that this trigger listens to, with the filter on it."""

    def __call__(self, only: Filter | None = None, /, **keywords: Never) -> Trigger[M_co]:
        """This trigger, at just those occurrences where the filter holds too."""
        if keywords or only is None:
            raise TypeError(
                f"An event takes a filter as its one argument. Write {self._corrected(keywords)}."
            )
        require_filter(only, "An event's argument")
        return _trigger({event: own & hashable(only) for event, own in self.events.items()})

    def __or__(self, other: Trigger[N]) -> Trigger[M_co | N]:
        require_trigger(other, "The right side of |")
        joined = dict(self.events)
        for event, only in other.events.items():
            joined[event] = joined[event] | only if event in joined else only
        return _trigger(joined)

    def __and__(self, other: Never) -> NoReturn:
        raise TypeError(
            "Triggers do not combine with &. Combine the filters inside the event: "
            "Events.ITERATION_COMPLETED(every(10) & after(100))."
        )

    def __bool__(self) -> NoReturn:
        raise TypeError("A trigger has no truth value, so `or` cannot join triggers. Write a | b.")

    def _corrected(self, keywords: Mapping[str, object]) -> str:
        """The call that ignite's keywords stand for."""
        spelling = {"once": "at", "event_filter": "where", "before": "before", "after": "after"}
        filters = [
            f"every({key}={value!r})"
            if key in ("seconds", "samples")
            else f"{spelling.get(key, 'every')}({'predicate' if callable(value) else repr(value)})"
            for key, value in keywords.items()
        ]
        return f"{self!r}({' & '.join(filters) or 'every(10)'})"


def require_trigger(value: object, what: str) -> None:
    if isinstance(value, Trigger):
        return
    if isinstance(value, Filter):
        remedy = f"Put the filter inside an event: Events.ITERATION_COMPLETED({value!r})."
    elif type(value).__module__.startswith("ignite."):
        remedy = (
            "That is ignite's. Use fnloop's Events; or, for ignite's handlers, fnloop.ignite.adapt."
        )
    else:
        remedy = "For example: Events.EPOCH_COMPLETED, or Events.ITERATION_COMPLETED(every(10))."
    raise TypeError(f"{what} must be an event or trigger, got {arguments.shown(value)}. {remedy}")


def _trigger(events: dict[Trigger[Moment], Filter]) -> Trigger[M_co]:
    """One form for each value, so that an event under `always` equals the bare event."""
    if list(events.values()) == [always]:
        return cast("Trigger[M_co]", next(iter(events)))
    return _Filtered(events)


@attrs.frozen(repr=False, eq=False)
class _Filtered(Trigger[M_co]):
    _events: dict[Trigger[Moment], Filter]

    @property
    def events(self) -> Mapping[Trigger[Moment], Filter]:
        return dict(self._events)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Filtered) and self._events == other._events

    def __hash__(self) -> int:
        return hash(frozenset(self._events.items()))

    def __repr__(self) -> str:
        return " | ".join(
            repr(event) if only == always else f"{event!r}({only!r})"
            for event, only in self._events.items()
        )


class _Bare(Trigger[M_co]):
    __slots__ = ()

    @property
    def events(self) -> Mapping[Trigger[Moment], Filter]:
        return {self: always}


@attrs.frozen(repr=False, eq=False)
class BuiltIn(_Bare[M_co]):
    """There is one of each, copies included, so identity is its value."""

    name: str

    def __repr__(self) -> str:
        return f"Events.{self.name}"

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (Events, self.name)  # Keeps `moment.event is Events.X` true for copies.


@final
class Events:
    """The events of every run."""

    STARTED: Final[Trigger[Moment]] = BuiltIn("STARTED")
    EPOCH_STARTED: Final[Trigger[Moment]] = BuiltIn("EPOCH_STARTED")
    ITERATION_STARTED: Final[Trigger[BeforeStep[object]]] = BuiltIn("ITERATION_STARTED")
    ITERATION_COMPLETED: Final[Trigger[AfterStep[object, object]]] = BuiltIn("ITERATION_COMPLETED")
    EPOCH_COMPLETED: Final[Trigger[Moment]] = BuiltIn("EPOCH_COMPLETED")
    COMPLETED: Final[Trigger[Moment]] = BuiltIn("COMPLETED")
    FAILED: Final[Trigger[Failure]] = BuiltIn("FAILED")


ITERATION_EVENTS: Final = frozenset[Trigger[Moment]](
    {Events.ITERATION_STARTED, Events.ITERATION_COMPLETED}
)


def chosen_iterations(when: Filter | Trigger[Moment], what: str, example: str) -> Filter:
    """A filter as it is, or those on an iteration's events, joined."""
    if isinstance(when, Filter):
        return hashable(when)
    if not (isinstance(when, Trigger) and ITERATION_EVENTS.issuperset(when.events)):
        raise TypeError(
            f"{what} chooses iterations, with a filter or an iteration event, but got "
            f"{arguments.shown(when)}. For example: {example}"
        )
    only = never
    for each in when.events.values():
        only |= each
    return only


@attrs.frozen(repr=False)
class Event(_Bare[Emitted[P]], Generic[P]):
    """An event of your own, raised by `Emit`. `Event[int]("name")` carries an int payload."""

    name: str

    def __attrs_post_init__(self) -> None:
        arguments.text(self.name, "An event's name", 'Event[int]("episode ended")')

    def __repr__(self) -> str:
        return f"Event({self.name!r})"


@attrs.frozen(repr=False)
class Publication(_Bare[Published]):
    metric: str | None

    def __repr__(self) -> str:
        return "published()" if self.metric is None else f"published({self.metric!r})"


@attrs.frozen(repr=False)
class Improvement(_Bare[Published]):
    metric: str
    mode: Mode

    def __repr__(self) -> str:
        return f"improved({self.metric!r}, mode={self.mode!r})"


def published(name: str | None = None) -> Trigger[Published]:
    """Fires for each final value of the named metric, or of every metric.

    Returns:
        A trigger, whose moment has the `name` and the `value`.

    Example:
        >>> saying = fl.on(fl.published(), lambda m: print(m.name, m.value))
        >>> result = fl.Loop(float).run([1, 3], fl.mean("loss", abs), saying)
        loss 2.0
    """
    if name is not None:
        arguments.text(name, "The metric's name", 'published("val/loss")')
    return Publication(name)


def improved(name: str, *, mode: Mode) -> Trigger[Published]:
    """Fires for each final value that beats all before it. NaN never does.

    Returns:
        A trigger, whose moment has the `name` and the `value`.

    Example:
        >>> saying = fl.on(fl.improved("loss", mode="min"), lambda m: print(m.epoch, m.value))
        >>> result = fl.Loop(float).run([2], fl.mean("loss", abs), saying, epochs=3)
        1 2.0
    """
    arguments.text(name, "The metric's name", 'improved("val/loss", mode="min")')
    return Improvement(name, arguments.direction(mode))
