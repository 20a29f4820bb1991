"""Seeing where a run's time goes."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import torch.profiler

from fnloop import _arguments as arguments
from fnloop._language.events import Events
from fnloop._language.filters import Filter
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import Span, count_samples, fold, observe, on, scope
from fnloop._tables import Table, Tabular

_Mark: TypeAlias = tuple[float, int, int]
"""Seconds, iterations and samples."""


def throughput(*, samples: bool = True) -> Plan[object, object]:
    """The metrics `throughput/iterations` and `throughput/samples`: each a second, in this epoch.

    With `samples=False` the batches need no size.
    """

    def mark(moment: Moment) -> _Mark:
        return moment.seconds, moment.iteration, moment.samples or 0

    def begin(previous: _Mark | None, moment: Moment) -> _Mark | None:
        return mark(moment)

    began = fold("throughput since", Events.EPOCH_STARTED, None, begin, stage=Stage.REPORT)

    def extend(marks: tuple[_Mark, ...], moment: Moment) -> tuple[_Mark, ...]:
        # Attached in mid-epoch, it counts from the first iteration that it sees.
        first, now = moment.state(began) or (marks[0] if marks else mark(moment)), mark(moment)
        if moment.world_size > 1 and torch.is_grad_enabled():
            # Ranks that train show the time that they agreed on before this step.
            counts = max(first[1:], marks[2][1:]) if marks else first[1:]
            still = marks and marks[1][0] == now[0] and marks[0] == first
            return first, marks[1] if still else (now[0], *counts), now
        return first, now

    def rates(marks: tuple[_Mark, ...]) -> dict[str, float]:
        seconds, *counts = (last - first for first, last in zip(*marks[:2], strict=True))
        names = ("iterations", "samples") if samples else ("iterations",)
        pairs = zip(names, counts, strict=False)
        return {name: count / seconds if seconds else math.nan for name, count in pairs}

    none: tuple[_Mark, ...] = ()
    when = Events.ITERATION_COMPLETED
    meter = fold("throughput", when, none, extend, stage=Stage.MEASURE, publish=rates)
    return plan(began, meter, count_samples() if samples else plan())


class Profile(Tabular):
    """The time of one run, split into waiting for data, the step and each handler by name."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {"data": 0.0, "step": 0.0}
        self._calls: Counter[str] = Counter()

    def __call__(self, span: Span, /) -> None:
        ours = span.kind in ("data", "step") or span.name not in ("data", "step")
        name = span.name if ours else f"{span.name} (handler)"
        self._seconds[name] = self._seconds.get(name, 0.0) + span.seconds
        self._calls[name] += 1

    @property
    def seconds(self) -> Mapping[str, float]:
        """By `"data"`, `"step"` and each handler's name, the longest first."""
        return dict(sorted(self._seconds.items(), key=lambda item: -item[1]))

    def _table(self) -> Table:
        total = sum(self._seconds.values()) or 1
        rows = [
            (name, f"{seconds:.3f}", f"{seconds / total:.1%}", str(self._calls[name]))
            for name, seconds in self.seconds.items()
        ]
        return Table(("part", "seconds", "share", "calls"), rows)


def profile() -> Resource[Profile, object]:
    """Time each part of a run. `result.resource` gives the `Profile`, which prints as a table.

    It is the host's time: an accelerator's work counts for whichever part waits for it.
    """

    @contextmanager
    def opened(moment: Moment) -> Iterator[Profile]:
        yield Profile()

    return observe(arguments.labelled("profile", opened))


def torch_profile(
    when: Filter,
    to: str | os.PathLike[str] | Callable[[torch.profiler.profile], object],
    *,
    profiler: Callable[[], torch.profiler.profile] = torch.profiler.profile,
) -> Plan[object, object]:
    """Run `torch.profiler` over the chosen iterations. Consecutive counts share one trace.

    Args:
        when: A filter, such as `between(10, 12)`.
        to: A folder for Chrome traces, or a function that gets each finished profiler.
        profiler: Makes the profiler: `lambda: torch.profiler.profile(record_shapes=True)`.
    """
    example = 'fl.torch_profile(between(10, 12), "traces")'
    arguments.instance(when, Filter, "The first argument", "a filter", example)
    arguments.function(profiler, "profiler", (), "profiler=lambda: profile(with_stack=True)")
    if not isinstance(to, str | os.PathLike):
        arguments.function(to, "The second argument, unless a folder,", ("profiler",), example)

    @contextmanager
    def opened(moment: Moment) -> Iterator[_Tracer]:
        if not callable(to):
            os.makedirs(to, exist_ok=True)
        tracer = _Tracer(profiler, to, moment)
        try:
            yield tracer
        finally:
            tracer.stop()

    held = scope(arguments.labelled("torch_profile", opened))
    try:
        last = when & ~when.shift(-1)
    except TypeError:  # Only the count can be foreseen.
        last = when | ~when
    start = arguments.labelled("torch_profile", lambda m: m.resource(held).cover(m.iteration))
    stop = arguments.labelled("torch_profile", lambda m: m.resource(held).stop())
    return plan(
        held,
        on(Events.ITERATION_STARTED(when), start, stage=Stage.UPDATE),
        on(Events.ITERATION_COMPLETED(last), stop, stage=Stage.REPORT),
    )


class _Tracer:
    def __init__(
        self,
        make: Callable[[], torch.profiler.profile],
        to: str | os.PathLike[str] | Callable[[torch.profiler.profile], object],
        moment: Moment,
    ) -> None:
        self._make = make
        self._to = to
        self._suffix = f"_rank_{moment.rank}" if moment.world_size > 1 else ""
        self._profiler: torch.profiler.profile | None = None
        self._first = self._last = 0

    def cover(self, iteration: int) -> None:
        self._last = iteration
        if self._profiler is None:
            self._first = iteration
            self._profiler = self._make()
            self._profiler.start()

    def stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        if callable(self._to):
            self._to(profiler)
        else:
            name = f"iterations_{self._first}-{self._last}{self._suffix}.json"
            profiler.export_chrome_trace(str(Path(self._to, name)))
