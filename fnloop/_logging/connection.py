"""Holding sinks open for an outermost run, and finding their state again on resumption."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from types import TracebackType
from typing import Generic, cast

import attrs
from typing_extensions import TypeVar

from fnloop import _arguments as arguments
from fnloop._interpreter.result import Result
from fnloop._language.clock import Status
from fnloop._language.events import Events
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._logging.open_sink import OpenSink, Saved, blank, settled
from fnloop._logging.records import Notice, Record, Scalar
from fnloop._logging.sink import Outcome, Sink

C = TypeVar("C")
C_co = TypeVar("C_co", covariant=True, default=object)


class _Hub(AbstractContextManager["_Hub"]):
    """All sinks of an outermost run. It is restored before any of them opens."""

    def __init__(self) -> None:
        self._outlets: dict[Sink, OpenSink] = {}
        self._saved: list[Saved] = []
        self._taken: set[int] = set()
        self._said: set[str] = set()
        self._status: Status | None = None
        self.news: deque[str] = deque()
        """Warnings that wait for the training thread, where filters can make them errors."""

    def outlet(self, sink: Sink) -> OpenSink:
        if sink not in self._outlets:
            self._outlets[sink] = OpenSink(sink, self._find(blank(sink)), self.note)
        return self._outlets[sink]

    def _find(self, own: Saved) -> Saved | None:
        """The saved sink of this class whose place ends most alike, so that folders can move."""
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
            self.news.append(message)

    def tell(self) -> None:
        while self.news:
            arguments.warn(self.news.popleft())

    def state_dict(self) -> dict[str, list[Saved]]:
        for outlet in self._outlets.values():
            outlet.pump.flush()
        unopened = [saved for index, saved in enumerate(self._saved) if index not in self._taken]
        return {"sinks": [outlet.saved() for outlet in self._outlets.values()] + unopened}

    def load_state_dict(self, state: dict[str, list[Saved]]) -> None:
        self._saved = state["sinks"]

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        outcome = self._outcome(error)
        for outlet in self._outlets.values():
            outlet.pump.finish(outcome)
        for outlet in self._outlets.values():
            outlet.pump.join()
        self.tell()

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
def _hub() -> Resource[_Hub, object]:
    return scope(lambda moment: _Hub(), name="fnloop.sinks", key=_Hub, on_end=_Hub.note_status)


@attrs.frozen
class Line:
    """One plan's way to its sinks, in one run. Only rank 0 has outlets."""

    hub: _Hub
    outlets: Sequence[OpenSink]
    nested: bool

    def write(
        self, step: int, found: Iterable[Record | Notice], stem: str, at: float | None
    ) -> None:
        records: list[Record] = []
        for item in found:
            if type(item) is Scalar and type(item[1]) is float:
                records.append(Scalar(stem + item[0], item[1]) if stem else item)
            elif isinstance(item, Notice):
                self.hub.note(item.message)
            else:
                record = settled(item)
                records.append(record._replace(tag=stem + record.tag) if stem else record)
        for outlet in self.outlets:
            outlet.write(step, records, at)
        if self.hub.news:
            self.hub.tell()

    def warn(self, messages: Iterable[str]) -> None:
        if self.outlets:
            for message in messages:
                self.hub.note(message)
            self.hub.tell()


def holding(
    sinks: Sequence[Sink], at_the_end: Callable[[Moment], None] | None = None
) -> tuple[Resource[Line, object], Plan[object, object]]:
    """The scope of a line to these sinks, and the plan that it works in."""

    def opened(moment: Moment) -> AbstractContextManager[Line]:
        hub = moment.resource(_hub())
        outlets = [hub.outlet(sink) for sink in sinks if moment.rank == 0]
        hub.tell()
        return nullcontext(Line(hub, outlets, nested=moment.parent is not None))

    names = ", ".join(type(sink).__name__ for sink in sinks)
    held = scope(opened, label=names)
    if at_the_end is None:
        return held, plan(_hub(), held)
    ending = on(Events.COMPLETED, at_the_end, label=f"end {names}", stage=Stage.REPORT)
    return held, plan(_hub(), held, ending)


@attrs.frozen(eq=False, repr=False)
class Connection(Plan[object, object], Generic[C_co]):
    """A plan that holds a sink open, and gives its native client. Build one with `connect`."""

    _held: Resource[Line, object]
    _plan: Plan[object, object]

    @property
    def parts(self) -> tuple[Plan[object, object], ...]:
        return self._plan.parts

    def client(self, at: Moment | Result, /) -> C_co:
        """The tracker's own object, such as a ClearML `Task`."""
        return cast("C_co", self._outlet(at).writer.client)

    def run_id(self, at: Moment | Result, /) -> str | None:
        """The tracker's name for the run, if it has one."""
        return self._outlet(at).pump.notes.get("run_id")

    def flush(self, at: Moment, /) -> None:
        """Wait a few seconds at most for what was logged to be stored."""
        for outlet in at.resource(self._held).outlets:
            outlet.pump.flush()

    def _outlet(self, at: Moment | Result) -> OpenSink:
        outlets = at.resource(self._held).outlets
        if not outlets:
            raise LookupError("Sinks open on rank 0 only. Ask only if moment.rank == 0.")
        return outlets[0]

    def __repr__(self) -> str:
        return f"connect({self._held.label})"


def connect(sink: Sink[C], /) -> Connection[C]:
    """A plan that opens the sink, or shares it with the logs that do, to reach its client."""
    require_sink(sink, "The argument of connect()", "sinks.connect(sinks.MLflow())")
    return Connection(*holding([sink]))


def require_sink(sink: object, what: str, example: str) -> None:
    opens = callable(getattr(sink, "open", None)) and not hasattr(sink, "__fspath__")
    if isinstance(sink, type) or not (opens and isinstance(sink, Hashable)):
        raise TypeError(
            f"{what} must be a sink (a hashable value with open()), got {arguments.shown(sink)}. "
            f"For example: {example}"
        )
