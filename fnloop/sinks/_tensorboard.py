"""The TensorBoard sink."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Final, cast

import attrs

from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Table, Text
from fnloop._logging.sink import Context, Entry, Outcome, Writer
from fnloop.sinks import _events as events
from fnloop.sinks import _tensorboard_compat as compat
from fnloop.sinks import _tensorboard_uploads as uploads
from fnloop.sinks._files import Appender, absolute
from fnloop.sinks._own_points import OwnPoints
from fnloop.sinks._trackers import Options, alone, assign, listing, path_parts

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_EXAMPLE: Final = 'sinks.TensorBoard("runs/a")'
_BEYOND_ANY_STEP: Final = 2**62


@attrs.frozen(init=False)
class TensorBoard:
    """Event files in a folder, for `tensorboard --logdir`.

    Args:
        directory: A folder, or a URL that TensorBoard can read, such as `"s3://bucket/a"`.
        writer: A `SummaryWriter` of yours to use instead. It is left open.
        options: For `SummaryWriter`. With none, a local folder is written without it, and faster.
            At a URL, `flush_secs` is the time between uploads, 30 seconds by default.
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


class _EventWriter:
    def __init__(self, sink: TensorBoard, context: Context) -> None:
        self._sink = sink
        self._context = context
        self._client = sink.writer
        self._file: Appender | None = None
        self._uploader: uploads.EventUploader | None = None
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
        elif remote:
            self._start_uploads()
        elif "theirs" in context.notes or sink._options.values or "://" in sink.directory:
            self._summary_writer()
        else:
            self._file = Appender(os.path.join(sink.directory, events.file_name()))
            self._emit([events.version(time.time())])
        if context.resumed:
            self._rewind()

    def _start_uploads(self) -> None:
        options = self._sink._options.values
        suffix = str(options.get("filename_suffix", ""))
        seconds = cast("float", options.get("flush_secs", uploads.SECONDS_BETWEEN_UPLOADS))
        self._sort_after_the_last_summary_writer()
        self._uploader = uploads.EventUploader(self._sink.directory, suffix, seconds, self._context)
        try:
            if options:  # Its constructor checks them.
                self._summary_writer()
        except Exception:
            self._uploader.finish()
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
        """The `SummaryWriter`. Once it exists all events use it, as readers follow one file."""
        if self._client is None:
            from torch.utils.tensorboard import SummaryWriter

            make = partial(self._sink._options.call, SummaryWriter)
            if self._uploader:
                self._client = compat.redirected(make, self._uploader)
            else:
                self._sort_after_the_last_summary_writer()
                self._client = make(self._sink.directory)
                self._context.notes["second"] = str(int(time.time()))
        return self._client

    def _sort_after_the_last_summary_writer(self) -> None:
        """Readers go by name, and two names from one second may sort either way."""
        second = int(self._context.notes.get("second", 0))
        time.sleep(min(max(second + 1 - time.time(), 0), 1))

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
        self._emit(encoded)
        top = max(steps)
        if top >= self._top:
            kept = self._tail if top == self._top else []
            self._top = top
            self._tail = kept + [e for e, at in zip(encoded, steps, strict=True) if at == top]
            self._context.notes.update(top=str(top), tail=" ".join(map(bytes.hex, self._tail)))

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
        if self._uploader:
            self._uploader.write(encoded)
        elif self._client is None and self._file is not None:
            self._file.append(events.framed(encoded))
        else:
            compat.add_events(self._summary_writer(), encoded)

    def close(self, outcome: Outcome, /) -> None:
        if self._watching is not None:
            self._watching.end()
        if self._file is not None:
            self._file.close()
        if self._uploader:
            self._uploader.finish()
        elif self._client is not None and self._sink.writer is None:
            self._client.close()
