"""The Weights & Biases sink."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final
from weakref import WeakKeyDictionary

import attrs

from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Table, Text
from fnloop._logging.sink import Context, Entry, Outcome, Writer
from fnloop.sinks import _trackers as trackers
from fnloop.sinks import _wandb_compat as compat
from fnloop.sinks._trackers import Call, Calls, Options

if TYPE_CHECKING:
    from wandb import Run

_STEP: Final = "global_step"
"""A value that the charts use as their axis, as W&B's own step cannot go back."""
_EXIT_CODE: Final = {"finished": 0, "failed": 1, "interrupted": 255}
_OPEN_ROWS: Final[WeakKeyDictionary[Run, int]] = WeakKeyDictionary()
"""The step of each run's last row that was left uncommitted. The run outlives the writer."""


@attrs.frozen(init=False)
class WandB:
    """A Weights & Biases run. With no arguments it is `wandb.run`, if there is one.

    Args:
        project: Of a new run.
        name: Of a new run.
        run: A run of yours to use instead. It is left running.
        options: For `wandb.init`, such as `entity` or `mode="offline"`.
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
        trackers.optional_texts('sinks.WandB("digits")', project=project, name=name)
        trackers.alone("run", run, "define_metric", project=project, name=name, **options)
        trackers.assign(self, project, name, run, Options(options))

    @property
    def place(self) -> tuple[str, ...]:
        return (repr((self.project, self.name, self.run is None)),)

    def open(self, context: Context, /) -> Writer[Run]:
        trackers.require("wandb", "wandb")
        return _HistoryWriter(self, context)


class _HistoryWriter(Calls):
    def __init__(self, sink: WandB, context: Context) -> None:
        import wandb

        super().__init__("WandB", context)
        theirs = wandb.run if sink == WandB() else sink.run
        self._owned = theirs is None
        self.client = theirs or _started(sink, context)
        context.notes["run_id"] = self.client.id
        self._keys: dict[str, str] = {}
        # The caller may log with step=, so our rows must keep their place among theirs.
        # In these two modes W&B counts no steps.
        self.direct = not self._owned and self.client.settings.mode not in ("shared", "disabled")
        self._wandb_step = compat.step_reader(self.client) if self.direct else None

    def calls(self, entries: Sequence[Entry]) -> Iterable[Call]:
        for entry in entries:
            records = [record for record in entry.records if not isinstance(record, Parameter)]
            if records:
                yield "records", partial(self._log, entry.step, records)
        if parameters := trackers.parameters_in(entries):
            values = {_key(tag): value for tag, value in parameters}
            yield "parameters", partial(self.client.config.update, values, allow_val_change=True)

    def _log(self, step: int, records: Sequence[Record]) -> None:
        row: dict[str, object] = {_STEP: step}
        for record in records:
            if record.tag not in self._keys:
                self.client.define_metric(_key(record.tag), step_metric=_STEP)
                self._keys[record.tag] = _key(record.tag)
            try:
                row[self._keys[record.tag]] = _value(record)
            except (ValueError, TypeError) as error:  # The rest of the row is valid.
                self.refused(f"records of {record.tag!r}", error)
        if self._wandb_step:
            self._log_beside_the_caller(step, self._wandb_step(), row)
        else:
            self.client.log(row)

    def _log_beside_the_caller(self, step: int, current: int, row: dict[str, object]) -> None:
        """Each commit advances W&B's step, which must not pass ours: it drops a lower `step=`."""
        run = self.client
        if _OPEN_ROWS.get(run) == current != step:  # This row would overwrite the open one.
            run.log({}, commit=True)
            current += 1
        run.log(row, commit=current != step)
        if current == step:
            _OPEN_ROWS[run] = step

    def close(self, outcome: Outcome, /) -> None:
        if self._owned:
            self.client.finish(exit_code=_EXIT_CODE[outcome])


def _started(sink: WandB, context: Context) -> Run:
    import wandb

    start = partial(
        sink._options.call, wandb.init, project=sink.project, name=sink.name, reinit="create_new"
    )
    if not (earlier := context.notes.get("run_id")):
        return start()
    try:
        return start(id=earlier, resume="allow")
    except wandb.CommError as error:  # If the service is out of reach, this fails too.
        run = start()
        context.warn(
            f"W&B cannot continue its run {earlier}, as when that was deleted, so the points go to "
            f"the new run {run.id}. W&B says: {error}"
        )
        return run


def _key(tag: str) -> str:
    # A leading underscore is W&B's own, and a star would be a pattern.
    return trackers.safe_name(tag, rf"(?!{_STEP}$)[^\W_][\w @%+=,.()/-]*")


def _value(record: Record) -> object:
    import wandb

    match record:
        case Histogram(_, edges, counts):
            return wandb.Histogram(np_histogram=(list(counts), list(edges)))
        case Image(_, pixels):
            from PIL.Image import fromarray

            return wandb.Image(fromarray(pixels))  # An array would be rescaled.
        case Table():
            rows = [*map(list, record.rows)]
            return wandb.Table(columns=[*record.columns], data=rows, allow_mixed_types=True)
        case Text(_, text):
            return wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
        case Scalar() | Parameter():
            return record.value
