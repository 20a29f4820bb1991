"""The MLflow sink."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TYPE_CHECKING, Final

import attrs

from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Table, Text
from fnloop._logging.sink import Context, Entry, Outcome, Uploading, Writer
from fnloop._process import background
from fnloop.sinks import _mlflow_compat as compat
from fnloop.sinks import _trackers as trackers
from fnloop.sinks._trackers import Call, Calls, Options

if TYPE_CHECKING:
    from mlflow import MlflowClient

_EXAMPLE: Final = 'sinks.MLflow("sqlite:///mlflow.db", experiment="digits")'
_STATUS: Final = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_METRICS_IN_A_CALL: Final = 1000
_SECONDS_FOR_A_FILE: Final = 2.0
"""After this time, an artifact's upload goes on beside the other records."""
_MOST_LATE_FILES: Final = 3
_SECONDS_FOR_LATE_FILES: Final = 20.0
"""With the three waits above, this stays within what the end of a run allows a tracker."""


@attrs.frozen(init=False)
class MLflow:
    """An MLflow run. With no arguments it is the active run or `MLFLOW_RUN_ID`, if there is one.

    Args:
        tracking_uri: A server or database. The default is MLflow's own setting.
        experiment: The name of a new run's experiment, which is created if need be. The default
            is MLflow's own setting.
        name: Of a new run.
        run_id: A run of yours to use instead. It is left running.
        options: For `MlflowClient.create_run`, such as `tags`.
    """

    tracking_uri: str | None = attrs.field(repr=lambda uri: repr(trackers.without_secrets(uri)))
    experiment: str | None
    name: str | None
    run_id: str | None
    _options: Options

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        name: str | None = None,
        run_id: str | None = None,
        **options: object,
    ) -> None:
        new = {"experiment": experiment, "name": name}
        trackers.optional_texts(_EXAMPLE, tracking_uri=tracking_uri, run_id=run_id, **new)
        trackers.alone("run_id", run_id, "encode", **new, **options)
        trackers.assign(self, tracking_uri, experiment, name, run_id, Options(options))

    @property
    def place(self) -> tuple[str, ...]:
        run = repr((self.experiment, self.name, self.run_id))
        return trackers.without_secrets(self.tracking_uri), run

    def open(self, context: Context, /) -> Writer[MlflowClient]:
        trackers.require("mlflow", "mlflow")
        return _RunWriter(self, context)


class _RunWriter(Calls, Uploading):
    def __init__(self, sink: MLflow, context: Context) -> None:
        import mlflow

        super().__init__("MLflow", context)
        remedy = f"Start one with `mlflow server`, or correct the address, as in {_EXAMPLE}"
        trackers.require_server("MLflow", sink.tracking_uri or mlflow.get_tracking_uri(), remedy)
        self.client = mlflow.MlflowClient(sink.tracking_uri)
        active = mlflow.active_run() if sink == MLflow() else None
        theirs = active.info.run_id if active else sink.run_id or self._from_the_environment(sink)
        self._owned = theirs is None
        earlier = context.notes.get("run_id")
        self._id = context.notes["run_id"] = theirs or self._reopen(earlier) or self._start(sink)
        run = self.client.get_run(self._id)
        if sink.tracking_uri:
            compat.send_files_to(sink.tracking_uri, self._id, run.info.artifact_uri)
        data = run.data
        self._parameters = dict(data.params)
        self._late: dict[Future[None], str] = {}
        self._stalled = False
        self._files_sent = 0
        # MLflow cannot delete points, so those that it has from after the save are not sent again.
        stored = data.to_proto().metrics if self._id == earlier else ()
        self._stored = {metric.key: metric.step for metric in stored}

    def files_sent(self) -> int:
        return self._files_sent

    def _from_the_environment(self, sink: MLflow) -> str | None:
        """The run that `mlflow run` or a scheduler has made, unless the sink describes another."""
        run_id = os.environ.get("MLFLOW_RUN_ID")
        wanted = sink == MLflow(sink.tracking_uri)
        return run_id if wanted and run_id and self._can_continue(run_id) else None

    def _reopen(self, run_id: str | None) -> str | None:
        if run_id is None or not self._can_continue(run_id):
            return None
        self.client.update_run(run_id, status="RUNNING")
        return run_id

    def _can_continue(self, run_id: str) -> bool:
        try:
            deleted = self.client.get_run(run_id).info.lifecycle_stage == "deleted"
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            self.context.warn(
                f"MLflow has no run {run_id} to continue, so starts a new one. "
                "To continue it, name the tracking server that holds it."
            )
            return False
        if deleted:
            self.context.warn(
                f"MLflow's run {run_id} is deleted, so a new one starts. "
                f"To get its points back: mlflow runs restore --run-id {run_id}"
            )
        return not deleted

    def _start(self, sink: MLflow) -> str:
        run = sink._options.call(self.client.create_run, self._experiment(sink), run_name=sink.name)
        return run.info.run_id

    def _experiment(self, sink: MLflow) -> str:
        """The sink's own, or the one that `mlflow.start_run` would choose."""
        import mlflow

        # An id from MLflow's global settings means nothing in another store.
        same_store = sink.tracking_uri in (None, mlflow.get_tracking_uri())
        if not sink.experiment and same_store and (chosen := compat.chosen_experiment()):
            return chosen
        if name := sink.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = self.client.get_experiment_by_name(name)
            if found and found.lifecycle_stage == "deleted":
                raise ValueError(
                    f"MLflow's experiment {name!r} is deleted. Name another, or restore it with: "
                    f"mlflow experiments restore --experiment-id {found.experiment_id}"
                )
            return found.experiment_id if found else self.client.create_experiment(name)
        given = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if experiment := given or (compat.default_experiment() if same_store else "0"):
            return experiment
        raise ValueError(f"This MLflow has no default experiment. Name one, as in {_EXAMPLE}")

    def calls(self, entries: Sequence[Entry]) -> Iterable[Call]:
        from mlflow.entities import Metric

        metrics = []
        for step, time, records in entries:
            for tag, value in (scalar for record in records for scalar in _scalars(record)):
                key = _key(tag)
                if math.isinf(value):
                    self.context.warn(
                        f"MLflow would show inf in {tag!r} as 1.8e308, so skips it. "
                        "To keep it, log to sinks.JsonLines too."
                    )
                elif step > self._stored.get(key, -1):
                    metrics.append(Metric(key, value, int(time * 1000), step))
        for start in range(0, len(metrics), _METRICS_IN_A_CALL):
            some = metrics[start : start + _METRICS_IN_A_CALL]
            yield "metrics", partial(self.client.log_batch, self._id, some, synchronous=True)
        if parameters := trackers.parameters_in(entries):
            yield "parameters", partial(self._log_parameters, parameters)
        yield from trackers.each(entries, self._log_file, Scalar, Histogram, Parameter)

    def _log_parameters(self, parameters: list[Parameter]) -> None:
        from mlflow.entities import Param

        known = dict(self._parameters)
        for tag, value in parameters:
            if known.setdefault(_key(tag), str(value)) != str(value):
                self.context.warn(
                    f"MLflow cannot change a parameter: {tag!r} keeps its first value. "
                    "Log a value that changes as a scalar."
                )
        new = [Param(key, value) for key, value in known.items() if key not in self._parameters]
        self.client.log_batch(self._id, params=new, synchronous=True)
        self._parameters = known

    def _log_file(self, entry: Entry, record: Record) -> None:
        """Files have a store of their own. If that alone is failing, the metrics must not wait."""
        if self._late:
            self.client.get_run(self._id)  # If the tracker is down too, all records wait for it.
            self._settle_late_files()
        if len(self._late) >= _MOST_LATE_FILES and not self._one_more_settles():
            self._drop(record.tag, "no answer in time")
            return
        worker = background.Worker("fnloop MLflow file")
        upload = worker.submit(partial(self._upload_or_drop, entry, record))
        if _one_ends([upload], _SECONDS_FOR_A_FILE):
            upload.result()
        else:
            self._late[upload] = record.tag

    def _one_more_settles(self) -> bool:
        """A slow store is waited for, but one that has stalled is not waited for again."""
        seconds = 0 if self._stalled else _SECONDS_FOR_LATE_FILES
        self._stalled = not _one_ends(self._late, seconds)
        self._settle_late_files()
        return not self._stalled

    def _settle_late_files(self) -> None:
        for upload in wait(self._late, 0).done:
            tag = self._late.pop(upload)
            if error := upload.exception():
                self._drop(tag, repr(error))

    def _drop(self, tag: str, why: str) -> None:
        self.context.warn(
            f"MLflow drops files of {tag!r}, as its artifact store fails: {why:.200}. "
            "Check the store's address, rights and speed, or log them to another sink."
        )

    def _upload_or_drop(self, entry: Entry, record: Record) -> None:
        try:
            self._upload(entry, record)
            self._stalled = False
            self._files_sent += 1
        except Exception:
            self.client.get_run(self._id)
            try:
                self._upload(entry, record)  # The tracker may have come back only just now.
            except Exception as error:
                self._drop(record.tag, repr(error))

    def _upload(self, entry: Entry, record: Record) -> None:
        key = _key(record.tag)
        if isinstance(record, Table):
            # A dict needs distinct keys.
            names = [n + " " * record.columns[:at].count(n) for at, n in enumerate(record.columns)]
            data = dict(zip(names, map(list, zip(*record.rows, strict=True)), strict=True))
            self.client.log_table(self._id, data, f"tables/{key}/{entry.step}.json")
        elif isinstance(record, Text):
            self.client.log_text(self._id, record.text, f"text/{key}/{entry.step}.txt")
        elif isinstance(record, Image):
            self.client.log_image(
                self._id, record.pixels, key=key, step=entry.step, synchronous=True
            )

    def is_refusal(self, error: Exception) -> bool:
        invalid = getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"
        return invalid or super().is_refusal(error)

    def close(self, outcome: Outcome, /) -> None:
        if self._owned:
            self.client.set_terminated(self._id, _STATUS[outcome])
        while self._late and self._one_more_settles():
            pass
        for tag in self._late.values():
            self._drop(tag, "no answer in time")


def _one_ends(uploads: Iterable[Future[None]], seconds: float) -> bool:
    return background.wait(lambda tick: wait(uploads, tick, FIRST_COMPLETED).done, seconds)


def _key(tag: str) -> str:
    return trackers.safe_name(tag, r"(?a)[\w-][\w .-]*(/[\w-][\w .-]*)*")


def _scalars(record: Record) -> list[Scalar]:
    if isinstance(record, Histogram):
        tag, edges, _, mean, std = record
        values = {"min": edges[0], "max": edges[-1], "mean": mean, "std": std}
        return [Scalar(f"{tag}/histogram_{name}", value) for name, value in values.items()]
    return [record] if isinstance(record, Scalar) else []
