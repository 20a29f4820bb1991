"""A change that is made once, and lasts."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext

from fnloop import _arguments as arguments
from fnloop import _marks as marks
from fnloop._checkpoint.specs import Lasting
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on
from fnloop._training.cells import Cell

_sequence = itertools.count()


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
    default = f"since {when!r}: {arguments.label_of(fn).partition(' at ')[0].strip('<')}"
    label = default if name is None else arguments.text(name, "name", 'name="unfreeze"')
    made = False  # The change is to objects that outlive a run, so this does too.

    def make(moment: Moment) -> None:
        nonlocal made
        made_at = moment.resource(lasting)
        if made_at.value is None:
            fn()
            made = True
            made_at.value = (moment.iteration, moment.epoch, next(_sequence))

    def make_again() -> None:
        nonlocal made
        if not made:
            fn()
            made = True

    lasting: Lasting[Cell[tuple[int, int, int] | None]]
    lasting = Lasting(lambda moment: nullcontext(Cell(None)), label, label, None, make_again)
    return plan(lasting, on(when, marks.labelled(label, make), stage=Stage.UPDATE))
