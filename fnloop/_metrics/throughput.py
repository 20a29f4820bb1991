"""How fast a run goes."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch

from fnloop._language.events import Events, Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import count_samples, fold, scope

_Mark: TypeAlias = tuple[float, int, int]
"""Seconds, iterations and samples."""


def throughput(*, samples: bool = True, per: Trigger[Moment] | None = None) -> Plan[object, object]:
    """The metrics `throughput/iterations` and `throughput/samples`: each a second, in this epoch.

    Args:
        samples: With `False`, the batches need no size.
        per: The rates are final, and begin anew, whenever this fires, in place of each epoch.
            An evaluation or a save within such a stretch counts towards its time.

    Example:
        >>> [*fl.Loop(abs).run([1, 2], fl.throughput()).metrics]
        ['throughput/iterations', 'throughput/samples']
    """

    def mark(moment: Moment) -> _Mark:
        return moment.seconds, moment.iteration, moment.samples or 0

    def begin(previous: _Mark | None, moment: Moment) -> _Mark | None:
        return mark(moment)

    anew = Events.EPOCH_STARTED if per is None else Events.STARTED | per
    began = fold("throughput since", anew, None, begin, stage=Stage.REPORT)

    def extend(marks: tuple[_Mark, ...], moment: Moment) -> tuple[_Mark, ...]:
        # If it was attached in mid-epoch, it counts from the first iteration that it sees.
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
    meter = fold("throughput", when, none, extend, per=per, stage=Stage.MEASURE, publish=rates)
    counting = plan(count_samples(), scope(_require_samples, label="throughput"))
    return plan(began, meter, counting if samples else plan())


def _require_samples(moment: Moment) -> AbstractContextManager[None]:
    if moment.samples is None:
        raise ValueError(
            "throughput() needs the samples clock, but this run did not count from its start. "
            "Give the loop fl.count_samples() before the first run, or pass samples=False."
        )
    return nullcontext()
