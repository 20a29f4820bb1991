"""Keeping something from each of an epoch's outputs."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from fnloop._data.group_outputs import Measuring, selected
from fnloop._distributed.data_order import in_order
from fnloop._language.commands import Publish
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import on
from fnloop._torch.nested import map_tensors
from fnloop._torch.outputs import selector
from fnloop._torch.scalars import NonNumber
from fnloop._torch.sizes import samples_in
from fnloop._training.cells import Cell, share_cell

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

    When the epoch ends or is cut short, `results[name]` is a list with one item for each batch.
    The ranks' items are joined in the data's order. With `with_batch=True`, `fn` gets
    `(batch, output)`.

    Example:
        >>> fl.Loop(abs).run([-1, 2], fl.collect("all", lambda out: out)).results["all"]
        [1, 2]
    """
    select = selector(name, fn, with_batch, 'fl.collect("logits", lambda out: out.prediction)')
    return collecting(name, select, NonNumber)


def collecting(
    name: str, select: Callable[[object, object], object], finish: Callable[[list[object]], object]
) -> Plan[Any, Any]:
    """It publishes what `finish` makes of all ranks' items."""
    # The items, and how many of them have been published.
    kept: Resource[Cell[tuple[list[object], int]], object] = share_cell(name, _joined)
    sizes: Resource[Cell[list[int | None]], object] = share_cell(
        f"{name} sizes", lambda shares: [n for each in shares for n in each]
    )

    def keep(moment: Moment) -> Publish | None:
        held = moment.resource(kept)
        items, shown = held.value
        if isinstance(moment, AfterStep):
            parts = selected(select, moment)
            items += [_on_the_host(moment, item) for _, item in parts]
            if moment.world_size > 1:
                moment.resource(sizes).value += [samples_in(part.batch) for part, _ in parts]
        elif moment.event is Events.EPOCH_STARTED:
            held.value, moment.resource(sizes).value = ([], 0), []
        elif any(moment.gather(len(items) > shown)):
            held.value = (items, len(items))
            shares = moment.gather((items, moment.resource(sizes).value), data_parallel=True)
            if moment.event is Events.EPOCH_COMPLETED:  # No checkpoint needs them any longer.
                held.value, moment.resource(sizes).value = ([], 0), []
            return Publish({name: finish(in_order(shares, moment.data))})
        return None

    when = (
        Events.EPOCH_STARTED
        | Events.ITERATION_COMPLETED
        | Events.EPOCH_COMPLETED
        | Events.COMPLETED
    )
    keeping = Measuring(keep, select, _on_the_host)
    handler = on(when, keeping, label=name, stage=Stage.MEASURE, publishes=name, commands=False)
    return plan(kept, sizes, handler)


def _joined(shares: list[tuple[list[object], int]]) -> tuple[list[object], int]:
    return [item for items, _ in shares for item in items], sum(shown for _, shown in shares)


def _on_the_host(moment: Moment, item: object) -> object:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), item)
