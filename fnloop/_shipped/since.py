"""A change that is made once, and lasts."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext

from fnloop import _arguments as arguments
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._shipped.cells import Cell

_sequence = itertools.count()


class _Once:
    """A user's change. It acts on objects that outlive a run, so this does too."""

    def __init__(self, fn: Callable[[], object]) -> None:
        self._fn = fn
        self.made = False

    def make(self) -> None:
        self._fn()
        self.made = True


class Lasting(Cell[tuple[int, int, int] | None]):
    """When a run made the change, in a form that sorts; or `None`."""

    def __init__(self, change: _Once) -> None:
        super().__init__(None)
        self._change = change

    def make(self, moment: Moment) -> None:
        if self.value is None:
            self._change.make()
            self.value = (moment.iteration, moment.epoch, next(_sequence))

    def make_again(self) -> None:
        """For a resumed run, unless the objects that it goes on with have the change already."""
        if self.value is not None and not self._change.made:
            self._change.make()


def since(
    when: Trigger[Moment], fn: Callable[[], object], *, name: str | None = None
) -> Plan[object, object]:
    """Call `fn()` the first time that the trigger fires, for a lasting change such as unfreezing.

    A run that resumes from a later checkpoint calls it again, before the saved objects load.

    Args:
        when: When to make the change.
        fn: It takes no arguments, as a resumed run does not have the moment any more.
        name: Keys the saved state. The default is made of the trigger and the function's name.
    """
    example = "fl.since(Events.EPOCH_STARTED(at(3)), lambda: backbone.requires_grad_(True))"
    arguments.function(fn, "The second argument of since()", (), example)
    # Without a lambda's line, which an edit of the script would change.
    label = name or f"since {when!r}: {arguments.label_of(fn).partition(' at ')[0].strip('<')}"
    change = _Once(fn)
    lasting = scope(lambda moment: nullcontext(Lasting(change)), name=label)
    make = arguments.labelled(label, lambda moment: moment.resource(lasting).make(moment))
    return plan(lasting, on(when, make, stage=Stage.UPDATE))
