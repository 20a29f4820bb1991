"""The store that keeps checkpoints as artifacts of ClearML tasks."""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Final, NamedTuple, Protocol, cast

from fnloop import _arguments as arguments
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.protocol import OnAServer, in_use
from fnloop._checkpoint.stores.remote import downloads
from fnloop.sinks import _clearml as sink
from fnloop.sinks import _clearml_compat as compat
from fnloop.sinks import _clearml_tasks as clearml_tasks
from fnloop.sinks import _trackers as trackers

if TYPE_CHECKING:
    from clearml import Artifact, Task

_SLOT: Final = re.compile(r"fnloop-[\w-]+-\d+")
_editing: Final = threading.Lock()
"""Several stores may share a task, and each save sets its `output_uri` for a while."""


class _Slot(NamedTuple):
    task: Task
    key: str
    artifact: Artifact
    name: str
    serial: int
    """Tells the later of two saves of one name, should a crash leave both."""
    by_name: bool
    """Whether the run that saved it found its files by project and name, and so had seen all."""


class AnyTask(Protocol):
    """A `clearml.Task`, in terms that hold where ClearML is not installed."""

    @property
    def upload_artifact(self) -> Callable[..., object]: ...


class ClearMLStore(OnAServer):
    """Checkpoints as artifacts of a ClearML task, in slots that are used again.

    Args:
        task: The run's `sinks.ClearML`, whose project and name are how a restarted script finds
            its files; or a task of yours; or a task's id. By default, the task running now.
        output_uri: A folder or URL for the files. By default they go where the task uploads to.
    """

    def __init__(
        self,
        task: sink.ClearML | AnyTask | str | None = None,
        *,
        output_uri: str | os.PathLike[str] | None = None,
    ) -> None:
        if importlib.util.find_spec("clearml") is None:
            raise ModuleNotFoundError(
                'fl.ClearMLStore needs clearml. Install it with: pip install "fnloop[clearml]"',
                name="clearml",
            )
        self._source = clearml_tasks.source_of(cast("sink.ClearML | Task | str | None", task))
        self._output_uri = None if output_uri is None else _absolute(output_uri)
        self._reserved: dict[str, list[Task]] = {}
        """The tasks found for each reservation, so that a save need not search again."""
        self._file_server: str | None = None
        """An address at the service that the latest upload or download used."""

    def __str__(self) -> str:
        source = self._source
        if isinstance(source, clearml_tasks.Named):
            return f"the ClearML task {source.name!r} of {source.project!r}"
        return f"the ClearML task {source if isinstance(source, str) else source.id}"

    @contextmanager
    def reserve(self, prefix: str, /) -> Iterator[None]:
        """ClearML has no locks, so this keeps apart only the runs on one machine."""
        from clearml.config import get_cache_dir

        named = isinstance(self._source, clearml_tasks.Named)
        # Clones share a name, and one machine may run several.
        agents = clearml_tasks.agents_task_id() if named else None
        identity = hashlib.sha256((agents or str(self)).encode()).hexdigest()[:16]
        locks = Folder(Path(get_cache_dir(), "fnloop", identity))
        with ExitStack() as stack:
            try:
                stack.enter_context(locks.reserve(prefix))
            except RuntimeError:
                raise in_use(self) from None
            if (
                isinstance(self._source, clearml_tasks.Named)
                and clearml_tasks.running_task()
                and not self._source.running()
            ):
                raise ValueError(
                    f"Another task is running, and not {self}. Close it first, or keep the "
                    "checkpoints in it with fl.ClearMLStore()."
                )
            tasks = self._find(to_write=True)
            if self._output_uri:
                clearml_tasks.require_writable(self._output_uri)
            if not named:
                clearml_tasks.require_editable(tasks[0])
                if prefix == retention.LATEST:
                    _warn_of_namesakes(tasks[0])
            self._reserved[prefix] = tasks
            stack.callback(self._reserved.pop, prefix)
            yield

    def names(self) -> list[str]:
        """The names of the complete files."""
        return sorted({slot.name for slot in _slots(self._tasks())})

    def save(
        self, name: str, write: Callable[[BinaryIO], None], metadata: Mapping[str, object], /
    ) -> None:
        """Upload into a free slot, so that no file is overwritten."""
        with tempfile.TemporaryDirectory(prefix="fnloop-") as folder, _editing:
            tasks = self._tasks()
            task = self._sinks_task() or tasks[0]
            before = _slots(tasks)
            serial = max((slot.serial for slot in before), default=0) + 1
            key = _free_key(task, name)
            # The file is named for its slot, or ClearML would orphan what a crash left there.
            local = Path(folder, f"{key}.pt")
            with local.open("wb") as file:
                write(file)
            by_name = isinstance(self._source, clearml_tasks.Named)
            notes = {**metadata, "name": name, "serial": serial, "by_name": by_name}
            self._upload(task, key, local, notes)
            # ClearML reports success even if its server refused the entry.
            if (key, serial) not in [(slot.key, slot.serial) for slot in _slots([task])]:
                raise OSError(
                    f"ClearML did not record {name} in {self}. Its log has the cause. Check that "
                    "its server can be reached, and that you may edit the task."
                )
            self._free(before, name)

    def fetch(self, name: str, /) -> Path:
        """A local copy, which lasts until the process ends."""
        found = [slot for slot in _slots(self._tasks()) if slot.name == name]
        if not found:
            raise FileNotFoundError(f"There is no {name} in {self}. Choose one of {self.names()}.")
        artifact = max(found, key=lambda slot: slot.serial).artifact
        self._file_server = artifact.url
        # ClearML caches by URL, and a slot's URL has held other files.
        cached = artifact.get_local_copy(extract_archive=False, force_download=True)
        if cached is None:
            raise OSError(
                f"{name} of {self} cannot be fetched from {trackers.without_secrets(artifact.url)}."
                f" Restore access to it, or delete the artifact {artifact.name!r} to do without it."
            )
        return Path(shutil.copyfile(cached, Path(tempfile.mkdtemp(dir=downloads().name), name)))

    def remove(self, name: str, /) -> None:
        """Delete the artifact and its file, if there is one and it is this store's to delete."""
        with _editing:
            self._free(_slots(self._tasks()), name)

    def _free(self, slots: list[_Slot], name: str) -> None:
        for slot in slots:
            if slot.name == name and self._owns(slot):
                _delete(slot)

    def _owns(self, slot: _Slot) -> bool:
        """A task that only shares the name may be another experiment's, or be running elsewhere."""
        if not isinstance(self._source, clearml_tasks.Named):
            return True
        running = self._source.running()
        if running and running.id == slot.task.id:
            return True
        return slot.by_name and slot.task.is_offline()  # Offline, each resumption is a new task.

    def _probe(self) -> None:
        """Return if the services answer. The client retries for as long as one does not."""
        from clearml import StorageManager, Task

        if not Task.is_offline():
            Task.get_project_id("fnloop")
        if address := self._file_server:
            StorageManager.exists_file(address)

    def _sinks_task(self) -> Task | None:
        """If the store was given a sink by name: its task, which has to be running."""
        if not isinstance(self._source, clearml_tasks.Named):
            return None
        if (task := self._source.running()) is None:
            raise RuntimeError(
                f"Checkpoints have nowhere to go, as {self} is not running. Add the store's sink "
                "to the plan, as in fl.log(when, tracker, ...) or sinks.connect(tracker)."
            )
        return task

    def _require_ready(self) -> None:
        self._sinks_task()

    def _upload(self, task: Task, key: str, local: Path, metadata: Mapping[str, object]) -> None:
        with ExitStack() as stack:
            stack.enter_context(clearml_tasks.reopened(task))
            if self._output_uri and self._output_uri != task.output_uri:
                stack.callback(setattr, task, "output_uri", task.output_uri)
                task.output_uri = self._output_uri
            place = task.output_uri or task.get_logger().get_default_upload_destination()
            self._file_server = f"{place}/{key}"
            task.upload_artifact(key, local, metadata=metadata, wait_on_upload=True)

    def _find(self, *, to_write: bool = False) -> list[Task]:
        from clearml import Task

        source, running = self._source, clearml_tasks.running_task()
        if isinstance(source, str):
            if running and running.id == source:
                return [running]
            clearml_tasks.require_task(source)
            return [Task.get_task(task_id=source)]
        if not isinstance(source, clearml_tasks.Named):
            return [source]
        if agents := clearml_tasks.agents_task_id():
            # It is a clone, whose template has the same name, or is itself being restarted.
            return [running or Task.get_task(task_id=agents)]
        if source.offline and not (running or Task.is_offline()):
            Task.set_offline(True)  # The sink is about to do the same.
            sink._Reporter.switched_offline = True
        found = [
            task for task in clearml_tasks.namesakes(source.project, source.name) if _slots([task])
        ]
        # A clone is another experiment, so no run here resumes from it. It can still be read.
        local = [task for task in found if not clearml_tasks.is_an_agents(task)]
        return local if local or to_write else found

    def _tasks(self) -> list[Task]:
        """The tasks that hold this store's files, or will."""
        reserved = [*self._reserved.values()]
        found = reserved[0] if reserved else self._find()
        source = self._source
        running = (
            source.running()
            if isinstance(source, clearml_tasks.Named)
            else clearml_tasks.running_task()
        )
        if running is None:
            return found
        # Two objects for one task would undo each other's edits.
        others = [task for task in found if task.id != running.id]
        ours = isinstance(source, clearml_tasks.Named) or len(others) < len(found)
        return [running, *others] if ours else found


def _absolute(uri: str | os.PathLike[str]) -> str:
    given = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    text = arguments.text(given, "output_uri", 'output_uri="s3://bucket/models"')
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().absolute())


def _warn_of_namesakes(task: Task) -> None:
    """`Task.init` makes a new task at each start, in which there is nothing to resume."""
    project = task.get_project_name()
    if not project or not task.running_locally() or _slots([task]):
        return
    namesakes = clearml_tasks.namesakes(project, task.name)
    if earlier := _slots(each for each in namesakes if not clearml_tasks.is_an_agents(each)):
        arguments.warn(
            f"The ClearML task {task.id} has no checkpoints, so this run begins anew, though "
            f"{earlier[0].task.id} of the same name has some. To resume it, pass "
            f"sinks.ClearML({project!r}, {task.name!r}) or that id to fl.ClearMLStore."
        )


def _slots(tasks: Iterable[Task]) -> list[_Slot]:
    found = []
    for task in tasks:
        task.reload()
        for key, artifact in task.artifacts.items():
            notes = artifact.metadata if _SLOT.fullmatch(key) else {}
            if "name" in notes and "serial" in notes:
                serial, by_name = int(notes["serial"]), notes.get("by_name") == "True"
                found.append(_Slot(task, key, artifact, notes["name"], serial, by_name))
    return found


def _free_key(task: Task, name: str) -> str:
    entry = retention.entry_of(name)
    kind = "latest" if entry is None or entry.prefix == retention.LATEST else entry.prefix[:-1]
    stem = re.sub(r"[^\w-]", "_", kind)
    taken = task.artifacts
    return next(key for n in itertools.count() if (key := f"fnloop-{stem}-{n}") not in taken)


def _delete(slot: _Slot) -> None:
    compat.forget_upload(slot.task, slot.key)
    with clearml_tasks.reopened(slot.task):
        # A file that is gone already is no reason to end the run.
        slot.task.delete_artifacts([slot.key], raise_on_errors=False)
    if slot.key in slot.task.artifacts:
        raise OSError(
            f"ClearML did not delete {slot.name} from the task {slot.task.id}. Its log has the "
            "cause. Check that its server can be reached, and that you may edit the task."
        )
