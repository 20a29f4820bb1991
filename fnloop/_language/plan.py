"""Plans, and the frozen specs that they consist of."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Final, Generic, Never, NoReturn, TypeAlias, TypeVar, cast

import attrs

from fnloop import _arguments as arguments
from fnloop._language.events import Events, Trigger
from fnloop._language.filters import Filter, Reads
from fnloop._language.moments import Moment
from fnloop._language.names import Claims
from fnloop._tables import Table, Tabular

B = TypeVar("B")
O = TypeVar("O")
B_contra = TypeVar("B_contra", contravariant=True)
O_contra = TypeVar("O_contra", contravariant=True)
T_co = TypeVar("T_co", covariant=True)


class Stage(enum.IntEnum):
    """The order in which the handlers of one event run."""

    UPDATE = 1
    """Changes to the model or optimizer: EMA, schedules."""
    MEASURE = 2
    """Metrics and evaluation."""
    REACT = 3
    """The default."""
    REPORT = 4
    """Logs and bars."""


class Plan(Tabular, Generic[B_contra, O_contra]):
    """What happens around a step that takes a `B` and returns an `O`. Build one with `plan`.

    Printing it gives a table of its handlers, in the order they run.
    """

    __slots__ = ()

    @property
    def parts(self) -> tuple[Plan[B_contra, O_contra], ...]:
        """The primitives that this plan consists of, in order."""
        return (self,)

    @property
    def publishes(self) -> tuple[str, ...]:
        """The names of the metrics that this plan declares."""
        return ()

    def __add__(self, other: Never) -> NoReturn:
        raise TypeError("Plans do not add, as + would lose their types. Write fl.plan(a, b).")

    def _table(self) -> Table:
        from fnloop._language.outline import table_of  # It needs the classes below.

        return table_of(self)


AnyPlan: TypeAlias = Plan[Never, Never]


@attrs.frozen(repr=False)
class Composite(Plan[B_contra, O_contra]):
    """A plan of no part or of several. A single part is its own plan, so equal plans are alike."""

    _parts: tuple[Plan[B_contra, O_contra], ...]

    @property
    def parts(self) -> tuple[Plan[B_contra, O_contra], ...]:
        return self._parts

    @property
    def publishes(self) -> tuple[str, ...]:
        return tuple(name for part in self._parts for name in part.publishes)

    def __repr__(self) -> str:
        return f"plan({', '.join(map(repr, self._parts))})"


def plan(*parts: Plan[B, O]) -> Plan[B, O]:
    """Several plans as one. Composition is associative, and `plan()` is its identity.

    Raises:
        ValueError: Two parts have one name or metric.

    Example:
        >>> fl.plan(fl.mean("loss", abs), fl.mean("accuracy", abs)).publishes
        ('loss', 'accuracy')
    """
    joined = joined_unchecked(parts)
    Claims().add(joined)
    return joined


def joined_unchecked(parts: Iterable[Plan[B, O]]) -> Plan[B, O]:
    """Several plans as one, without the check that their names are unique."""
    flat = tuple(spec for part in parts for spec in _primitives_of(_required(part)))
    return flat[0] if len(flat) == 1 else Composite(flat)


def _primitives_of(given: Plan[B, O]) -> Iterable[Plan[B, O]]:
    if isinstance(given, (Composite, *_PRIMITIVES)):
        return given.parts
    if any(part is given for part in given.parts):
        raise TypeError(
            f"A run cannot interpret the class {type(given).__name__}, and would ignore it. Build "
            "the plan from fl.on, fl.fold and fl.scope, or return such plans from its `parts`."
        )
    return joined_unchecked(given.parts).parts


def _required(part: Plan[B, O]) -> Plan[B, O]:
    given = cast("object", part)
    if isinstance(given, Plan):
        return part
    if isinstance(given, list | tuple):
        remedy = "Unpack the list: loop.using(*plans)."
    elif isinstance(given, Trigger):
        remedy = f"Pair it with a handler: fl.on({given!r}, handler)."
    elif isinstance(given, int):
        remedy = f"Limits are keywords: loop.run(data, epochs={given})."
    elif callable(given) and str(getattr(given, "__module__", "")).startswith("fnloop."):
        remedy = "Call it with all its arguments, as in fl.progress() or fl.on(when, handler)."
    elif callable(given):
        remedy = f"Say when it runs: fl.on(Events.EPOCH_COMPLETED, {arguments.label_of(given)})."
    else:
        remedy = "Plans come from fl.on, fl.mean, fl.log and their like."
    raise TypeError(f"Expected a plan, got {arguments.shown(given)}. {remedy}")


@attrs.frozen(eq=False, repr=False)
class Handler(Plan[B_contra, O_contra]):
    when: Trigger[Moment]
    fn: Callable[[Moment], object]
    name: str | None
    label: str
    stage: Stage
    declared: Callable[[], Iterable[str]]
    reads: tuple[str, ...]
    commands: bool
    updates: tuple[object, ...]
    rolls_back: bool

    @property
    def publishes(self) -> tuple[str, ...]:
        return tuple(self.declared())

    def lasting_label(self) -> str:
        """Its label. A lambda's has its events and the names that it uses, in place of its line."""
        if not self.label.startswith("<lambda at "):
            return self.label
        code = getattr(getattr(self.fn, "func", self.fn), "__code__", None)
        names = sorted((*code.co_names, *code.co_freevars)) if code else []
        return f"<lambda of {' '.join(names)} on {sorted(map(repr, self.when.events))}>"

    def __repr__(self) -> str:
        return f"on({self.when!r}, {self.label})"


@attrs.frozen(eq=False, repr=False)
class Fold(Plan[B_contra, O_contra], Generic[T_co, B_contra, O_contra]):
    """A plan with a state that the run owns. Build one with `fold`."""

    name: str
    when: Trigger[Moment]
    initial: T_co
    fn: Callable[[object, Moment], object]
    reset: Trigger[Moment] | None
    stage: Stage
    publish: Callable[[object], object] | None
    merge: Callable[[list[object]], object] | None
    per: Trigger[Moment] | None

    @property
    def label(self) -> str:
        return self.name

    @property
    def publishes(self) -> tuple[str, ...]:
        return () if self.publish is None else (self.name,)

    def __repr__(self) -> str:
        return f"fold({self.name!r}, {self.when!r})"


@attrs.frozen(eq=False, repr=False)
class Resource(Plan[B_contra, object], Generic[T_co, B_contra]):
    """A plan that holds a context manager. Build one with `scope` or `during`."""

    factory: Callable[[Moment], AbstractContextManager[T_co]]
    label: str


@attrs.frozen(eq=False, repr=False)
class Scope(Resource[T_co, object]):
    name: str | None
    key: Hashable
    on_end: Callable[..., object] | None
    with_reason: bool = attrs.field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"scope({self.label})"


@attrs.frozen(eq=False, repr=False)
class Observer(Scope[T_co]):
    def __repr__(self) -> str:
        return f"observe({self.label})"


@attrs.frozen(eq=False, repr=False)
class During(Resource[T_co, B_contra]):
    only: Filter

    def __repr__(self) -> str:
        return f"during({self.only!r}, {self.label})"


@attrs.frozen(eq=False, repr=False)
class CountSamples(Plan[object, object]):
    def __repr__(self) -> str:
        return "count_samples()"


@attrs.frozen(eq=False, repr=False)
class Alone(Plan[object, object]):
    members: tuple[AnyPlan, ...]

    def __repr__(self) -> str:
        return "alone()"


@attrs.frozen(eq=False, repr=False)
class MainOnly(Plan[object, object]):
    members: tuple[AnyPlan, ...]

    def __repr__(self) -> str:
        return "main_only()"


class ServiceSpec(Plan[object, object]):
    """The base of parts, such as a checkpoint's, that the interpreter only hands to a service.

    They are active on every rank, even inside `main_only`, as services act on all ranks together.
    """

    __slots__ = ()


_PRIMITIVES: Final = (Handler, Fold, Scope, During, CountSamples, Alone, MainOnly, ServiceSpec)


def active(plans: Sequence[AnyPlan]) -> Sequence[AnyPlan]:
    """Each plan, without the parts that an `alone` among them switches off."""
    marks = [part for each in plans for part in each.parts if isinstance(part, Alone)]
    if not marks:
        return plans
    kept = {part for mark in marks for part in mark.members}
    return [joined_unchecked(part for part in each.parts if part in kept) for each in plans]


def triggers_of(part: AnyPlan) -> tuple[Trigger[Moment], ...]:
    """The triggers that a primitive was given: the one that it fires on comes first."""
    if isinstance(part, Fold):
        return tuple(each for each in (part.when, part.reset, part.per) if each is not None)
    if isinstance(part, Handler):
        return (part.when,)
    return (Events.ITERATION_STARTED(part.only),) if isinstance(part, During) else ()


def reads_samples(part: AnyPlan) -> bool:
    """Whether one of its filters needs the `samples` clock."""
    filters = (only for when in triggers_of(part) for only in when.events.values())
    return any(only._reads & Reads.SAMPLES for only in filters)
