"""An open sink on the training thread: each tag once for a step, and its state for checkpoints."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final, TypedDict

import numpy as np

from fnloop import _arguments as arguments
from fnloop import _secrets as secrets
from fnloop._data.sharing import may_be_undone
from fnloop._logging.records import (
    Histogram,
    Image,
    Notice,
    Parameter,
    Record,
    Scalar,
    Table,
    Text,
    plain,
)
from fnloop._logging.sink import Context, Entry, InMemory, Outcome, Readable, ShowsTheConfig, Sink
from fnloop._logging.writer_thread import WriterThread
from fnloop._process import retries_compat, scratch
from fnloop._process.deadlines import Deadline
from fnloop._torch.digests import digest
from fnloop._torch.randomness import kept_random_state

_BYTES_OF_A_SCALAR: Final = 200


class Saved(TypedDict):
    """One sink's part of a checkpoint."""

    kind: str
    place: list[str]
    notes: dict[str, str]
    latest: dict[str, tuple[int, str, float | None]]
    """For each tag: its last step, its kind of record, and a number that stands for its value."""
    parameters: dict[str, str]
    held: list[tuple[int, str, float]]
    """The step, tag and value of each scalar that waits for a verdict on its iteration."""


def blank(sink: Sink) -> Saved:
    place = [str(part) for part in getattr(sink, "place", ())]
    return Saved(kind=type(sink).__name__, place=place, notes={}, latest={}, parameters={}, held=[])


class _Rehearsed:
    """Stands in for a sink during a rehearsal or a replay. Its client takes any call."""

    def __init__(self, sink: Sink, attempt: scratch.Scratch) -> None:
        from unittest.mock import MagicMock

        self.client, self._attempt = MagicMock(name="rehearsal"), attempt
        self._stored: dict[tuple[str, int], list[float]] = {}
        if attempt.is_a_replay and isinstance(sink, Readable):
            with suppress(OSError):
                for tag, step, value in sink.stored():
                    self._stored.setdefault((tag, step), []).append(value)

    def open(self, context: Context, /) -> "_Rehearsed":
        context.notes["run_id"] = "rehearsal"
        return self

    def write(self, entries: Sequence[Entry], /) -> None:
        for step, _, records in entries:
            for each in records:
                if isinstance(each, Scalar) and (stored := self._stored.get((each.tag, step))):
                    self._attempt.logged.append((step, each.tag, each.value, stored))

    def close(self, outcome: Outcome, /) -> None:
        """It holds nothing."""


class OpenSink:
    def __init__(self, sink: Sink, saved: Saved | None, warn: Callable[[str], None]) -> None:
        self._blank = blank(sink)
        self.wants_the_config = isinstance(sink, ShowsTheConfig)
        if (attempt := scratch.current()) and not isinstance(sink, InMemory):
            sink = _Rehearsed(sink, attempt)
        start = saved or self._blank
        self._latest = dict(start["latest"])
        self._parameters = dict(start["parameters"])
        self._held: list[tuple[int, Sequence[Record | Notice], str, float | None]] = [
            (step, [Scalar(tag, value)], "", None) for step, tag, value in start["held"]
        ]
        self._warn = warn
        self._clashed = False
        self._step: int | None = None
        self._began_at: float | None = None
        written = {tag: step for tag, (step, _, _) in self._latest.items()}
        context = Context(dict(start["notes"]), saved is not None, written, warn)
        with kept_random_state():  # Clients draw names from the global generators.
            deadline = Deadline(type(sink).__name__, "opening")
            self.writer = deadline.call(lambda: sink.open(context), in_this_thread=True)
        retries_compat.separate_their_draws()
        if not all(callable(getattr(self.writer, name, None)) for name in ("write", "close")):
            raise TypeError(
                f"{start['kind']}.open() must return a writer, with write(entries) and "
                f"close(outcome), got {arguments.shown(self.writer)}."
            )
        self.thread = WriterThread(type(sink).__name__, self.writer, context)

    def write(
        self, step: int, records: Sequence[Record | Notice], stem: str, at: float | None
    ) -> None:
        """Queue records. `at` is the time of their event, or `None` for a final value."""
        if may_be_undone():  # Many trackers cannot delete a point.
            held = [each if isinstance(each, Notice) else frozen_copy(each) for each in records]
            self._held.append((step, held, stem, at))
            return
        if self._held:
            self.release()
        if step != self._step:
            self._step, self._began_at = step, at
        latest = self._latest
        fresh: list[object] = []
        weight = 0
        for record in records:
            # Nearly always, this is the next point of a known curve.
            if type(record) is Scalar and type(value := record[1]) is float:
                seen = latest.get(tag := stem + record[0] if stem else record[0])
                if seen and seen[0] != step and seen[1] == "Scalar":
                    latest[tag] = (step, "Scalar", value)
                    fresh += (tag, value)
                    weight += 1
                    continue
            if isinstance(record, Notice):
                self._warn(record.message)
                continue
            own = frozen_copy(record)
            own = _tagged(own, stem + own.tag) if stem else own
            if admitted := self._admit(step, own, at is None or at == self._began_at):
                fresh += admitted if isinstance(admitted, Scalar) else (None, admitted)
                weight += _weight(admitted)
        if fresh:
            self.thread.put((weight, step, time.time(), *fresh))

    def release(self) -> None:
        """Write what was held back, unless it is still in doubt."""
        held, self._held = self._held, []
        for each in held:
            self.write(*each)

    def _admit(self, step: int, record: Record, expected: bool) -> Record | None:
        """Drop a repeated point. With `expected`, warn if its value differs from the first."""
        arguments.text(record.tag, "A record's tag", 'probes.Scalar("loss", 0.5)')
        if isinstance(record, Parameter):
            before = self._parameters.get(record.tag)
            self._parameters[record.tag] = repr(record.value)
            return None if before == repr(record.value) else record
        kind = type(record).__name__
        seen = self._latest.get(record.tag)
        if seen and seen[1] != kind:  # Most trackers would merge the two.
            return self._admit(step, _tagged(record, f"{record.tag}/{kind.lower()}"), expected)
        value = _summary(record)
        if not seen or seen[0] != step:
            self._latest[record.tag] = (step, kind, value)
            return record
        if expected and repr(seen[2]) != repr(value) and not self._clashed:
            self._clashed = True
            self._warn(
                f"{record.tag!r} has two values at step {step}, and only the first is logged. "
                "Give the two sources their own prefix=, or use a finer axis=."
            )
        return None

    def saved(self) -> Saved:
        state = self._blank.copy()
        state["notes"] = dict(self.thread.notes)
        state["held"] = [
            (step, stem + each.tag, each.value)
            for step, records, stem, _ in self._held
            for each in records
            if isinstance(each, Scalar)
        ]
        state["latest"] = dict(self._latest)
        state["parameters"] = dict(self._parameters)
        return state


def frozen_copy(record: object) -> Record:
    """The record with its value as it is now, in plain types that nothing else can change."""
    match record:
        case Scalar(tag, value):
            return Scalar(tag, float(value.item() if hasattr(value, "item") else value))
        case Table():
            return record
        case Text(tag, text):
            return Text(tag, str(text))
        case Parameter(tag, setting):
            return Parameter(tag, secrets.hidden(plain(setting), str(tag)))
        case Histogram(tag, edges, counts, mean, std):
            if len(edges) != len(counts) + 1 or len(edges) < 2:
                raise ValueError(
                    f"The histogram {tag!r} needs counts, and one more edge, but has "
                    f"{len(counts)} and {len(edges)}. Pass them as numpy.histogram() gives them."
                )
            bins = tuple(map(float, edges)), tuple(map(int, counts))
            return Histogram(tag, *bins, float(mean), float(std))
        case Image(tag, pixels):
            pixels = np.array(pixels, order="C")
            if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
                raise ValueError(
                    f"The image {tag!r} must be uint8 of shape (height, width, 3), got "
                    f"{pixels.dtype} of shape {pixels.shape}. probes.image() converts others."
                )
            return Image(tag, pixels)
    raise TypeError(
        f"A probe must return a list of records, but one item is {arguments.shown(record)}. "
        'For example: lambda moment: [probes.Scalar("epoch", moment.epoch)]'
    )


def _tagged(record: Record, tag: str) -> Record:
    return (
        Table(tag, record.columns, record.rows)
        if isinstance(record, Table)
        else record._replace(tag=tag)
    )


def _summary(record: Scalar | Histogram | Image | Text) -> float:
    if isinstance(record, Histogram):
        return record.mean + record.std
    return record.value if isinstance(record, Scalar) else float(digest(record))


def _weight(record: Record) -> int:
    match record:
        case Image():
            size = record.pixels.nbytes
        case Text():
            size = len(record.text)
        case Histogram():
            size = 64 * len(record.counts)
        case _:
            size = 0
    return 1 + size // _BYTES_OF_A_SCALAR
