"""`torch.profiler` over chosen iterations."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.profiler

from fnloop import _arguments as arguments
from fnloop._language.clock import Tick
from fnloop._language.events import Events, Trigger, chosen_iterations
from fnloop._language.filters import Filter, always, never
from fnloop._language.moments import BeforeStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._process import scratch


def torch_profile(
    when: Filter | Trigger[BeforeStep[object]],
    to: str | os.PathLike[str] | Callable[[torch.profiler.profile], object],
    *,
    profiler: Callable[[], torch.profiler.profile] = torch.profiler.profile,
) -> Plan[object, object]:
    """Run `torch.profiler` over the chosen iterations.

    Consecutive ones share a trace if the filter is of the count alone, as `per_epoch` is not.

    Args:
        when: The iterations, such as `between(10, 12)`.
        to: A folder for Chrome traces, or a function that gets each finished profiler.
        profiler: Makes the profiler: `lambda: torch.profiler.profile(record_shapes=True)`.

    Example:
        >>> result = fl.Loop(torch.ones).run([1, 2, 3], fl.torch_profile(fl.at(2), "traces"))
    """
    example = 'fl.torch_profile(between(10, 12), "traces")'
    chosen = chosen_iterations(when, "torch_profile()", example)
    arguments.function(profiler, "profiler", (), "profiler=lambda: profile(with_stack=True)")
    if not isinstance(to, str | os.PathLike):
        arguments.function(to, "The second argument, unless a folder,", ("profiler",), example)
    else:
        to = scratch.for_writing(Path(to))

    @contextmanager
    def opened(moment: Moment) -> Iterator[_Tracer]:
        if not callable(to):
            os.makedirs(to, exist_ok=True)
        tracer = _Tracer(profiler, to, moment)
        try:
            yield tracer
        finally:
            tracer.stop()

    held = scope(opened, label="torch_profile")
    try:
        following, ending = chosen.shift(-1), chosen
    except TypeError:  # Only the count can be foreseen.
        following, ending = never, always

    def stop(moment: Moment) -> None:
        if not following(Tick(moment.iteration)):
            moment.resource(held).stop()

    def start(moment: Moment) -> None:
        moment.resource(held).cover(moment.iteration)

    return plan(
        held,
        on(Events.ITERATION_STARTED(chosen), start, label="torch_profile", stage=Stage.UPDATE),
        on(Events.ITERATION_COMPLETED(ending), stop, label="torch_profile", stage=Stage.REPORT),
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
