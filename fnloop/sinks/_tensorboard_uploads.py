"""Event files at a URL, where appending is costly or impossible."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Final, TypeVar

import attrs

from fnloop._logging.sink import Context
from fnloop._process import background
from fnloop.sinks import _events as events
from fnloop.sinks import _tensorboard_compat as compat
from fnloop.sinks._trackers import without_secrets

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

T = TypeVar("T")

SECONDS_BETWEEN_UPLOADS: Final = 30.0
SHORTEST_INTERVAL: Final = 1.0
"""Google Cloud Storage takes one write a second to an object."""
FILE_BYTES: Final = 4 * 2**20
"""A file is uploaded whole each time it grows, so at this size the next one begins."""
UNSENT_BYTES: Final = 2**20
"""With this much unsent, the next batch waits for an upload."""
PAUSES_AT_THE_START: Final = (0.2, 1.0)
PAUSES_AT_THE_END: Final = (0.2, 1.0, 2.0, 4.0, 8.0)
_UNSENT: Final = "unsent "
"""With a file's name, the key of a note: the length that is uploaded, and the rest in hex."""


@attrs.define
class _File:
    name: str
    content: bytearray = attrs.Factory(bytearray)
    sent: int = 0


class EventUploader:
    """Collects events, and uploads their files whole and in order, as a live reader needs.

    Events that are not uploaded yet are kept in the sink's notes. So each checkpoint holds them,
    and `complete_files` can send them after a crash.
    """

    def __init__(self, directory: str, suffix: str, seconds: float, context: Context) -> None:
        self._directory = directory
        self._shown = without_secrets(directory)
        self._suffix, self._count = suffix, 0
        self._context = context
        self._files: deque[_File] = deque()
        self._changing = threading.Lock()
        self._uploading = threading.Lock()
        self._finished = threading.Event()
        self._warned = False
        _at_the_start(lambda: compat.make_folder(directory), directory)
        self._stem = events.file_name(_at_the_start(lambda: compat.names_in(directory), directory))
        self._begin_file()
        _at_the_start(self._upload, directory)
        pause = max(seconds, SHORTEST_INTERVAL)
        background.repeat("fnloop TensorBoard uploads", pause, self._flush_quietly, self._finished)

    def write(self, encoded: Sequence[bytes]) -> None:
        """Take all of the events or, if too many wait and cannot be uploaded, none."""
        with self._changing:
            unsent = sum(len(file.content) - file.sent for file in self._files)
        if unsent >= UNSENT_BYTES:
            self._upload()
        self._append(events.framed(encoded))

    def finish(self) -> None:
        self._finished.set()
        try:
            _retried(self._upload, PAUSES_AT_THE_END)
        except OSError as error:
            self._context.warn(
                f"TensorBoard's last upload failed, so its latest points are missing: {error}. "
                "Check access to the folder. Resuming sends those from before the checkpoint."
            )

    # The next four methods serve the `SummaryWriter` that `connect` gives.

    def add_event(self, event: Event) -> None:
        self._append(events.framed([event.SerializeToString()]))
        if self._finished.is_set():
            self.flush()

    def get_logdir(self) -> str:
        return self._directory

    def flush(self) -> None:
        try:
            self._upload()
        except OSError as error:
            if self._finished.is_set():  # Nothing would try again, or show a warning.
                raise
            if not self._warned:
                self._warned = True
                self._context.warn(
                    f"TensorBoard failed to upload: {error}. Training goes on, and it tries "
                    "again. Check that the folder can be reached."
                )

    def close(self) -> None:
        self.flush()

    def _flush_quietly(self) -> None:
        with suppress(OSError):  # `finish` has begun, and tries again itself.
            self.flush()

    def _begin_file(self) -> None:
        self._files.append(_File(f"{self._stem}.{self._count:06}{self._suffix}"))
        self._count += 1
        self._extend(self._files[-1], events.framed([events.version(time.time())]))

    def _append(self, records: bytes) -> None:
        with self._changing:
            if len(self._files[-1].content) >= FILE_BYTES:
                self._begin_file()
            self._extend(self._files[-1], records)

    def _extend(self, file: _File, records: bytes) -> None:
        notes, key = self._context.notes, _UNSENT + file.name
        notes[key] = notes.get(key, f"{file.sent} ") + records.hex()
        file.content += records

    def _upload(self) -> None:
        with self._uploading:
            with self._changing:
                while len(self._files) > 1 and self._files[0].sent == len(self._files[0].content):
                    self._files.popleft()
                due = [(f, bytes(f.content)) for f in self._files if f.sent < len(f.content)]
            for file, content in due:
                try:
                    compat.write_file(f"{self._directory}/{file.name}", content)
                except Exception as error:  # A driver's ValueError must not drop the records.
                    raise OSError(f"{self._shown} gave {error!r:.200}") from error
                with self._changing:
                    file.sent = len(content)
                    if rest := file.content[file.sent :]:
                        self._context.notes[_UNSENT + file.name] = f"{file.sent} {rest.hex()}"
                    else:
                        del self._context.notes[_UNSENT + file.name]


def complete_files(directory: str, notes: dict[str, str]) -> None:
    """Add to an earlier run's files the events that it had saved but not uploaded."""

    def complete(url: str, sent: int, rest: bytes) -> None:
        stored = compat.read_file(url)
        if sent <= len(stored) < sent + len(rest):
            compat.make_folder(directory)
            compat.write_file(url, stored[:sent] + rest)

    for key in sorted(key for key in notes if key.startswith(_UNSENT)):
        sent, rest = notes.pop(key).split()
        url = f"{directory}/{key.removeprefix(_UNSENT)}"
        _at_the_start(partial(complete, url, int(sent), bytes.fromhex(rest)), directory)


def _at_the_start(call: Callable[[], T], directory: str) -> T:
    try:
        return _retried(call, PAUSES_AT_THE_START)
    except Exception as error:
        error.add_note(
            f"fnloop: TensorBoard cannot write to {without_secrets(directory)}. Check the address "
            "and the credentials, that the bucket exists, and that its driver is installed."
        )
        raise


def _retried(call: Callable[[], T], pauses: Sequence[float]) -> T:
    for pause in pauses:
        with suppress(Exception):  # Each driver has errors of its own.
            return call()
        time.sleep(pause)
    return call()
