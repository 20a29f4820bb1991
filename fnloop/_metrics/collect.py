"""Keeping something from each of an epoch's outputs."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from fnloop._language.commands import Publish
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import on
from fnloop._torch.nested import map_tensors
from fnloop._torch.outputs import selector
from fnloop._torch.scalars import NonNumber
from fnloop._training.cells import Cell, cell

B = TypeVar("B")
O = TypeVar("O")


@overload
def collect(name: str, fn: Callable[[O], object]) -> Plan[object, O]: ...
@overload
def collect(
    name: str, fn: Callable[[B, O], object], *, with_batch: Literal[True]
) -> Plan[B, O]: ...
def collect(name: str, fn: Callable[..., object], *, with_batch: bool = False) -> Plan[Any, Any]:
    """Keep `fn(output)` of each batch, detached and on the CPU, such as the predictions.

    When the epoch ends or is cut short, `results[name]` is a list with one item for each batch,
    rank after rank. With `with_batch=True`, `fn` gets `(batch, output)`.

    Example:
        >>> fl.Loop(abs).run([-1, 2], fl.collect("all", lambda out: out)).results["all"]
        [1, 2]
    """
    select = selector(name, fn, with_batch, 'fl.collect("logits", lambda out: out.prediction)')
    # The items, and how many of them have been published.
    kept: Resource[Cell[tuple[list[object], int]], object] = cell(name, ([], 0))

    def keep(moment: Moment) -> Publish | None:
        held = moment.resource(kept)
        items, shown = held.value
        if isinstance(moment, AfterStep):
            for part in moment.parts:
                item = select(part.batch, part.output)
                items.append(map_tensors(lambda t: t.detach().to("cpu", copy=True), item))
        elif moment.event is Events.EPOCH_STARTED:
            held.value = ([], 0)
        elif any(moment.gather(len(items) > shown)):
            held.value = (items, len(items))
            shares = moment.gather(items, data_parallel=True)
            return Publish({name: NonNumber([item for each in shares for item in each])})
        return None

    when = (
        Events.EPOCH_STARTED
        | Events.ITERATION_COMPLETED
        | Events.EPOCH_COMPLETED
        | Events.COMPLETED
    )
    return plan(
        kept, on(when, keep, label=name, stage=Stage.MEASURE, publishes=name, commands=False)
    )
