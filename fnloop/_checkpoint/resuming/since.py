"""A change to the objects that is made once, and that a resumed run must make again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Final

import attrs

from fnloop import _arguments as arguments
from fnloop._language.events import Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, Plan, Scope, Stage, plan
from fnloop._language.primitives import on, scope

_ORDER: Final = scope(
    lambda moment: nullcontext(itertools.count()), label="since", key="fnloop.since"
)


class MadeAt:
    """The iteration, the epoch and a serial number of the change, once it is made."""

    value: tuple[int, int, int] | None = None

    def state_dict(self) -> dict[str, object]:
        return {"value": self.value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.value = state["value"]


@attrs.frozen(eq=False, repr=False)
class LastingChange(Scope[MadeAt]):
    """A scope whose saved state says whether, and in which order, to call `fn` on resuming."""

    fn: Callable[[], object]


def since(
    when: Trigger[Moment], fn: Callable[[], object], *, name: str | None = None
) -> Plan[object, object]:
    """Call `fn()` the first time that the trigger fires, for a lasting change such as unfreezing.

    A run that resumes from a later checkpoint calls it again, before the saved state loads.

    Args:
        when: When to make the change.
        fn: It takes no arguments, as a resumed run does not have the moment any more.
        name: Keys the saved state. The default is made of the trigger and the function's name.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> freezing = fl.since(Events.EPOCH_STARTED(fl.at(2)), lambda: model.requires_grad_(False))
        >>> result = fl.Loop(lambda x: print(model.bias.requires_grad)).run([1], freezing, epochs=2)
        True
        False
    """
    example = "fl.since(Events.EPOCH_STARTED(at(3)), lambda: backbone.requires_grad_(True))"
    arguments.function(fn, "The second argument of since()", (), example)
    # A lambda's line number is left out, as an edit of the script would change it.
    default = f"since {when!r}: {arguments.label_of(fn).partition(' at ')[0].strip('<')}"
    label = default if name is None else arguments.text(name, "name", 'name="unfreeze"')
    change = LastingChange(lambda moment: nullcontext(MadeAt()), label, label, None, None, fn)

    def make(moment: Moment) -> None:
        made_at = moment.resource(change)
        if made_at.value is None:
            fn()
            made_at.value = (moment.iteration, moment.epoch, next(moment.resource(_ORDER)))

    return plan(_ORDER, change, on(when, make, label=label, stage=Stage.UPDATE))


def make_changes_again(parts: Sequence[AnyPlan], scopes: Mapping[str, Any]) -> None:
    """Repeat, in their order, the changes that were made before these scope states were saved."""
    made = {
        part: when
        for part in parts
        if isinstance(part, LastingChange) and (when := scopes.get(part.label, {}).get("value"))
    }
    for change in sorted(made, key=made.__getitem__):
        change.fn()
