"""The Polyaxon sink."""

from __future__ import annotations

import datetime
import glob
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final

import attrs

from fnloop import _arguments as arguments
from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Text
from fnloop._logging.sink import Context, Entry, Outcome, Uploading, Writer
from fnloop.sinks import _polyaxon_compat as compat
from fnloop.sinks import _trackers as trackers
from fnloop.sinks._files import png
from fnloop.sinks._polyaxon_uploads import take_over
from fnloop.sinks._trackers import Call, Calls, Options

if TYPE_CHECKING:
    from traceml.tracking import Run

_STATUS: Final = {"finished": "succeeded", "failed": "failed", "interrupted": "stopped"}


@attrs.frozen(init=False)
class Polyaxon:
    """A Polyaxon run. With no arguments it is the job's own, or that of `tracking.init()`.

    Args:
        project: Of a new run, as `"owner/project"` or `"project"`.
        name: Of a new run.
        run: A `traceml.tracking.Run` of yours to use instead. It is left running.
        options: For `traceml.tracking.Run`, such as `tags` or `is_offline`.
    """

    project: str | None
    name: str | None
    run: Run | None
    _options: Options

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        *,
        run: Run | None = None,
        **options: object,
    ) -> None:
        trackers.optional_texts('sinks.Polyaxon("digits")', project=project, name=name)
        trackers.alone("run", run, "log_np_histogram", project=project, name=name, **options)
        trackers.assign(self, project, name, run, Options(options))

    @property
    def place(self) -> tuple[str, ...]:
        return (repr((self.project, self.name, self.run is None)),)

    def open(self, context: Context, /) -> Writer[Run]:
        trackers.require("traceml", "polyaxon")
        trackers.require("polyaxon", "polyaxon")
        return _RunWriter(self, context)


class _RunWriter(Calls, Uploading):
    def __init__(self, sink: Polyaxon, context: Context) -> None:
        from polyaxon import settings
        from traceml import tracking

        super().__init__("Polyaxon", context)
        theirs = tracking.TRACKING_RUN if sink == Polyaxon() else sink.run
        given = sink._options.values
        in_a_job = bool(settings.CLIENT_CONFIG.is_managed) and not given.get("is_new")
        self._made_client = theirs is None
        self._owned = theirs is None and not in_a_job and "run_uuid" not in given
        earlier = context.notes.get("run_id")
        extra: dict[str, object] = {"is_new": True} if self._owned else {"collect_artifacts": True}
        if self._owned and earlier:
            # Only a client that counts as new uploads its files and can end its run.
            extra |= {"run_uuid": earlier, "auto_create": False}
        with trackers.hooks_kept():
            self.client = theirs or sink._options.call(
                tracking.Run, project=sink.project, name=sink.name, **extra
            )
        run_id = context.notes["run_id"] = getattr(self.client, "run_uuid", None) or ""
        self._continued = run_id == earlier
        self._stored: dict[str, int] = {}
        if self._owned and earlier:
            self._reopen()
        self._uploader = take_over(self.client, context.warn)

    def files_sent(self) -> int:
        return self._uploader.files_sent if self._uploader else 0

    def _reopen(self) -> None:
        run = self.client
        run.start()
        if compat.is_offline(run):
            return
        # Otherwise an ended run would stay ended.
        self._set_status("running", "Resumed", force=True)
        # The client uploads whole files, so on a new machine it would replace the curves so far.
        events = f"{run.get_artifacts_path()}/events"
        if self.context.written and not any(files for _, _, files in os.walk(events)):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    run.download_artifacts("events", folder, extract_path=folder)
                except Exception as error:
                    self.context.warn(
                        f"Polyaxon's earlier curves cannot be fetched: {error!r}. "
                        "New ones may replace them, so check access to the run's artifacts."
                    )
                # The archive unpacks into a folder of its own name.
                for found in glob.glob(f"{glob.escape(folder)}/**/events", recursive=True)[-1:]:
                    shutil.copytree(found, events, dirs_exist_ok=True)

    def _set_status(self, status: str, reason: str, *, force: bool) -> None:
        """Queue the call behind all that the client has yet to send, and wait for it."""
        run, run_id = self.client, self.context.notes["run_id"]
        if run_id and not compat.is_offline(run):
            body = {"condition": {"type": status, "status": True, "reason": reason}, "force": force}
            run.client.runs_v1.create_run_status(
                run.owner, run.project, run_id, body, async_req=True
            ).get()

    def calls(self, entries: Sequence[Entry]) -> Iterable[Call]:
        yield from trackers.each(entries, self._log, Parameter)
        if parameters := trackers.parameters_in(entries):
            values = {_name(tag): _as_json(value) for tag, value in parameters}
            yield "parameters", partial(self.client.log_inputs, False, False, **values)
        if flush := compat.event_flusher(self.client):
            yield "records", flush

    def _log(self, entry: Entry, record: Record) -> None:
        run, name, step = self.client, _name(record.tag), entry.step
        time = datetime.datetime.fromtimestamp(entry.time, datetime.UTC)
        match record:
            case Scalar(_, value) if step > self._last_stored(name):
                run.log_metric(name, value, step, time)
            case Histogram(_, edges, counts):
                run.log_np_histogram(name, list(counts), list(edges), step, time)
            case Text(_, text):
                run.log_text(name, text, step, time)
            case Image(_, pixels):
                with tempfile.TemporaryDirectory() as folder:
                    path = os.path.join(folder, "image.png")
                    with open(path, "wb") as file:
                        file.write(png(pixels))
                    run.log_image(path, name, step, time)

    def _last_stored(self, name: str) -> int:
        """Polyaxon only appends, so points that it has from after the save are not sent again."""
        if name not in self._stored:
            self._stored[name] = -1
            path = f"{self.client.get_artifacts_path()}/events/metric/{name}.plx"
            if self._continued and os.path.exists(path):
                with open(path) as file:
                    steps = (line.partition("|")[0] for line in file)
                    self._stored[name] = max(map(int, filter(str.isdigit, steps)), default=-1)
        return self._stored[name]

    def close(self, outcome: Outcome, /) -> None:
        if self._made_client:
            try:
                self._end(outcome)
            finally:
                if self._uploader:
                    self._uploader.close()
        elif self._uploader:
            self._uploader.warn = arguments.warn  # It goes on until the caller ends the run.

    def _end(self, outcome: Outcome) -> None:
        run = self.client
        if not self._owned:
            # In some jobs the client's way of closing its files also declares a success.
            vars(run)["log_succeeded"] = lambda: None
            try:
                run.end()
            finally:
                del vars(run)["log_succeeded"]
            return
        ends = {"finished": run.log_succeeded, "failed": run.log_failed}
        ends.get(outcome, run.log_stopped)()
        # Those do nothing if the client has heard of the status from before a resumption.
        if self._uploader and not self._uploader.closed.is_set():
            run.end()
        # Nor do they wait for the server, and an update under way can undo them.
        self._set_status(_STATUS[outcome], "Ended", force=self._continued)


def _name(tag: str) -> str:
    """Slashes become `__`, as in Polyaxon. What it would drop or merge gets a digest."""
    word = "[A-Za-z0-9]+"
    reserved = "(?!(self|reset|async_req)$)"  # The parameters of log_inputs.
    return trackers.safe_name(tag, f"{reserved}{word}([/_-]{word})*").replace("/", "__")


def _as_json(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
