"""Which plans are active in a run: putting their parts on the channels, and taking them off."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Literal, Never, cast

import attrs

from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.channel import BoundHandler, Channel
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.folding import FoldRunner, fold_states
from fnloop._interpreter.scopes import Scopes
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.events import Events, Trigger
from fnloop._language.filters import Filter
from fnloop._language.moments import Moment
from fnloop._language.plan import (
    AnyPlan,
    During,
    Fold,
    Handler,
    MainOnly,
    Observer,
    Scope,
    ServiceSpec,
    Stage,
)
from fnloop._language.primitives import Span
from fnloop._language.state_view import Folded

_ENDS = Events.EPOCH_COMPLETED | Events.COMPLETED


@attrs.define(eq=False)
class _ActivePlan:
    key: int
    plan: AnyPlan
    withdrawn: bool = False
    main_only: bool = False
    """Whether the part being activated is for rank 0 only."""
    detached: set[int] = attrs.Factory(set)
    """The indices of the parts that returned `Detach`."""
    handlers: list[BoundHandler] = attrs.Factory(list)
    folds: list[AnyPlan] = attrs.Factory(list)
    undo: ExitStack = attrs.Factory(ExitStack)


def silent(moment: Moment) -> None:
    """Replaces a closed handler, which may already be chosen for the event under way."""


class ActivePlans:
    """Binds the handlers, folds and scopes of each plan, from its admission to its withdrawal."""

    def __init__(
        self,
        clock: RunClock,
        bus: EventBus,
        scopes: Scopes,
        alone: Callable[[Any], Any],
        start: Snapshot,
    ) -> None:
        self._alone = alone
        self._clock = clock
        self._run_state = clock.state
        self._bus = bus
        self._scopes = scopes
        self._thread = threading.get_ident()
        self._active: dict[int, _ActivePlan] = {}
        self._orders = itertools.count()
        self._saved_folds = dict(start.folds)
        self._saved_detached = start.detached
        self.changes: deque[_ActivePlan] = deque()
        """The plans that were admitted or withdrawn since the last event."""
        self.specs: dict[ServiceSpec, None] = {}
        """The active parts that are for the services."""
        self.observers: dict[AnyPlan, Callable[[Span], object]] = {}

    def admit(self, key: int, plan: AnyPlan) -> None:
        """Make a plan active from the next event, in order of keys. Any thread may call this."""
        self._active[key] = active = _ActivePlan(key, plan)
        self.changes.append(active)
        self._bus.wake()

    def withdraw(self, key: int) -> ExitStack | None:
        """Silence a plan now. Only the run's own thread gets its scopes, to close them."""
        active = self._active.pop(key)
        active.withdrawn = True
        for handler in active.handlers:
            handler.call = silent
        if threading.get_ident() == self._thread:
            return active.undo
        self.changes.append(active)
        self._bus.wake()
        return None

    def open(self) -> None:
        """Activate the plans that the run starts with."""
        for key, active, index in self._handler_keys() if self._saved_detached else ():
            if key in self._saved_detached:
                active.detached.add(index)
        self.apply_changes(Events.STARTED)

    def close(self) -> None:
        """Break the reference cycles, so that the data and model go when the user drops them."""
        for active in [*self._active.values(), *self.changes]:
            active.undo.close()
            active.handlers.clear()
        self._bus.close()

    def apply_changes(self, event: Trigger[Moment]) -> None:
        while self.changes:
            active = self.changes.popleft()
            main_only = self._main_only(active.plan)
            for index, part in enumerate(active.plan.parts):
                active.main_only = part in main_only
                if active.withdrawn or index in active.detached:
                    continue
                if not active.main_only:
                    self._activate(active, index, part, event)
                elif self._clock.epoch.run.rank == 0:
                    self._alone(self._activate)(active, index, part, event)
            if active.withdrawn:
                active.undo.close()

    @property
    def counts_samples(self) -> bool:
        return self._clock.samples is not None

    def parts(self) -> list[AnyPlan]:
        return [part for active in list(self._active.values()) for part in active.plan.parts]

    def folds(self) -> dict[str, Folded]:
        return self._saved_folds | fold_states(self._run_state)

    def detached(self) -> frozenset[tuple[str, int]]:
        keys = self._handler_keys() if any(a.detached for a in [*self._active.values()]) else ()
        return frozenset(key for key, active, index in keys if index in active.detached)

    def _main_only(self, plan: AnyPlan) -> set[AnyPlan]:
        if self._clock.epoch.run.world_size == 1:
            return set()
        groups = [part for part in plan.parts if isinstance(part, MainOnly)]
        return {
            part for each in groups for part in each.members if not isinstance(part, ServiceSpec)
        }

    def _handler_keys(self) -> Iterator[tuple[tuple[str, int], _ActivePlan, int]]:
        """Each handler's key in a snapshot: its label, and its number among those of that label."""
        seen: Counter[str] = Counter()
        for _, active in sorted(self._active.items()):
            for index, part in enumerate(active.plan.parts):
                if isinstance(part, Handler):
                    seen[label := part.lasting_label()] += 1
                    yield (label, seen[label]), active, index

    def _activate(
        self, active: _ActivePlan, index: int, part: AnyPlan, event: Trigger[Moment]
    ) -> None:
        if isinstance(part, Handler):
            where = self._channels(part.when)
            self._bind(
                active, where, part.fn, part.stage, part.label, index=index, commands=part.commands
            )
        elif isinstance(part, Fold):
            self._activate_fold(active, part)
        elif isinstance(part, Scope):
            self._activate_scope(active, part, event)
        elif isinstance(part, During):
            where = [(self._bus.around, part.only)]
            self._bind(active, where, lambda moment: part, Stage.REACT, part.label, commands=True)
        elif isinstance(part, ServiceSpec):
            self.specs[part] = None
            active.undo.callback(self._bus.interrupt)
            active.undo.callback(self.specs.pop, part, None)
            self._bus.interrupt()

    def _activate_fold(self, active: _ActivePlan, fold: Fold[object, Never, Never]) -> None:
        saved = self._saved_folds.pop(fold.name, None)
        runner = FoldRunner(fold, self._run_state, self._bus, saved)
        if not active.folds:  # They are dropped together, as each drop copies what is left.
            active.undo.callback(self._run_state.drop, active.folds)
        active.folds.append(fold)
        if fold.publish is not None and fold.per is None:
            where = self._channels(_ENDS)
            self._bind(active, where, runner.finalise, fold.stage, fold.name, "upkeep")
        if fold.reset is not None:
            where = self._channels(fold.reset)
            self._bind(active, where, runner.reset, fold.stage, fold.name, "upkeep")
        self._bind(active, self._channels(fold.when), runner.fold, fold.stage, fold.name)
        if fold.per is not None:
            # It counts as commanding, so that all ranks see one time and fire it together.
            where, end = self._channels(fold.per), runner.end_period
            self._bind(active, where, end, fold.stage, fold.name, "upkeep", commands=True)

    def _activate_scope(
        self, active: _ActivePlan, scope: Scope[object], event: Trigger[Moment]
    ) -> None:
        value = self._scopes.acquire(scope, self._clock.moment(Moment, event))
        active.undo.callback(self._release, scope)
        self._run_state.put(scope, value)
        if isinstance(scope, Observer):
            self.observers[scope] = cast("Callable[[Span], object]", value)
            self._bus.interrupt()

    def _release(self, scope: Scope[object]) -> None:
        if self._scopes.is_last_user(scope):
            self._run_state.drop([scope])
            if self.observers.pop(scope, None) is not None:
                self._bus.interrupt()
        self._scopes.release(scope)

    def _channels(self, when: Trigger[Moment]) -> list[tuple[Channel, Filter]]:
        return [(self._bus.channel(event), only) for event, only in when.events.items()]

    def _bind(
        self,
        active: _ActivePlan,
        where: Iterable[tuple[Channel, Filter]],
        call: Callable[[Moment], object],
        stage: Stage,
        label: str,
        kind: Literal["handler", "upkeep"] = "handler",
        *,
        index: int | None = None,
        commands: bool = False,
    ) -> None:
        bound: list[tuple[Channel, BoundHandler]] = []
        call = self._alone(call) if active.main_only else call

        def unbind() -> None:
            while bound:
                channel, handler = bound.pop()
                handler.call = silent
                channel.remove(handler)

        def detach() -> None:
            if index is not None:
                active.detached.add(index)
            unbind()

        for channel, only in where:
            order = (stage, active.key, next(self._orders))
            handler = BoundHandler(call, only, order, label, kind, commands, detach)
            bound.append((channel, handler))
            active.handlers.append(handler)
            channel.add(handler)
        active.undo.callback(unbind)
