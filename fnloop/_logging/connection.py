"""Holding sinks open for an outermost run, and finding their state again on resumption."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from types import TracebackType
from typing import Generic, cast

import attrs
from typing_extensions import TypeVar

from fnloop import _arguments as arguments
from fnloop._distributed.evaluating import Guard, Reach
from fnloop._interpreter.result import Result
from fnloop._language.clock import Status
from fnloop._language.events import Events
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._logging.open_sink import OpenSink, Saved, blank
from fnloop._logging.records import Notice, Parameter, Record, plain
from fnloop._logging.sink import Outcome, Sink

C = TypeVar("C")
C_co = TypeVar("C_co", covariant=True, default=object)


class _OpenSinks(AbstractContextManager["_OpenSinks"]):
    """All sinks of an outermost run. It is restored before any of them opens."""

    def __init__(self) -> None:
        self._sinks: dict[Sink, OpenSink] = {}
        self._saved: list[Saved] = []
        self._taken: set[int] = set()
        self._said: set[str] = set()
        self._status: Status | None = None
        self.warnings: deque[str] = deque()
        """Warnings that wait for the training thread, where filters can make them errors."""

    def open_sink(self, sink: Sink) -> OpenSink:
        if sink not in self._sinks:
            self._sinks[sink] = OpenSink(sink, self._find(blank(sink)), self.note)
        return self._sinks[sink]

    def _find(self, own: Saved) -> Saved | None:
        """Find the saved sink of this class whose place ends most alike, as folders may move."""
        ranked = []
        for index, saved in enumerate(self._saved):
            pairs = zip(reversed(saved["place"]), reversed(own["place"]), strict=False)
            alike = sum(takewhile(bool, (one == other for one, other in pairs)))
            exact = saved["place"] == own["place"]
            if saved["kind"] == own["kind"] and (exact or alike):
                ranked.append((alike, index not in self._taken, exact, -index))
        if not ranked:
            return None
        _, free, exact, index = max(ranked)
        self._taken.add(-index)
        return self._saved[-index] if free or (exact and own["place"]) else None

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warnings.append(message)

    def emit_warnings(self) -> None:
        while self.warnings:
            arguments.warn(self.warnings.popleft())

    def state_dict(self) -> dict[str, list[Saved]]:
        for each in self._sinks.values():
            each.release()
            each.thread.flush()
        unopened = [saved for index, saved in enumerate(self._saved) if index not in self._taken]
        return {"sinks": [each.saved() for each in self._sinks.values()] + unopened}

    def load_state_dict(self, state: dict[str, list[Saved]]) -> None:
        self._saved = state["sinks"]

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        outcome = self._outcome(error)
        for each in self._sinks.values():
            each.release()
            each.thread.finish(outcome)
        for each in self._sinks.values():
            each.thread.join()
        self.emit_warnings()

    def note_status(self, status: Status) -> None:
        self._status = status

    def _outcome(self, error: BaseException | None) -> Outcome:
        if isinstance(error, SystemExit):
            if not error.code:
                return "finished"
            by_signal = isinstance(error.code, int) and error.code > 128
            return "interrupted" if by_signal else "failed"
        if error is None:
            return "interrupted" if self._status is Status.SUSPENDED else "finished"
        return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


@functools.cache
def _open_sinks() -> Resource[_OpenSinks, object]:
    return scope(
        lambda moment: _OpenSinks(),
        name="fnloop.sinks",
        key=_OpenSinks,
        on_end=_OpenSinks.note_status,
    )


@attrs.frozen
class SinkGroup:
    """The sinks of one log plan in one run. They are open only on rank 0, and empty elsewhere."""

    all_sinks: _OpenSinks
    members: Sequence[OpenSink]
    nested: bool
    has_peers: bool
    config: Mapping[str, object]
    guard: Guard = attrs.Factory(Guard)
    reach: dict[int, Reach] = attrs.Factory(dict)
    """What the probes' functions reach, under the number of the latest epoch."""

    def write(
        self, step: int, found: Sequence[Record | Notice], stem: str, at: float | None
    ) -> None:
        for each in self.members:
            if each.wants_the_config:
                each.wants_the_config = False
                each.write(step, [Parameter(k, plain(v)) for k, v in self.config.items()], "", at)
            each.write(step, found, stem, at)
        if self.all_sinks.warnings:
            self.all_sinks.emit_warnings()

    def warn(self, messages: Iterable[str]) -> None:
        if self.members:
            for message in messages:
                self.all_sinks.note(message)
            self.all_sinks.emit_warnings()


def holding(
    sinks: Sequence[Sink], at_the_end: Callable[[Moment], None] | None = None
) -> tuple[Resource[SinkGroup, object], Plan[object, object]]:
    """The scope that holds these sinks as a group, and the whole plan that it needs."""

    def opened(moment: Moment) -> AbstractContextManager[SinkGroup]:
        all_sinks = moment.resource(_open_sinks())
        members = [all_sinks.open_sink(sink) for sink in sinks if moment.rank == 0]
        all_sinks.emit_warnings()
        place = (moment.parent is not None, moment.world_size > 1)
        return nullcontext(SinkGroup(all_sinks, members, *place, _config(moment)))

    names = ", ".join(type(sink).__name__ for sink in sinks)
    held = scope(opened, label=names)
    if at_the_end is None:
        return held, plan(_open_sinks(), held)
    ending = on(Events.COMPLETED, at_the_end, label=f"end {names}", stage=Stage.REPORT)
    return held, plan(_open_sinks(), held, ending)


def _config(moment: Moment) -> Mapping[str, object]:
    return moment.config if moment.parent is None else _config(moment.parent)


@attrs.frozen(eq=False, repr=False)
class Connection(Plan[object, object], Generic[C_co]):
    """A plan that holds a sink open, and gives its native client. Build one with `connect`."""

    _held: Resource[SinkGroup, object]
    _plan: Plan[object, object]

    @property
    def parts(self) -> tuple[Plan[object, object], ...]:
        return self._plan.parts

    def client(self, at: Moment | Result, /) -> C_co:
        """The tracker's own object, such as a ClearML `Task`."""
        return cast("C_co", self._first_sink(at).writer.client)

    def run_id(self, at: Moment | Result, /) -> str | None:
        """The tracker's name for the run, if it has one."""
        return self._first_sink(at).thread.notes.get("run_id")

    def flush(self, at: Moment, /) -> None:
        """Wait a few seconds at most for what was logged to be stored."""
        for each in at.resource(self._held).members:
            each.thread.flush()

    def _first_sink(self, at: Moment | Result) -> OpenSink:
        members = at.resource(self._held).members
        if not members:
            raise LookupError("Sinks open on rank 0 only. Ask only if moment.rank == 0.")
        return members[0]

    def __repr__(self) -> str:
        return f"connect({self._held.label})"


def connect(sink: Sink[C], /) -> Connection[C]:
    """A plan that opens the sink, or shares it with the logs that do, to reach its client.

    Returns:
        A plan, with `client`, `run_id` and `flush`.

    Example:
        >>> link = sinks.connect(memory := sinks.Memory())
        >>> link.client(fl.Loop(abs).run([1], link)) is memory
        True
    """
    require_sink(sink, "The argument of connect()", "sinks.connect(sinks.MLflow())")
    return Connection(*holding([sink]))


def require_sink(sink: object, what: str, example: str) -> None:
    opens = callable(getattr(sink, "open", None)) and not hasattr(sink, "__fspath__")
    if isinstance(sink, type) or not (opens and isinstance(sink, Hashable)):
        raise TypeError(
            f"{what} must be a sink (a hashable value with open()), got {arguments.shown(sink)}. "
            f"For example: {example}"
        )
