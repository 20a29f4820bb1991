"""Every use of a private name of ClearML's client. A test fails when one of them goes away."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from clearml import Task, _Event

_diverting: Final = threading.Lock()
"""Two sinks may share a task."""


@contextmanager
def no_seeding() -> Iterator[None]:
    """`Task.init` would seed every generator with 1337."""
    from clearml import Task

    seed = Task._random_seed
    Task.set_random_seed(None)
    try:
        yield
    finally:
        Task.set_random_seed(seed)


def forget_upload(task: Task, key: str) -> None:
    """With each upload the client records all its earlier ones again, deleted or not."""
    uploads = task._artifacts_manager._task_artifact_list
    uploads[:] = [each for each in uploads if each.key != key]


@contextmanager
def diverted(task: Task, events: list[_Event]) -> Iterator[None]:
    """Put what this thread reports into `events`, and not into the client's queue.

    By default a subprocess empties that queue every five seconds, and a flush cannot wake it.
    """
    service, thread = task._reporter._report_service, threading.current_thread()
    if service is None:
        raise ValueError(f"the task {task.id} is closed")

    def add(event: _Event) -> None:
        (events.append if threading.current_thread() is thread else enqueue)(event)

    with _diverting:
        enqueue = service.add_event
        vars(service)["add_event"] = add
        try:
            yield
        finally:
            del vars(service)["add_event"]


def send(task: Task, events: list[_Event], file_prefix: int) -> list[Exception]:
    """Send events, wait for the server, and return the errors of files that failed to upload.

    The client numbers a series' files from 0 in each process. `file_prefix` keeps those of a
    continued task from overwriting the earlier ones.

    Raises:
        ValueError: The server refuses the events.
        OSError: The server failed, and may take them later.
    """
    from clearml.backend_interface.metrics.events import UploadEvent

    files = [event for event in events if isinstance(event, UploadEvent)]
    for event in files:
        event.upload_exception = None
        if event._filename is None:
            event._generate_file_name(force_pid_suffix=file_prefix)
    reporter = task._reporter
    result = reporter._metrics.write_events(
        events, async_enable=False, storage_uri=reporter._storage_uri
    )
    if result is not None and not result.ok():
        raise (ValueError if result.meta.result_code == 400 else OSError)(str(result.meta))
    return [event.upload_exception for event in files if event.upload_exception]
