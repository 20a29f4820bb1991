"""Finding the ClearML tasks that hold a run's checkpoints."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

from fnloop import _arguments as arguments
from fnloop.sinks import _clearml as sink
from fnloop.sinks import _trackers as trackers

if TYPE_CHECKING:
    from clearml import Task

_EXAMPLE: Final = 'fl.ClearMLStore(tracker), with tracker = sinks.ClearML("examples", "digits")'


class Named(NamedTuple):
    project: str
    name: str
    offline: bool

    def running(self) -> Task | None:
        """The running task, if it has this name. Files in another would never be found again."""
        task = running_task()
        if task is None or not task.running_locally():
            return task
        return task if (task.get_project_name(), task.name) == (self.project, self.name) else None


def source_of(given: sink.ClearML | Task | str | None) -> Named | Task | str:
    if isinstance(given, str):
        return arguments.text(given, "A task's id", _EXAMPLE)
    if isinstance(given, sink.ClearML):
        if given.mode == "disabled":
            raise ValueError(
                'A sink with mode="disabled" has no task to keep checkpoints in. Use '
                'mode="offline", or name a folder in place of fl.ClearMLStore.'
            )
        if given.project and given.name:
            return Named(given.project, given.name, given.mode == "offline")
        given = given.task
    task = running_task() if given is None else given
    if task is None:
        raise ValueError(
            "No ClearML task is running, and without a project and a name a restarted script "
            f"could not find its checkpoints. Pass a task, its id, or a sink with both: {_EXAMPLE}"
        )
    if not hasattr(task, "upload_artifact"):
        raise TypeError(
            f"task must be a sinks.ClearML, a clearml.Task or its id, got {arguments.shown(task)}. "
            f"For example: {_EXAMPLE}"
        )
    return task


def running_task() -> Task | None:
    from clearml import Task

    task = Task.current_task()
    return task if task is not None and isinstance(task.id, str) else None  # Not ClearML's stub.


def agents_task_id() -> str | None:
    """The task that an agent runs in this process. It is known before `Task.init`."""
    from clearml.config import get_remote_task_id

    return get_remote_task_id() or None


def is_an_agents(task: Task) -> bool:
    """The server takes this tag away from a task that is cloned or enqueued."""
    return not task.is_offline() and "development" not in (task.get_system_tags() or ())


def require_editable(task: Task) -> str:
    """The status that the task ended with, or "" if it is open."""
    status = "" if task.is_offline() else task.get_status()
    if status in ("closed", "publishing", "published"):
        raise PermissionError(
            f"The ClearML task {task.id} is {status}, so its files cannot change. Keep the "
            "checkpoints in a new task, and pass this one's latest file as start=."
        )
    if status not in ("completed", "stopped", "failed"):
        return ""
    if agents_task_id() not in (None, task.id):
        raise PermissionError(
            f"The ClearML task {task.id} is {status}, and is not the one that this agent runs. "
            f"To keep each clone's checkpoints in its own task, pass the sink: {_EXAMPLE}"
        )
    return status


@contextmanager
def reopened(task: Task) -> Iterator[None]:
    """The server refuses to change the artifacts of a task that has ended."""
    if not (status := require_editable(task)):
        yield
        return
    end = {"completed": task.mark_completed, "stopped": task.stopped, "failed": task.mark_failed}
    task.mark_started(force=True)
    try:
        yield
    finally:
        end[status](force=True)


def require_server() -> None:
    from clearml.backend_api import Session

    if (host := Session.get_api_server_host()) != Session.default_host:
        remedy = 'Correct it with `clearml-init`, or give the sink mode="offline".'
        trackers.require_server("ClearML", host, remedy)


def require_task(task_id: str) -> None:
    from clearml import Task
    from clearml.config import get_offline_dir

    if not Task.is_offline():
        require_server()
    elif not Path(get_offline_dir(task_id), "task.json").exists():  # ClearML would make one up.
        raise FileNotFoundError(
            f"There is no offline ClearML task {task_id!r} in {get_offline_dir()}. Pass the id of "
            f"one, or a sink: {_EXAMPLE}"
        )


def require_writable(uri: str) -> None:
    from clearml.storage.helper import StorageHelper

    try:
        if "://" not in uri.removeprefix("file://"):
            Path(uri.removeprefix("file://")).mkdir(parents=True, exist_ok=True)
        helper = StorageHelper.get(uri)
        if helper is None:
            raise ValueError("it has no driver or credentials for that")
        helper.check_write_permissions(uri)
    except Exception as error:  # Each driver has errors of its own.
        raise OSError(
            f"ClearML cannot write to {trackers.without_secrets(uri)} ({error}). Correct "
            "output_uri, or its credentials in clearml.conf."
        ) from error


def namesakes(project: str, name: str) -> list[Task]:
    from clearml import Task
    from clearml.config import get_offline_dir

    if not Task.is_offline():
        require_server()
        pattern = f"^{re.escape(name)}$"
        return Task.get_tasks(project_name=project, task_name=pattern, allow_archived=False)
    found = []
    for path in sorted(Path(get_offline_dir()).glob("*/task.json")):
        try:
            details = json.loads(path.read_bytes())
        except ValueError:  # ClearML rewrites it in place.
            arguments.warn(
                f"{path} is damaged, so any checkpoints of that task cannot be found. Pass the "
                "newest of its .pt files as start=, or delete its folder."
            )
            continue
        if (details.get("project_name"), details.get("name")) == (project, name):
            found.append(Task.get_task(task_id=path.parent.name))
    return found
