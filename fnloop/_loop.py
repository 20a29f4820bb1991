"""`Loop`: a step and the plan around it."""

from __future__ import annotations

import copy
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, Final, Generic, Self, TypeVar, cast

import attrs

from fnloop import _arguments as arguments
from fnloop._attachments import Attachments, Handle
from fnloop._checks.metrics import refuse_misspelt
from fnloop._data.sharing import calling_moment
from fnloop._interpreter.config import Clocked, RunConfig
from fnloop._interpreter.result import Result
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.clock import Clock, limits_from
from fnloop._language.groups import Group
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, active, joined_unchecked, plan
from fnloop._tables import Table, Tabular
from fnloop._torch import ranks
from fnloop._torch.scalars import leaves
from fnloop._torch.sizes import default_size, given_size
from fnloop._wiring import run_with_rollbacks

B = TypeVar("B")
O = TypeVar("O")
C = TypeVar("C")
R = TypeVar("R")

_IN_PLACE_OF: Final = {
    "on": "Write loop.attach(fl.on(event, handler)).",
    "add_event_handler": "Write loop.attach(fl.on(event, handler)). To attach ignite's own "
    "objects, use fnloop.ignite.adapt.",
    "has_event_handler": "To attach ignite's own objects, use fnloop.ignite.adapt.",
    "state": "Read the moment that a handler gets, or the result that run() returns.",
    "terminate": "Return fl.Stop(reason) from a handler.",
}
"""What to write for an attribute of ignite's `Engine`."""


@attrs.frozen(init=False, eq=False, repr=False)
class Loop(Tabular, Generic[B, O]):
    """Runs `step(batch)` over data, with a plan around it.

    Args:
        step: Takes a batch and returns any output.
        size: Counts a batch, to weigh means and drive the `samples` clock. The default is the
            step's own `size_of`, as `train_step(size=)` sets it; or else the first dimension that
            the batch's tensors share, or 1 for a plain number. A group is the sum of its batches.
        timer: Gives the time in seconds.
        distributed: With `False`, it acts as the only process even under `torchrun`.
        data_parallel: The device mesh or process group that the data is split over, if that is not
            all ranks. Loaders, metrics, `samples` and inner runs follow it.
    """

    step: Callable[[B], O]
    plan: Plan[B, O]
    """What `using` has added."""
    _size: Callable[[B], int] | None
    _timer: Callable[[], float]
    _distributed: bool
    _replicas: ranks.Replicas | None
    _attachments: Attachments

    def __init__(
        self,
        step: Callable[[B], O],
        *,
        size: Callable[[B], int] | None = None,
        timer: Callable[[], float] = time.monotonic,
        distributed: bool = True,
        data_parallel: ranks.DataParallel | None = None,
    ) -> None:
        example = "fl.Loop(lambda batch: model(batch)), or fl.Loop.with_clock(step)"
        arguments.function(step, "The step", ("batch",), example)
        size = getattr(step, "size_of", None) if size is None else size
        if size is not None:
            arguments.function(size, "size", ("batch",), "size=lambda batch: len(batch[0])")
        arguments.function(timer, "timer", (), "timer=time.monotonic")
        empty: Plan[B, O] = plan()
        replicas = None if data_parallel is None else ranks.replicas_of(data_parallel)
        values = (step, empty, size, timer, distributed, replicas, Attachments(empty))
        for name, value in zip(attrs.fields_dict(Loop), values, strict=True):
            object.__setattr__(self, name, value)

    @staticmethod
    def with_clock(
        step: Callable[[C, Clock], R],
        *,
        size: Callable[[C], int] | None = None,
        timer: Callable[[], float] = time.monotonic,
        distributed: bool = True,
        data_parallel: ranks.DataParallel | None = None,
    ) -> Loop[C, R]:
        """A loop whose step is called as `step(batch, clock)`."""
        example = "fl.Loop.with_clock(lambda batch, clock: train(batch, clock.iteration))"
        arguments.function(step, "The step", ("batch", "clock"), example)
        return Loop(
            Clocked(step),
            size=size,
            timer=timer,
            distributed=distributed,
            data_parallel=data_parallel,
        )

    def using(self, *plans: Plan[B, O]) -> Self:
        """A new loop with these plans added, and without this one's attachments."""
        loop = copy.copy(self)
        object.__setattr__(loop, "plan", joined_unchecked((self.plan, *plans)))
        object.__setattr__(loop, "_attachments", Attachments(loop.plan))
        return loop

    def attach(self, *plans: Plan[B, O]) -> Handle:
        """Add plans to this loop until the handle closes. In a run, from the next event on."""
        return self._attachments.add(joined_unchecked(plans), refuse_misspelt)

    @property
    def attached(self) -> Plan[B, O]:
        """The open attachments, as one plan."""
        return cast("Plan[B, O]", joined_unchecked(self._attachments.plans()))

    @property
    def unfinished(self) -> Result | None:
        """If the latest run was interrupted or raised: its clock and its final values so far."""
        return self._attachments.unfinished

    def is_attached(self, plan: Plan[B, O], /) -> bool:
        """Whether every part of the plan is in an open attachment."""
        return Counter(joined_unchecked([plan]).parts) <= Counter(self.attached.parts)

    def check(self, *plans: Plan[B, O]) -> None:
        """Refuse clashing and misspelt names now, as `run` would before its first step."""
        refuse_misspelt(active([plan(self.plan, self.attached, *plans)])[0].parts, list)

    @arguments.hinting(max_epochs="epochs", max_iters="iterations", max_steps="iterations")
    def run(
        self,
        data: Iterable[B | Group[B]],
        *plans: Plan[B, O],
        epochs: int | None = None,
        iterations: int | None = None,
        samples: int | None = None,
        until_stopped: bool = False,
        epoch_length: int | None = None,
        start: Result | str | os.PathLike[str] | None = None,
        parent: Moment | None = None,
        continue_stopped: bool = False,
    ) -> Result:
        """Run until the first limit is reached. With none, run one epoch.

        Args:
            data: The batches. It is iterated anew each epoch.
            plans: For this run only.
            epochs: A limit. Like the others, it includes what `start` has done.
            iterations: A limit.
            samples: A limit, on the sum of the batches' sizes.
            until_stopped: Run without a limit.
            epoch_length: Cut one continuing stream into epochs of this many iterations.
            start: An earlier result, or a checkpoint file, to resume from.
            parent: The outer loop's moment. Inside a handler, the default is that handler's.
            continue_stopped: Go on from a run that `Stop` ended, which otherwise takes no step.
        """
        limits = limits_from(epochs, iterations, samples, until_stopped)
        if epoch_length is not None:
            epoch_length = arguments.whole(epoch_length, "epoch_length", "epoch_length=1000")
        if parent is not None:
            arguments.instance(parent, Moment, "parent", "a handler's moment", "parent=moment")
        if not isinstance(start, Result | str | os.PathLike | None):
            raise TypeError(
                "start must be the result of an earlier run or a checkpoint's path, got "
                f"{arguments.shown(start)}. For example: loop.run(data, epochs=20, start=result)"
            )
        if isinstance(start, Result) and start._snapshot.position is None:
            raise ValueError(
                "A run cannot resume from loop.unfinished, as its last step may be half done. To "
                "train on, run without start=. For Ctrl-C to be resumable, add fl.checkpoint(...). "
                "In place of what fl.load_result gives, pass the checkpoint's path."
            )
        untyped: Loop[Any, object] = cast("Loop[Any, object]", self)
        config = RunConfig(
            step=untyped.step,
            size=untyped._size,
            timer=self._timer,
            own_plan=self.plan,
            extra_plan=joined_unchecked(plans),
            data=data,
            limits=limits,
            epoch_length=epoch_length,
            start=Snapshot(),
            parent=parent or calling_moment(),
            default_size=default_size,
            flatten=leaves,
            continue_stopped=continue_stopped,
        )
        with nullcontext() if self._distributed else ranks.Alone(), ExitStack() as stack:
            stack.enter_context(ranks.InRun(self._replicas))
            stack.callback(given_size.reset, given_size.set(self._size))
            return run_with_rollbacks(config, start, self._attachments)

    if not TYPE_CHECKING:  # To a type checker it would allow any attribute.

        def __getattr__(self, name):
            hint = _IN_PLACE_OF.get(name, "")
            raise AttributeError(f"A Loop has no attribute {name!r}. {hint}".rstrip())

    def _table(self) -> Table:
        return joined_unchecked((self.plan, self.attached))._table()

    def __repr__(self) -> str:
        return f"<Loop around {arguments.label_of(self.step)}, {len(self.plan.parts)} parts>"
