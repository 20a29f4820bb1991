"""The TensorBoard sink."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final, cast

import attrs

from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Table, Text
from fnloop._logging.sink import Context, Entry, Outcome, Readable, ShowsTheConfig, Writer
from fnloop.sinks import _events as events
from fnloop.sinks import _tensorboard_compat as compat
from fnloop.sinks import _tensorboard_uploads as uploads
from fnloop.sinks._files import Appender, absolute
from fnloop.sinks._own_points import OwnPoints
from fnloop.sinks._trackers import Options, alone, assign, listing, path_parts

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from torch.utils.tensorboard import SummaryWriter

_EXAMPLE: Final = 'sinks.TensorBoard("runs/a")'
_BEYOND_ANY_STEP: Final = 2**62


@attrs.frozen(init=False)
class TensorBoard(Readable, ShowsTheConfig):
    """Event files in a folder, for `tensorboard --logdir`.

    Args:
        directory: A folder, or a URL that TensorBoard can read, such as `"s3://bucket/a"`.
        writer: A `SummaryWriter` of yours to use instead. It is left open.
        options: For `SummaryWriter`. At a URL, `flush_secs` is the time between uploads, 30
            seconds by default.
    """

    directory: str
    writer: SummaryWriter | None
    _options: Options

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        writer: SummaryWriter | None = None,
        **options: object,
    ) -> None:
        alone("writer", writer, "add_scalar", directory=directory, **options)
        folder = absolute(getattr(writer, "log_dir", directory), "The folder", _EXAMPLE)
        assign(self, folder, writer, Options(options))

    @property
    def place(self) -> tuple[str, ...]:
        return path_parts(self.directory)

    def open(self, context: Context, /) -> Writer[SummaryWriter]:
        return _EventWriter(self, context)

    def stored(self) -> Iterator[tuple[str, int, float]]:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        for path in Path(self.directory).glob("events.out.tfevents.*"):
            for event in LegacyEventFileLoader(str(path)).Load():
                scalars = (each for each in event.summary.value if each.HasField("simple_value"))
                yield from ((each.tag, event.step, each.simple_value) for each in scalars)


class _EventWriter:
    def __init__(self, sink: TensorBoard, context: Context) -> None:
        self._sink = sink
        self._context = context
        self._client = sink.writer
        self._file: _EventFile | uploads.EventUploader | None = None
        self._starts: dict[str, bytes] = {}
        self._top: int = int(context.notes.get("top", -1))
        self._tail = [bytes.fromhex(event) for event in context.notes.get("tail", "").split()]
        """The events at the highest step. A restart marker hides them, so they are kept."""
        self._watching: OwnPoints | None = None
        if sink.writer:
            self._watch(sink.writer)
        uploads.complete_files(sink.directory, context.notes)
        remote = "://" in sink.directory and not sink.directory.startswith("file://")
        if remote and sink.writer:
            context.warn(
                "A SummaryWriter appends to its file, which at a URL can lose points or upload "
                'the file for each. Give the sink the URL instead: sinks.TensorBoard("s3://b/a").'
            )
        elif not sink.writer or _is_ahead(sink.directory):
            self._open_file(remote=remote)
        if context.resumed:
            self._rewind()

    def _open_file(self, *, remote: bool) -> None:
        directory, options = self._sink.directory, self._sink._options.values
        suffix = str(options.get("filename_suffix", ""))
        if remote:
            seconds = cast("float", options.get("flush_secs", uploads.SECONDS_BETWEEN_UPLOADS))
            self._file = uploads.EventUploader(directory, suffix, seconds, self._context)
        else:
            self._file = _EventFile(directory.removeprefix("file://"), suffix)
        try:
            if options:  # Its constructor checks them.
                self._summary_writer()
        except Exception:
            self._file.finish()
            raise
        if (step := options.get("purge_step")) is not None:
            self._emit([events.restart(time.time(), cast("int", step))])

    @property
    def client(self) -> SummaryWriter:
        client = self._summary_writer()
        if self._watching is None:
            self._watch(client)
        return client

    def _watch(self, client: SummaryWriter) -> None:
        self._watching = OwnPoints.of(client)
        self._watching.begin(self._context.notes)

    def _summary_writer(self) -> SummaryWriter:
        """The `SummaryWriter`. It writes to the sink's file, as readers follow only one."""
        if self._client is None:
            from torch.utils.tensorboard import SummaryWriter

            assert self._file is not None
            make = partial(self._sink._options.call, SummaryWriter)
            self._client = compat.redirected(make, self._file)
        return self._client

    def _rewind(self) -> None:
        last = max(self._context.written.values(), default=-1)
        if last > self._top:  # The state was saved while this sink was behind.
            self._top, self._tail = last + 1, []
        if theirs := self._context.notes.get("theirs"):  # Their events cannot be written again.
            self._top, self._tail = max(int(theirs), last) + 1, []
        # The page ignores a folder's first marker, so one that hides nothing goes before.
        steps = (_BEYOND_ANY_STEP, max(self._top, 0))
        self._emit([*(events.restart(time.time(), step) for step in steps), *self._tail])

    def write(self, entries: Sequence[Entry], /) -> None:
        starts, pack = self._starts, events.pack_float
        encoded, steps = [], []
        for step, when, records in entries:
            try:
                values = [starts[r[0]] + pack(r[1]) for r in records if type(r) is Scalar]
            except (KeyError, OverflowError):
                values = []
            if len(values) < len(records):
                values = self._values(records)
            encoded.append(events.summary(when, step, b"".join(values)))
            steps.append(step)
        self._emit([*encoded, *self._session(entries)])
        top = max(steps)
        if top >= self._top:
            kept = self._tail if top == self._top else []
            self._top = top
            self._tail = kept + [e for e, at in zip(encoded, steps, strict=True) if at == top]
            self._context.notes.update(top=str(top), tail=" ".join(map(bytes.hex, self._tail)))

    def _session(self, entries: Sequence[Entry]) -> list[bytes]:
        """The HParams page reads a folder's first such event, so it waits for the first scalar."""
        notes = self._context.notes
        if "session" in notes or "parameters" not in notes:
            return []
        if not any(type(each) is Scalar for entry in entries for each in entry.records):
            return []
        notes["session"] = "written"
        return [events.summary(time.time(), 0, events.session(json.loads(notes["parameters"])))]

    def _values(self, records: Sequence[Record]) -> list[bytes]:
        values = []
        for record in records:
            match record:
                case Scalar(tag, value):
                    start = self._starts[tag] = events.scalar_start(tag)
                    try:
                        values.append(start + events.pack_float(value))
                    except OverflowError:
                        self._context.warn(
                            f"TensorBoard skips values of {tag!r} beyond float32. "
                            "Scale them down, or log their logarithm."
                        )
                case Histogram():
                    values.append(events.histogram(record))
                case Image():
                    values.append(events.image(record))
                case Table():
                    values.append(events.table(record))
                case Text(tag, text):
                    values.append(events.text(tag, text))
        if parameters := [record for record in records if isinstance(record, Parameter)]:
            values.append(events.text("fnloop/parameters", listing(self._context, parameters)))
        return values

    def _emit(self, encoded: list[bytes]) -> None:
        if self._file:
            self._file.write(encoded)
        else:
            compat.add_events(self._summary_writer(), encoded)

    def close(self, outcome: Outcome, /) -> None:
        if self._watching is not None:
            self._watching.end()
        if self._file:
            self._file.finish()
        if self._client and not self._sink.writer and isinstance(self._file, _EventFile):
            self._client.close()


def _is_ahead(folder: str) -> bool:
    """Whether a file there is from a later clock, and so would be read after a new writer's."""
    return os.path.isdir(folder) and events.latest_second(os.listdir(folder)) > time.time()


class _EventFile:
    """A local event file. The `SummaryWriter` that `connect` gives may use it from any thread."""

    def __init__(self, folder: str, suffix: str) -> None:
        name = events.file_name(os.listdir(folder) if os.path.isdir(folder) else ())
        self._folder, self._path = folder, os.path.join(folder, name + suffix)
        self._file: Appender | None = Appender(self._path)
        self._writing = threading.Lock()
        self.write([events.version(time.time())])

    def write(self, encoded: Sequence[bytes]) -> None:
        with self._writing:
            if self._file:
                self._file.append(events.framed(encoded))
                return
            with closing(Appender(self._path)) as file:  # The client is used after the run.
                file.append(events.framed(encoded))

    def finish(self) -> None:
        with self._writing:
            if self._file:
                self._file.close()
            self._file = None

    def add_event(self, event: Event) -> None:
        self.write([event.SerializeToString()])

    def get_logdir(self) -> str:
        return self._folder

    def flush(self) -> None:
        """Nothing is buffered."""

    close = flush
