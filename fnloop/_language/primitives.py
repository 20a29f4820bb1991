"""The functions that build a plan's parts."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, overload

from typing_extensions import TypeVar

from fnloop import _arguments as arguments
from fnloop._language.clock import Clock, Status
from fnloop._language.commands import Reply
from fnloop._language.events import Trigger, chosen_iterations, require_trigger
from fnloop._language.filters import Filter
from fnloop._language.moments import AfterStep, BeforeStep, Moment
from fnloop._language.plan import (
    Alone,
    CountSamples,
    During,
    Fold,
    Handler,
    MainOnly,
    Observer,
    Plan,
    Resource,
    Scope,
    Stage,
    plan,
)

# With defaults, all overloads agree on a lambda that reads no batch, so mypy does not infer Any.
B = TypeVar("B", default=object)
O = TypeVar("O", default=object)
M = TypeVar("M", bound=Moment)
S = TypeVar("S")
T = TypeVar("T")

Names: TypeAlias = str | Iterable[str]
Declared: TypeAlias = Names | Callable[[], Iterable[str]]


class _AfterStepDecorator(Protocol):
    def __call__(self, fn: Callable[[AfterStep[B, O]], Reply], /) -> Plan[B, O]: ...


class _BeforeStepDecorator(Protocol):
    def __call__(self, fn: Callable[[BeforeStep[B]], Reply], /) -> Plan[B, object]: ...


# fmt: off
@overload
def on(
    when: Trigger[AfterStep[object, object]], fn: Callable[[AfterStep[B, O]], Reply], *,
    name: str | None = ..., stage: Stage = ..., publishes: Declared = ..., reads: Names = ...,
    label: str | None = ..., commands: bool = ..., updates: Iterable[object] = ...,
    rolls_back: bool = ...,
) -> Plan[B, O]: ...
@overload
def on(
    when: Trigger[BeforeStep[object]], fn: Callable[[BeforeStep[B]], Reply], *,
    name: str | None = ..., stage: Stage = ..., publishes: Declared = ..., reads: Names = ...,
    label: str | None = ..., commands: bool = ..., updates: Iterable[object] = ...,
    rolls_back: bool = ...,
) -> Plan[B, object]: ...
@overload
def on(
    when: Trigger[M], fn: Callable[[M], Reply], *,
    name: str | None = ..., stage: Stage = ..., publishes: Declared = ..., reads: Names = ...,
    label: str | None = ..., commands: bool = ..., updates: Iterable[object] = ...,
    rolls_back: bool = ...,
) -> Plan[object, object]: ...
@overload
def on(
    when: Trigger[AfterStep[object, object]], *,
    name: str | None = ..., stage: Stage = ..., publishes: Declared = ..., reads: Names = ...,
    label: str | None = ..., commands: bool = ..., updates: Iterable[object] = ...,
    rolls_back: bool = ...,
) -> _AfterStepDecorator: ...
@overload
def on(
    when: Trigger[BeforeStep[object]], *,
    name: str | None = ..., stage: Stage = ..., publishes: Declared = ..., reads: Names = ...,
    label: str | None = ..., commands: bool = ..., updates: Iterable[object] = ...,
    rolls_back: bool = ...,
) -> _BeforeStepDecorator: ...
@overload
def on(
    when: Trigger[M], *,
    name: str | None = ..., stage: Stage = ..., publishes: Declared = ..., reads: Names = ...,
    label: str | None = ..., commands: bool = ..., updates: Iterable[object] = ...,
    rolls_back: bool = ...,
) -> Callable[[Callable[[M], Reply]], Plan[object, object]]: ...
# fmt: on
def on(
    when: Trigger[Moment],
    fn: Callable[[Any], Reply] | None = None,
    *,
    name: str | None = None,
    stage: Stage = Stage.REACT,
    publishes: Declared = (),
    reads: Names = (),
    label: str | None = None,
    commands: bool = True,
    updates: Iterable[object] = (),
    rolls_back: bool = False,
) -> object:
    """Call `fn(moment)` whenever the trigger fires. Without `fn`, this is a decorator.

    Args:
        when: An event, an event with a filter, or a union of those.
        fn: It may return a command, or a tuple of commands.
        name: Shown in tables and errors, in place of the function's name. Unique in a run.
        stage: Where it runs among the handlers of one event.
        publishes: The metrics that it publishes, for the check before the run. A function that
            gives the names is asked again before each run.
        reads: Metrics that it shows when they exist. One that never does gets a warning.
        label: Shown like `name`, but several handlers may share it.
        commands: `False` promises that `fn` returns no command on an iteration's events, so that
            several ranks need not synchronise after it. A command there is then an error.
        updates: Models that `fn` changes. A checkpoint without a `state` gives each a key.
        rolls_back: Declares that `fn` may return `Rollback`. The run then needs a checkpoint plan,
            saves at its start, and keeps the best files that a rollback would need.

    Returns:
        A plan; or without `fn`, a decorator that makes one.

    Raises:
        TypeError: `fn` does not take one moment, or is async or a generator.

    Example:
        >>> stopping = fl.on(Events.ITERATION_COMPLETED(fl.at(2)), lambda m: fl.Stop("enough"))
        >>> fl.Loop(abs).run(range(9), stopping).iteration
        2
    """
    example = "fl.on(Events.EPOCH_COMPLETED, lambda moment: print(moment.epoch))"
    require_trigger(when, "The first argument of on()")
    _require_stage(stage)
    if name is not None:
        arguments.text(name, "name", 'name="report"')
    if callable(publishes):
        declared = publishes
    else:
        declared = arguments.texts(publishes, "A name in publishes", 'publishes="score"').__iter__
    read = arguments.texts(reads, "A name in reads", 'reads="loss"')
    arguments.instance(commands, bool, "commands", "True or False", "commands=False")
    if not isinstance(updates, Iterable) or hasattr(updates, "state_dict"):
        raise TypeError("updates must be a list of objects. For example: updates=[teacher]")
    updated = tuple(updates)

    def decorate(fn: Callable[[Moment], Reply]) -> Plan[object, object]:
        arguments.function(fn, "A handler", ("moment",), example)
        if inspect.isgeneratorfunction(fn):
            raise TypeError(
                f"The handler {arguments.label_of(fn)} is a generator and would never run. Return "
                "commands as a tuple; for set-up and tear-down, use fl.scope."
            )
        shown = name or _label(label, fn)
        return Handler(when, fn, name, shown, stage, declared, read, commands, updated, rolls_back)

    return decorate if fn is None else decorate(fn)


# fmt: off
@overload
def fold(
    name: str, when: Trigger[AfterStep[object, object]], initial: S,
    fn: Callable[[S, AfterStep[B, O]], S], *, reset: Trigger[Moment] | None = ...,
    stage: Stage = ..., publish: Callable[[S], object] | None = ...,
    merge: Callable[[list[S]], S] | None = ..., per: Trigger[Moment] | None = ...,
) -> Fold[S, B, O]: ...
@overload
def fold(
    name: str, when: Trigger[BeforeStep[object]], initial: S,
    fn: Callable[[S, BeforeStep[B]], S], *, reset: Trigger[Moment] | None = ...,
    stage: Stage = ..., publish: Callable[[S], object] | None = ...,
    merge: Callable[[list[S]], S] | None = ..., per: Trigger[Moment] | None = ...,
) -> Fold[S, B, object]: ...
@overload
def fold(
    name: str, when: Trigger[M], initial: S,
    fn: Callable[[S, M], S], *, reset: Trigger[Moment] | None = ...,
    stage: Stage = ..., publish: Callable[[S], object] | None = ...,
    merge: Callable[[list[S]], S] | None = ..., per: Trigger[Moment] | None = ...,
) -> Fold[S, object, object]: ...
# fmt: on
def fold(
    name: str,
    when: Trigger[Moment],
    initial: S,
    fn: Callable[[Any, Any], S],
    *,
    reset: Trigger[Moment] | None = None,
    stage: Stage = Stage.REACT,
    publish: Callable[[Any], object] | None = None,
    merge: Callable[[list[Any]], object] | None = None,
    per: Trigger[Moment] | None = None,
) -> Fold[S, Any, Any]:
    """Keep a state, as `state = fn(state, moment)`. Read it with `moment.state` or `result.state`.

    Args:
        name: Keys the saved state, and names the metric. Unique in a run.
        when: When to fold.
        initial: Plain data: numbers, strings, tensors, containers, attrs classes.
        fn: Returns the new state, and leaves the old one as it is.
        reset: When to go back to `initial`. On an event that does both, the reset comes first.
        stage: Where it runs among the handlers of one event.
        publish: Gives the metric's value from the state. After an iteration's event the value is
            running, until the epoch ends or is cut short. After any other it is final at once.
        merge: With several processes, joins the ranks' states for each final value.
        per: In place of each epoch's end, the value is final whenever this fires, and the state
            then goes back to `initial`.

    Returns:
        A plan, which is also the key for `moment.state` and `result.state`.

    Example:
        >>> total = fl.fold("total", Events.ITERATION_COMPLETED, 0, lambda n, m: n + m.output)
        >>> fl.Loop(abs).run([1, -2], total).state(total)
        3
    """
    example = 'fl.fold("steps", Events.ITERATION_COMPLETED, 0, lambda n, moment: n + 1)'
    arguments.text(name, "A fold's name", example)
    require_trigger(when, "The second argument of fold()")
    arguments.function(fn, "A fold's fn", ("state", "moment"), example)
    _require_stage(stage)
    if reset is not None:
        require_trigger(reset, "reset")
    if per is not None:
        require_trigger(per, "per")
    if publish is not None:
        arguments.function(publish, "publish", ("state",), "publish=lambda state: state")
    if merge is not None:
        arguments.function(merge, "merge", ("states",), "merge=sum")
    return Fold(name, when, initial, fn, reset, stage, publish, merge, per)


# fmt: off
@overload
def scope(
    factory: Callable[[Moment], AbstractContextManager[T]], *, name: str | None = ...,
    key: Hashable = ..., label: str | None = ...,
    on_end: Callable[[T, Status], object] | None = ...,
) -> Resource[T, object]: ...
@overload
def scope(
    factory: Callable[[Moment], AbstractContextManager[T]], *, name: str | None = ...,
    key: Hashable = ..., label: str | None = ...,
    on_end: Callable[[T, Status, str], object], with_reason: Literal[True],
) -> Resource[T, object]: ...
# fmt: on
def scope(
    factory: Callable[[Moment], AbstractContextManager[T]],
    *,
    name: str | None = None,
    key: Hashable = None,
    label: str | None = None,
    on_end: Callable[..., object] | None = None,
    with_reason: bool = False,
) -> Resource[T, object]:
    """Hold the context manager `factory(moment)` while the plan is active in a run.

    `moment.resource` gives its value. It sees the run's error, and cannot swallow it.

    Args:
        factory: Called anew for each run.
        name: The value's `state_dict`, if it has one, is saved under this name and restored when
            the run is resumed. Unique in a run.
        key: Scopes with equal keys share one value, also with inner runs. It opens when first
            needed, and closes with the outermost run.
        label: Shown in tables and errors, in place of the factory's name.
        on_end: Called as `on_end(value, status)` before the scope closes, when a run ends without
            an error. It is the only way to learn of a suspension, for which no event fires.
        with_reason: Call `on_end(value, status, reason)`.

    Returns:
        A plan, which is also the key for `moment.resource`.

    Raises:
        TypeError: It is given a context manager, and not a function that makes one.

    Example:
        >>> notes = fl.scope(lambda moment: open("notes.txt", "w"))
        >>> fl.Loop(abs).run([1], notes).resource(notes).closed
        True
    """
    _require_factory(factory, 'fl.scope(lambda moment: open("notes.txt", "a"))')
    if name is not None:
        arguments.text(name, "name", 'name="notes"')
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f'key must be hashable, got {arguments.shown(key)}. For example: key=("notes", path)'
        ) from None
    if on_end is not None:
        parameters = ("value", "status", "reason")[: 2 + with_reason]
        arguments.function(on_end, "on_end", parameters, f"lambda {', '.join(parameters)}: ...")
    return Scope(
        factory, name or _label(label, factory), name, key, on_end, with_reason=with_reason
    )


def during(
    when: Filter | Trigger[BeforeStep[object]],
    factory: Callable[[BeforeStep[B]], AbstractContextManager[T]],
    *,
    label: str | None = None,
) -> Resource[T, B]:
    """Hold the context manager `factory(moment)` around just the step, on the iterations chosen.

    `moment.resource` gives its value at that iteration's `ITERATION_COMPLETED`.

    Returns:
        A plan, which is also the key for `moment.resource`.

    Example:
        >>> off = fl.during(fl.at(2), lambda moment: torch.no_grad())
        >>> result = fl.Loop(lambda batch: print(torch.is_grad_enabled())).run([1, 2], off)
        True
        False
    """
    example = "fl.during(every(100), lambda moment: torch.autograd.detect_anomaly())"
    only = chosen_iterations(when, "during()", f"{example}. For a whole run, use fl.scope.")
    _require_factory(factory, example)
    untyped: Callable[[Any], AbstractContextManager[T]] = factory
    return During(untyped, _label(label, factory), only)


def count_samples() -> Plan[object, object]:
    """Run the `samples` clock. It counts from a run's start, so add this before the run.

    Example:
        >>> fl.Loop(len).run(torch.zeros(10).split(4), fl.count_samples()).samples
        10
    """
    return CountSamples()


def alone(*plans: Plan[B, O]) -> Plan[B, O]:
    """These plans, and no other of the loop's, for a trial that must leave no trace.

    It takes effect in the runs that start while it is there.

    Example:
        >>> loop = fl.Loop(float).using(fl.mean("a", abs))
        >>> loop.run([1], fl.alone(fl.mean("b", abs))).metrics
        {'b': 1.0}
    """
    members = plan(*plans)
    return plan(Alone(members.parts), members)


def main_only(*plans: Plan[B, O]) -> Plan[B, O]:
    """These plans on rank 0 alone. Their metrics and inner runs involve no other rank.

    Example:
        >>> saying = fl.main_only(fl.on(Events.COMPLETED, lambda m: print("rank", m.rank)))
        >>> result = fl.Loop(abs).run([1], saying)
        rank 0
    """
    members = plan(*plans)
    return plan(MainOnly(members.parts), members)


Kind = Literal["data", "step", "handler", "upkeep", "saving"]


class Span(NamedTuple):
    """One piece of a run's work, as an observer is told of it."""

    kind: Kind
    """`"upkeep"` is a fold being reset or made final, and `"saving"` the wait for a checkpoint."""
    name: str
    event: Trigger[Moment] | None
    """What the handler fired on."""
    clock: Clock
    seconds: float


Listener = TypeVar("Listener", bound=Callable[[Span], object])


def observe(
    factory: Callable[[Moment], AbstractContextManager[Listener]], *, label: str | None = None
) -> Resource[Listener, object]:
    """A scope whose value is called with a `Span` after each fetch, step and handler.

    Returns:
        A plan, which is also the key for `result.resource`.

    Example:
        >>> from contextlib import nullcontext
        >>> spans = []
        >>> result = fl.Loop(abs).run([1, 2], fl.observe(lambda m: nullcontext(spans.append)))
        >>> sum(span.kind == "step" for span in spans)
        2
    """
    _require_factory(factory, "fl.observe(lambda moment: nullcontext(print))")
    return Observer(factory, _label(label, factory), None, None, None)


def _label(label: str | None, fn: object) -> str:
    if label is None:
        return arguments.label_of(fn)
    return arguments.text(label, "label", 'label="report"')


def _require_stage(stage: object) -> None:
    arguments.instance(stage, Stage, "stage", "a member of fl.Stage", "stage=fl.Stage.REPORT")


def _require_factory(factory: object, example: str) -> None:
    if isinstance(factory, AbstractContextManager):
        raise TypeError(
            "Expected a function that makes a context manager, as each use needs a fresh one, "
            f"but got the context manager itself. For example: {example}"
        )
    arguments.function(factory, "The factory", ("moment",), example)
    if inspect.isgeneratorfunction(factory):
        raise TypeError(
            f"The factory {arguments.label_of(factory)} is a generator, not a context manager. "
            "Decorate it with @contextlib.contextmanager."
        )
