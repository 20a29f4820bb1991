"""The TensorBoard sink."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing

import attrs

from fnloop._language.moments import Moment
from fnloop._shipped.records import Record, Writer


def _folder(directory: str | os.PathLike[str]) -> str:
    path = os.fspath(directory)
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


@attrs.frozen
class TensorBoard:
    """Event files in a folder, for `tensorboard --logdir`."""

    directory: str = attrs.field(converter=_folder)

    def open(self, moment: Moment, /) -> AbstractContextManager[Writer]:
        return closing(_EventWriter(self.directory))


class _EventWriter:
    def __init__(self, directory: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = Event
        self._file = EventFileWriter(directory, max_queue_size=1000, flush_secs=2)

    def write(self, step: int, records: Sequence[Record], /) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in records:
            event.summary.value.add(tag=tag, simple_value=value)
        self._file.add_event(event)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()
