"""A progress bar, or a few plain lines where a bar would be clutter."""

from __future__ import annotations

import math
import sys
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any, Final, NoReturn, TextIO

from fnloop import _arguments as arguments
from fnloop._language.clock import Status
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.names import is_under
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._terminal import is_live, printable

if TYPE_CHECKING:
    from tqdm import tqdm

_SECONDS_BETWEEN_DRAWS: Final = 0.2
_SECONDS_BETWEEN_LINES: Final = (30.0, 600.0)
"""The first and the longest gap between two plain lines. In between, the gaps double."""
_METRICS_BY_DEFAULT: Final = 4
_NARROWEST_BAR: Final = 8


def progress(
    *metrics: str, label: str | None = None, file: TextIO | None = None
) -> Plan[object, object]:
    """Show how far the run is, its speed and the time left.

    In a terminal or notebook this is one bar for the whole run. Inside an evaluation it nests
    under the outer bar and clears itself. In a file or pipe it is a line for each tenth of the run.

    Args:
        metrics: The names of those to show. The default is the first few.
        label: Shown in front.
        file: The default is `sys.stderr`.

    Example:
        >>> result = fl.Loop(float).run(range(9), fl.mean("loss", abs), fl.progress("loss"))
    """
    example = 'fl.progress("loss", "val/accuracy", label="train")'
    for name in metrics:
        arguments.text(name, "A metric's name", example)
    if label is not None:
        arguments.text(label, "label", example)

    if file is not None and not hasattr(file, "isatty"):
        raise TypeError(
            f"file must be an open text file, got {file!r}. For example: file=sys.stdout"
        )

    def opened(moment: Moment) -> closing[_Display]:
        stream = file or sys.stderr
        kind = _Display if moment.rank else _Bar if is_live(stream) else _Lines
        return closing(kind(stream, label, metrics, moment))

    display = scope(opened, label="progress", on_end=_Display.note_the_end, with_reason=True)

    def show(moment: Moment) -> None:
        moment.resource(display).advance(moment)

    when = (
        Events.EPOCH_STARTED
        | Events.ITERATION_COMPLETED
        | Events.EPOCH_COMPLETED
        | Events.COMPLETED
    )
    return plan(
        display, on(when, show, label="progress", stage=Stage.REPORT, reads=metrics, commands=False)
    )


class _Display:
    def __init__(
        self, stream: TextIO, label: str | None, metrics: tuple[str, ...], first: Moment
    ) -> None:
        self._stream = stream
        self._label = label and printable(label)
        self._metrics = metrics
        self._first = first.clock
        self._nested = first.parent is not None
        self._is_shown, self._last_words = first.rank == 0, ""
        self._has_finished = False
        self._seen_length: int | None = None
        self._drawn_at = -math.inf
        self._draw_by = math.inf
        """An iteration to draw at, however little time has passed."""
        self._iteration = first.iteration

    def advance(self, moment: Moment) -> None:
        self._iteration = iteration = moment.iteration
        soon = moment.seconds < self._drawn_at + _SECONDS_BETWEEN_DRAWS
        if soon and type(moment) is AfterStep and iteration < self._draw_by:
            return
        if moment.event is Events.EPOCH_COMPLETED:
            self._seen_length = moment.epoch_iteration
        if soon and moment.event in (Events.EPOCH_STARTED, Events.EPOCH_COMPLETED):
            return
        self._drawn_at = moment.seconds
        self._draw(moment, self._total(moment))

    def note_the_end(self, status: Status, reason: str) -> None:
        self._has_finished = status is Status.FINISHED
        if self._is_shown and not self._nested and status is not Status.FINISHED:
            words = "Ended" if status is Status.EXHAUSTED else status.value.capitalize()
            self._last_words = f"{words} at iteration {self._iteration}: {printable(str(reason))}."

    def close(self) -> None:
        if self._last_words:
            print(self._last_words, file=self._stream, flush=True)

    def _draw(self, moment: Moment, total: int | None) -> None:
        """Only rank 0 shows anything."""

    def _total(self, moment: Moment) -> int | None:
        """The best guess of the run's last iteration."""
        limits, done = moment.limits, moment.iteration
        guesses = [] if limits.iterations is None else [limits.iterations]
        length = moment.epoch_length or self._seen_length
        if limits.epochs is not None and length:
            over = moment.event is Events.EPOCH_COMPLETED
            rest = 0 if over else max(length - moment.epoch_iteration, 0)
            guesses.append(done + rest + (limits.epochs - moment.epoch) * length)
        if limits.samples is not None and moment.samples:
            guesses.append(math.ceil(done * limits.samples / moment.samples))
        return max(min(guesses), done) if guesses else None

    def _title(self, moment: Moment) -> str:
        epochs = moment.limits.epochs
        words = [self._label] if self._label else []
        if epochs != 1 and (epochs or moment.epoch_length or moment.epoch > 1):
            words.append(f"epoch {moment.epoch}/{epochs}" if epochs else f"epoch {moment.epoch}")
        return " ".join(words)

    def _values(self, moment: Moment) -> list[str]:
        metrics = moment.metrics
        names = [name for wanted in self._metrics for name in metrics if is_under(name, wanted)]
        shown = names if self._metrics else islice(metrics, _METRICS_BY_DEFAULT)
        return [f"{printable(name)}={metrics[name]:.4g}" for name in shown]


class _Bar(_Display):
    _bar: tqdm[NoReturn] | None = None

    def _draw(self, moment: Moment, total: int | None) -> None:
        bar = self._bar
        if bar is None:
            from tqdm.auto import tqdm  # It is slow to import, as it looks for a notebook.

            self._bar = bar = tqdm(
                total=total,
                initial=self._first.iteration,
                file=self._stream,
                leave=not self._nested,
                dynamic_ncols=True,
                mininterval=0,
                miniters=1,
            )
        if total != bar.total:
            bar.total = total
            if total and (widgets := getattr(bar, "container", None)):
                widgets.children[1].max = total  # A notebook's bar keeps its own copy.
        self._fields = (self._title(moment), self._values(moment))
        _fit(bar, moment.iteration, *self._fields)
        if not bar.update(moment.iteration - bar.n):
            bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            if self._has_finished and self._bar.total:  # Skipped batches make it end sooner.
                self._bar.total = self._iteration
            _fit(self._bar, self._iteration, *self._fields)
            self._bar.update(self._iteration - self._bar.n)
            self._bar.close()
        super().close()


def _fit(bar: tqdm[NoReturn], iteration: int, title: str, values: list[str]) -> None:
    """tqdm cuts a long line, even within a number. So whole fields are dropped until it fits."""
    from tqdm.utils import disp_len

    times = ["{elapsed}<{remaining}, {rate_fmt}", "{elapsed}<{remaining}", "{remaining} left"]
    start = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}"
    if not bar.total:
        start, times = "{n_fmt}it", ["{elapsed}, {rate_fmt}", "{elapsed}"]
    fewer = [(title, times[-1], values[:count]) for count in range(len(values) - 1, 0, -1)]
    ending = " ".join(title.split()[-2:])  # As a rule, this is the epoch.
    bare = [(name, times[-1], values[:count]) for name, count in ((ending, 1), ("", 1), ("", 0))]
    state = {**bar.format_dict, "n": iteration}
    columns = None if hasattr(bar, "container") else state["ncols"]  # A notebook has no width.
    for name, time, shown in [*((title, each, values) for each in times), *fewer, *bare]:
        layout = f"{'{desc}: ' * bool(name)}{start} [{time}{{postfix}}]"
        fields: dict[str, Any] = {"prefix": name, "postfix": ", ".join(shown), "ncols": None}
        fields["bar_format"] = layout.replace("{bar}", "")
        line = bar.format_meter(**state | fields)
        if not columns or disp_len(line) + _NARROWEST_BAR <= columns:
            break
    bar.bar_format = layout if columns else None
    bar.set_description_str(name, refresh=False)
    bar.set_postfix_str(", ".join(shown), refresh=False)


class _Lines(_Display):
    _tenth = 0
    _spoke_at = 0.0

    def _draw(self, moment: Moment, total: int | None) -> None:
        elapsed = moment.seconds - self._first.seconds
        shortest, longest = _SECONDS_BETWEEN_LINES
        due = elapsed - self._spoke_at >= min(max(self._spoke_at, shortest), longest)
        if not self._nested:
            due |= moment.event is Events.COMPLETED
            if total and moment.event is Events.ITERATION_COMPLETED:
                tenth = min(10 * moment.iteration // total, 9)
                due |= tenth > self._tenth and moment.iteration < total
                self._tenth = max(tenth, self._tenth)
            self._draw_by = math.ceil(total * (self._tenth + 1) / 10) if total else math.inf
        if due:
            self._spoke_at = elapsed
            print(self._line(moment, total, elapsed), file=self._stream, flush=True)

    def _line(self, moment: Moment, total: int | None, elapsed: float) -> str:
        from tqdm import tqdm

        return tqdm.format_meter(
            moment.iteration,
            total or 0,
            elapsed,
            ncols=0,
            prefix=self._title(moment),
            postfix=", ".join(self._values(moment)),
            initial=self._first.iteration,
        )
