"""All that fnloop uses of `SummaryWriter` and TensorBoard beyond their documented interfaces."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from torch.utils.tensorboard import SummaryWriter


class EventWriter(Protocol):
    """The object to which a `SummaryWriter` hands its events."""

    def add_event(self, event: Event) -> None: ...
    def get_logdir(self) -> str: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


def add_events(client: Any, encoded: Iterable[bytes]) -> None:
    """Write events through a `SummaryWriter`, unseen by `watch_summaries`."""
    from tensorboard.compat.proto.event_pb2 import Event

    writer: EventWriter = client._get_file_writer().event_writer
    for event in encoded:
        writer.add_event(Event.FromString(event))
    writer.flush()


def watch_summaries(client: Any, seen: Callable[[int], None]) -> None:
    """Report the step of each summary that a `SummaryWriter` gets, also after its `close()`."""
    get_file_writer = client._get_file_writer

    def watched() -> object:
        file = get_file_writer()
        if "add_summary" not in vars(file):
            add = file.add_summary

            def add_summary(
                summary: object, global_step: int | None = None, walltime: float | None = None
            ) -> None:
                add(summary, global_step, walltime)
                seen(int(global_step or 0))

            file.add_summary = add_summary
        return file

    client._get_file_writer = watched


def redirected(make: Callable[[str], SummaryWriter], target: EventWriter) -> SummaryWriter:
    """A `SummaryWriter`, made for a folder by `make`, whose events go to `target` instead."""
    # Its constructor always starts a file, which must not appear among the target's.
    with tempfile.TemporaryDirectory(prefix="fnloop-") as folder:
        made = make(folder)
        client: Any = made
        file = client._get_file_writer()
        client.close()
    file.event_writer, client.log_dir = target, target.get_logdir()

    def get_file_writer() -> object:
        if client.all_writers is None:
            client.file_writer, client.all_writers = file, {client.log_dir: file}
        return file

    client._get_file_writer = get_file_writer
    get_file_writer()
    return made


def _gfile() -> Any:
    """TensorBoard's file access, so that a URL needs the same driver and keys as its reader."""
    return importlib.import_module("tensorboard.compat").tf.io.gfile


def make_folder(url: str) -> None:
    _gfile().makedirs(url)


def names_in(url: str) -> list[str]:
    return [*_gfile().listdir(url)] if _gfile().exists(url) else []


def read_file(url: str) -> bytes:
    """The file's content, which is empty if there is no such file."""
    if not _gfile().exists(url):
        return b""
    with _gfile().GFile(url, "rb") as file:
        return bytes(file.read())


def write_file(url: str, content: bytes) -> None:
    """Replace the file in one upload."""
    with _gfile().GFile(url, "wb") as file:
        file.write(content)
