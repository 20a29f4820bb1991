"""The ClearML sink."""

from __future__ import annotations

import html
import itertools
import math
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final, Literal

import attrs

from fnloop import _arguments as arguments
from fnloop._logging.records import (
    Histogram,
    Image,
    Parameter,
    Record,
    Scalar,
    Table,
    Text,
    cell_text,
)
from fnloop._logging.sink import Context, Entry, Outcome, Writer
from fnloop.sinks import _clearml_compat as compat
from fnloop.sinks import _trackers as trackers
from fnloop.sinks._trackers import Call, Calls, Options

if TYPE_CHECKING:
    from clearml import Task, _Event

_EXAMPLE: Final = 'sinks.ClearML("examples", "digits")'
_CAPTURED_TWICE: Final = ("tensorboard", "tensorflow", "matplotlib", "pytorch")


@attrs.frozen(init=False)
class ClearML:
    """A ClearML task: a new one, or the one that is running already.

    Args:
        project: Of a new task.
        name: Of a new task.
        task_type: Of a new task, such as `"testing"`. The default is training.
        mode: `"offline"` keeps the task on this machine, and `"disabled"` drops all records. By
            default ClearML's own configuration decides.
        task: A task of yours to use instead. It is left running.
        options: For `Task.init`.
    """

    project: str | None
    name: str | None
    task_type: str | None
    mode: Literal["offline", "disabled"] | None
    task: Task | None
    _options: Options

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        *,
        task_type: str | None = None,
        mode: Literal["offline", "disabled"] | None = None,
        task: Task | None = None,
        **options: object,
    ) -> None:
        new = {"project": project, "name": name, "task_type": task_type}
        trackers.optional_texts(_EXAMPLE, **new)
        if mode not in (None, "offline", "disabled"):
            raise ValueError(
                f'mode must be "offline" or "disabled", got {arguments.shown(mode)}. '
                "Leave it out to report to the server."
            )
        trackers.alone("task", task, "get_logger", **new, offline=mode == "offline" or None)
        trackers.alone("task", task, "get_logger", **options)
        trackers.assign(self, project, name, task_type, mode, task, Options(options))

    @property
    def place(self) -> tuple[str, ...]:
        return (repr((self.project, self.name, self.mode, self.task is None)),)

    def open(self, context: Context, /) -> Writer[Task]:
        if self.mode == "disabled":
            return _Disabled()
        trackers.require("clearml", "clearml")
        return _Reporter(self, context)


class _Disabled:
    direct = True

    @property
    def client(self) -> Task:
        raise LookupError('There is no ClearML task with mode="disabled". Use mode="offline".')

    def write(self, entries: Sequence[Entry], /) -> None:
        pass

    def close(self, outcome: Outcome, /) -> None:
        pass


class _Reporter(Calls):
    switched_offline = False
    """Whether a sink has switched ClearML offline. Undoing that would contact the server."""

    def __init__(self, sink: ClearML, context: Context) -> None:
        from clearml import Task

        super().__init__("ClearML", context)
        goes_offline = sink.mode == "offline" and not Task.is_offline()
        running = sink.task or Task.current_task()
        self._owned = running is None
        if running is not None and sink.task is None:
            _require_same(sink, running, goes_offline)
        if goes_offline:
            Task.set_offline(True)
            _Reporter.switched_offline = True
        elif self._owned and sink.mode is None and self.switched_offline and Task.is_offline():
            raise ValueError(
                'An earlier sink with mode="offline" took ClearML offline for this process. Pass '
                'mode="offline" here too, or first call clearml.Task.set_offline(False).'
            )
        self.client = running or self._start(sink)
        if not isinstance(self.client.id, str):
            raise RuntimeError(
                "ClearML gave a stub that drops everything, in place of a task. It does so under "
                "CLEARML_IGNORE_MISSING_CONFIG, and in a child of a process whose task has closed "
                "(unset CLEARML_PROC_MASTER_ID and TRAINS_PROC_MASTER_ID). To log nothing, pass "
                'mode="disabled".'
            )
        context.notes["run_id"] = self.client.id
        self._logger = self.client.get_logger()
        self._file_prefix = secrets.randbits(32) + 1

    def _start(self, sink: ClearML) -> Task:
        from clearml import Task
        from clearml.backend_api import Session

        # With no server configured, ClearML's own error is the better one.
        if (
            not Task.is_offline()
            and (host := Session.get_api_server_host()) != Session.default_host
        ):
            remedy = 'Correct it with `clearml-init`, or pass mode="offline".'
            trackers.require_server("ClearML", host, remedy)
        given = dict(sink._options.values)
        frameworks = given.get("auto_connect_frameworks", {})
        if isinstance(frameworks, Mapping):
            given["auto_connect_frameworks"] = {
                **dict.fromkeys(_CAPTURED_TWICE, False),
                **frameworks,
            }
        earlier = self.context.notes.get("run_id")
        if earlier and not Task.is_offline():
            # With True in place of 0, ClearML would shift all steps by the last one.
            given |= {"reuse_last_task_id": earlier, "continue_last_task": 0}
        with compat.no_seeding(), trackers.hooks_kept():
            return Options(given).call(
                Task.init,
                project_name=sink.project,
                task_name=sink.name,
                task_type=sink.task_type,
                reuse_last_task_id=False,
                auto_connect_arg_parser=False,
                auto_connect_streams=False,
            )

    def calls(self, entries: Sequence[Entry]) -> Iterable[Call]:
        events: list[_Event] = []
        yield from trackers.each(entries, partial(self._collect, events), Parameter)
        yield "records", partial(self._send, events)
        if parameters := trackers.parameters_in(entries):
            values = {f"General/{tag}": value for tag, value in parameters}
            yield "parameters", partial(self.client.update_parameters, values)

    def _collect(self, events: list[_Event], entry: Entry, record: Record) -> None:
        with compat.diverted(self.client, events):
            self._report(entry, record)

    def _send(self, events: list[_Event]) -> None:
        if errors := compat.send(self.client, events, self._file_prefix):
            self.context.warn(
                f"ClearML could not upload images, and drops them: {errors[0]!r:.200}. "
                "Check that its file server can be reached."
            )

    def _report(self, entry: Entry, record: Record) -> None:
        logger, step = self._logger, entry.step
        match record:
            case Scalar(tag, value) if not math.isfinite(value):
                self.context.warn(
                    f"ClearML would show NaN or inf in {tag!r} as 0, so skips them. "
                    "To keep them, log to sinks.JsonLines too."
                )
            case Scalar(_, value):
                logger.report_scalar(*self._split(record), value, step)
            case Histogram(_, edges, counts):
                middles = [f"{a / 2 + b / 2:.6g}" for a, b in itertools.pairwise(edges)]
                logger.report_histogram(*self._split(record), counts, step, xlabels=middles)
            case Image(_, pixels):
                logger.report_image(*self._split(record), step, image=pixels)
            case Table():
                # Its page draws the cells with Plotly, which reads tags and entities.
                rows = (record.columns, *record.rows)
                cells = [
                    [html.escape(cell_text(cell), quote=False) for cell in row] for row in rows
                ]
                logger.report_table(*self._split(record), step, table_plot=cells)
            case Text(tag, text):
                logger.report_text(f"{tag} at step {step}: {text}", print_console=False)

    def _split(self, record: Record) -> tuple[str, str]:
        """Title and series. Of two tags that would share them, the later one gets a digest."""
        scalar = isinstance(record, Scalar)
        # Plots and images become file names and HTML, in which ClearML replaces characters.
        tag = record.tag if scalar else trackers.safe_name(record.tag, r"\w[\w -]*(/\w[\w -]*)*")
        title, series = split(tag, isinstance(record, Histogram))
        key = repr((title, series) if scalar else re.sub(r"[/.]", "_", f"{title}|{series}"))
        if self.context.notes.setdefault(key, record.tag) != record.tag:
            series += f"-{trackers.digest(record.tag)}"
        return title, series

    def close(self, outcome: Outcome, /) -> None:
        task = self.client
        if not self._owned:
            return
        offline = task.is_offline()
        if offline and outcome != "finished":
            task.add_tags([outcome])  # An offline task has no status.
        with trackers.hooks_kept():
            task.close()
        # Only after closing: ClearML kills a process whose open task has ended. An agent that
        # runs the task sets the status itself.
        if task.running_locally() and not offline:
            if outcome == "failed":
                task.mark_failed(force=True)
            elif outcome == "interrupted":
                task.stopped(force=True)


def split(tag: str, histogram: bool) -> tuple[str, str]:
    """The title and series that ignite gives."""
    if histogram and (found := re.fullmatch(r"(.*?\b(?:weights|grads))/([^/]+)/(.+)", tag)):
        return f"{found[1]}_{found[2]}", found[3].replace("/", ".")
    if found := re.fullmatch(r"(.*?\b(?:weights|grads)_[^/]+/[^/]+)/(.+)", tag):
        return found[1], found[2].replace("/", ".")
    if found := re.fullmatch(r"(.+)/group_(\d+)", tag):
        return found[1], found[2]
    parts = tag.split("/")
    cut = 1 if len(parts) < 3 else 2
    return "/".join(parts[:cut]) or tag, "/".join(parts[cut:]) or tag


def _require_same(sink: ClearML, running: Task, wants_offline: bool) -> None:
    differs = sink.name not in (None, running.name) or (
        sink.project is not None and sink.project != running.get_project_name()
    )
    if wants_offline or (differs and running.running_locally()):
        raise ValueError(
            f"The ClearML task {running.name!r} is running already, and is not the one that "
            f"{sink!r} describes. Use it with sinks.ClearML(), close it first, or pass task=."
        )
