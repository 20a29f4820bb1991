"""A plan's handlers in the order they run."""

from typing import Final, NamedTuple

from fnloop._language.events import Events, Trigger
from fnloop._language.filters import Filter, always
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, During, Fold, Handler, Scope, Stage, active
from fnloop._tables import Table

_BUILT_IN_ORDER: Final[tuple[Trigger[Moment], ...]] = (
    Events.STARTED,
    Events.EPOCH_STARTED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.COMPLETED,
    Events.FAILED,
)


class Line(NamedTuple):
    """One handler on one event."""

    event: Trigger[Moment]
    only: Filter
    stage: Stage | None
    """`None` for a `during`, which comes after every stage of `ITERATION_STARTED`."""
    label: str
    publishes: tuple[str, ...]

    @property
    def place(self) -> str:
        return "around the step" if self.stage is None else repr(self.event).removeprefix("Events.")

    @property
    def condition(self) -> str:
        return "" if self.only == always else repr(self.only)


def outline(plan: AnyPlan) -> list[Line]:
    lines = []
    for part in active([plan])[0].parts:
        if isinstance(part, During):
            lines.append(Line(Events.ITERATION_STARTED, part.only, None, part.label, ()))
        if isinstance(part, Fold) and part.reset is not None:
            resets = part.reset.events.items()
            lines += [Line(*on, part.stage, f"{part.label} (reset)", ()) for on in resets]
        if isinstance(part, Handler | Fold):
            firings = part.when.events.items()
            lines += [Line(*on, part.stage, part.label, part.publishes) for on in firings]
    events = dict.fromkeys([*_BUILT_IN_ORDER, *(line.event for line in lines)])
    rank = {event: index for index, event in enumerate(events)}
    return sorted(lines, key=lambda line: (rank[line.event], line.stage or max(Stage) + 1))


def table_of(plan: AnyPlan) -> Table:
    scopes = dict.fromkeys(part for part in active([plan])[0].parts if isinstance(part, Scope))
    rows = [("around the run", "", "", scope.label, "") for scope in scopes]
    for line in outline(plan):
        stage = line.stage.name if line.stage else ""
        rows.append((line.place, line.condition, stage, line.label, ", ".join(line.publishes)))
    return Table(("event", "filter", "stage", "handler", "publishes"), rows)
