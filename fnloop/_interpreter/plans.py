"""Which plans are active in a run: putting their parts on the channels, and taking them off."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Literal, Never, cast

import attrs

from fnloop import _marks as marks
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.channel import BoundHandler, Channel
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.folding import Folding, fold_states
from fnloop._interpreter.scopes import Scopes
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.events import Events, Trigger
from fnloop._language.filters import Filter
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, During, Fold, Handler, MainOnly, Observer, Scope, Stage
from fnloop._language.primitives import Span
from fnloop._language.state_view import Folded
from fnloop._torch import ranks


@attrs.define(eq=False)
class _Member:
    key: int
    plan: AnyPlan
    withdrawn: bool = False
    alone: bool = False
    """Whether the part being activated is for rank 0 only."""
    detached: set[int] = attrs.Factory(set)
    """The indices of the parts that returned `Detach`."""
    slots: list[BoundHandler] = attrs.Factory(list)
    folds: list[AnyPlan] = attrs.Factory(list)
    undo: ExitStack = attrs.Factory(ExitStack)


def silent(moment: Moment) -> None:
    """Stands in for a closed handler in the event under way, whose slots are already chosen."""


class ActivePlans:
    def __init__(
        self, odometer: RunClock, switchboard: EventBus, scopes: Scopes, start: Snapshot
    ) -> None:
        self._odometer = odometer
        self._board = odometer.board
        self._switchboard = switchboard
        self._scopes = scopes
        self._thread = threading.get_ident()
        self._members: dict[int, _Member] = {}
        self._orders = itertools.count()
        self._saved_folds = dict(start.folds)
        self._saved_detached = start.detached
        self.inbox: deque[_Member] = deque()
        self.keepers: dict[CheckpointSpec, None] = {}
        self.observers: dict[AnyPlan, Callable[[Span], object]] = {}

    def admit(self, key: int, plan: AnyPlan) -> None:
        """Make a plan active from the next event, in order of keys. Any thread may call this."""
        self._members[key] = member = _Member(key, plan)
        self.inbox.append(member)
        self._switchboard.wake()

    def withdraw(self, key: int) -> ExitStack | None:
        """Silence a plan now. The run's own thread gets the rest to close; others leave it that."""
        member = self._members.pop(key)
        member.withdrawn = True
        for slot in member.slots:
            slot.call = silent
        if threading.get_ident() == self._thread:
            return member.undo
        self.inbox.append(member)
        self._switchboard.wake()
        return None

    def open(self) -> None:
        """Activate the plans that the run starts with."""
        for place, member, index in self._places():
            if place in self._saved_detached:
                member.detached.add(index)
        self.take_inbox(Events.STARTED)

    def close(self) -> None:
        """Undo the cycles, so that the run's data and model go as soon as the user drops them."""
        for member in [*self._members.values(), *self.inbox]:
            member.undo.close()
            member.slots.clear()
        self._switchboard.close()

    def take_inbox(self, event: Trigger[Moment]) -> None:
        while self.inbox:
            member = self.inbox.popleft()
            main_only = self._main_only(member.plan)
            for index, part in enumerate(member.plan.parts):
                member.alone = part in main_only
                if member.withdrawn or index in member.detached:
                    continue
                if not member.alone:
                    self._activate(member, index, part, event)
                elif self._odometer.frame.setting.rank == 0:
                    ranks.alone(self._activate)(member, index, part, event)
            if member.withdrawn:
                member.undo.close()

    @property
    def counts_samples(self) -> bool:
        return self._odometer.samples is not None

    def parts(self) -> list[AnyPlan]:
        return [part for member in list(self._members.values()) for part in member.plan.parts]

    def folds(self) -> dict[str, Folded]:
        return self._saved_folds | fold_states(self._board)

    def detached(self) -> frozenset[tuple[str, int]]:
        return frozenset(place for place, member, i in self._places() if i in member.detached)

    def _main_only(self, plan: AnyPlan) -> set[AnyPlan]:
        if self._odometer.frame.setting.world_size == 1:
            return set()
        groups = [part for part in plan.parts if isinstance(part, MainOnly)]
        # A checkpoint needs every rank's state, and is written once as it is.
        return {
            part for each in groups for part in each.company if not isinstance(part, CheckpointSpec)
        }

    def _places(self) -> Iterator[tuple[tuple[str, int], _Member, int]]:
        """How another run finds each handler: by its label, and which of that label it is."""
        namesakes: Counter[str] = Counter()
        for _, member in sorted(self._members.items()):
            for index, part in enumerate(member.plan.parts):
                if isinstance(part, Handler):
                    namesakes[part.label] += 1
                    yield (part.label, namesakes[part.label]), member, index

    def _activate(self, member: _Member, index: int, part: AnyPlan, event: Trigger[Moment]) -> None:
        if isinstance(part, Handler):
            where = self._channels(part.when)
            self._plug(member, where, part.fn, part.stage, part.label, index=index)
        elif isinstance(part, Fold):
            self._activate_fold(member, part)
        elif isinstance(part, Scope):
            self._activate_scope(member, part, event)
        elif isinstance(part, During):
            where = [(self._switchboard.around, part.only)]
            self._plug(member, where, lambda moment: part, Stage.REACT, part.label)
        elif isinstance(part, CheckpointSpec):
            self.keepers[part] = None
            member.undo.callback(self._switchboard.interrupt)
            member.undo.callback(self.keepers.pop, part, None)
            self._switchboard.interrupt()

    def _activate_fold(self, member: _Member, fold: Fold[object, Never, Never]) -> None:
        saved = self._saved_folds.pop(fold.name, None)
        folding = Folding(fold, self._board, self._switchboard, saved)
        if not member.folds:  # All in one go, as each drop copies what is left.
            member.undo.callback(self._board.drop, member.folds)
        member.folds.append(fold)
        if fold.publish is not None:
            where = self._channels(Events.EPOCH_COMPLETED | Events.COMPLETED)
            self._plug(member, where, folding.finalise, fold.stage, fold.name, "upkeep")
        if fold.reset is not None:
            where = self._channels(fold.reset)
            self._plug(member, where, folding.reset, fold.stage, fold.name, "upkeep")
        self._plug(member, self._channels(fold.when), folding.fold, fold.stage, fold.name)

    def _activate_scope(
        self, member: _Member, scope: Scope[object], event: Trigger[Moment]
    ) -> None:
        value = self._scopes.acquire(scope, self._odometer.moment(Moment, event))
        member.undo.callback(self._release, scope)
        self._board.put(scope, value)
        if isinstance(scope, Observer):
            self.observers[scope] = cast("Callable[[Span], object]", value)
            self._switchboard.interrupt()

    def _release(self, scope: Scope[object]) -> None:
        if self._scopes.is_last_user(scope):
            self._board.drop([scope])
            if self.observers.pop(scope, None) is not None:
                self._switchboard.interrupt()
        self._scopes.release(scope)

    def _channels(self, when: Trigger[Moment]) -> list[tuple[Channel, Filter]]:
        return [(self._switchboard.channel(event), only) for event, only in when.events.items()]

    def _plug(
        self,
        member: _Member,
        where: Iterable[tuple[Channel, Filter]],
        call: Callable[[Moment], object],
        stage: Stage,
        label: str,
        kind: Literal["handler", "upkeep"] = "handler",
        index: int | None = None,
    ) -> None:
        plugged: list[tuple[Channel, BoundHandler]] = []
        quiet = isinstance(getattr(call, "__self__", None), Folding) or marks.is_quiet(call)
        call = ranks.alone(call) if member.alone else call

        def unplug() -> None:
            while plugged:
                channel, slot = plugged.pop()
                slot.call = silent
                channel.remove(slot)

        def detach() -> None:
            if index is not None:
                member.detached.add(index)
            unplug()

        for channel, only in where:
            order = (stage, member.key, next(self._orders))
            slot = BoundHandler(call, only, order, label, kind, quiet, detach)
            plugged.append((channel, slot))
            member.slots.append(slot)
            channel.add(slot)
        member.undo.callback(unplug)
