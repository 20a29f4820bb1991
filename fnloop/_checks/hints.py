"""Notes for errors that come from a known mistake or from another library's habit."""

from collections.abc import Mapping
from typing import Final

from torch.utils.data import DataLoader

from fnloop._distributed.collectives import LOST_CONTACT
from fnloop._interpreter.errors import note
from fnloop._language.moments import Moment

_ON_A_MOMENT: Final = {
    "max_epochs": "read moment.limits.epochs",
    "max_iters": "read moment.limits.iterations",
    "dataloader": "read moment.data",
    "times": "read moment.seconds",
    "terminate": "return fl.Stop(reason)",
    "terminate_epoch": "return fl.EndEpoch()",
    "interrupt": "return fl.Suspend(reason)",
    "fire_event": "return fl.Emit(event, payload)",
}


def add_to(error: BaseException, data: object) -> None:
    if isinstance(error, AttributeError):
        name, holder = str(error.name), error.obj
        of_state = getattr(holder, "__func__", holder) is Moment.state
        if of_state or (isinstance(holder, Moment) and name in _ON_A_MOMENT):
            note(
                error,
                f"a handler gets a moment, not an engine: "
                f"{_ON_A_MOMENT.get(name, f'read moment.{name}')}. To run ignite's handlers as "
                "they are, use fnloop.ignite.adapt.",
            )
    if isinstance(error, RuntimeError) and "/gloo/transport/" in str(error):  # It has no class.
        note(error, LOST_CONTACT)
    items = (
        data.values() if isinstance(data, Mapping) else data if type(data) in (list, tuple) else ()
    )
    if isinstance(next(iter(items), None), DataLoader):  # type: ignore[call-overload]  # it is iterable
        note(
            error,
            f"the data is a {type(data).__name__} of loaders, so each of its items is taken for a "
            "batch. For a batch from each loader, pass fl.epochwise(lambda epoch: zip(a, b)).",
        )
