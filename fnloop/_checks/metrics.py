"""Names of metrics that are misspelt, or never published."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Final

from fnloop import _arguments as arguments
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._language.clock import Status
from fnloop._language.events import Improvement, Publication
from fnloop._language.names import is_under
from fnloop._language.plan import AnyPlan, Handler, triggers_of

_SIMILAR: Final = 0.7


def before_the_run(parts: Sequence[AnyPlan]) -> None:
    refuse_misspelt(parts, list)
    declared = _declared(parts)
    for part in parts:
        for name in part.reads if isinstance(part, Handler) else ():
            is_stem = any(is_under(known, name) for known in declared)
            if not is_stem and (near := _near_miss(name, declared)):
                arguments.warn(_misspelt(part, name, near, declared))


def refuse_misspelt(parts: Sequence[AnyPlan], others: Callable[[], Iterable[AnyPlan]]) -> None:
    """Refuse a needed metric whose name is close to, but not, a declared one."""
    needs = [(part, name) for part in parts for name in needed_by(part)]
    declared = _declared([*parts, *others()]) if needs else {}
    for part, name in needs:
        # A metric that the part derives from this one may well have a similar name.
        if near := _near_miss(name, declared, but=part.publishes):
            raise ValueError(_misspelt(part, name, near, declared))


class MetricCheck(Service):
    """Reports, when a run completes, the metrics that were needed but never published."""

    def open(self, run: Run) -> None:
        self._plans, self._rank = run.plans, run.clock.epoch.run.rank

    def finish(self, result: Result) -> None:
        # The other ranks lack what is published on rank 0 alone.
        if self._rank == 0 and result.status is not Status.SUSPENDED:
            _at_the_end(self._plans.parts(), result)


def _at_the_end(parts: Sequence[AnyPlan], result: Result) -> None:
    history = result._snapshot.history
    known = f"These were: {[*history]}."
    for part in parts:
        for name in needed_by(part):
            if name not in history:
                whole = " as a number" if name in result._snapshot.finals else ""
                raise ValueError(
                    f"{part!r} needs the metric {name!r}, which was never published{whole}. "
                    f"{known} Correct the name, or have what publishes it fire before the end."
                )
        for name in part.reads if isinstance(part, Handler) else ():
            seen = [*result.metrics, *result.results]
            missing = not any(is_under(metric, name) for metric in seen)
            if missing and not _near_miss(name, _declared(parts)):
                arguments.warn(
                    f"{part!r} shows the metric {name!r}, never published. {known} "
                    "Correct the name, or add what publishes it."
                )
            elif not missing and not any(is_under(metric, name) for metric in result.metrics):
                kind = type(next(v for k, v in result.results.items() if is_under(k, name)))
                arguments.warn(
                    f"{part!r} cannot show {name!r}, a {kind.__name__} that is not a number. Log "
                    f"moment.results[{name!r}] with probes.table, probes.image or probes.text."
                )


def needed_by(part: AnyPlan) -> list[str]:
    events = [event for when in triggers_of(part) for event in when.events]
    return [e.metric for e in events if isinstance(e, Publication | Improvement) and e.metric]


def _declared(parts: Iterable[AnyPlan]) -> dict[str, None]:
    return dict.fromkeys(name for part in parts for name in part.publishes)


def _near_miss(name: str, declared: Collection[str], but: Collection[str] = ()) -> str | None:
    if name in declared or any(is_under(name, known) for known in declared):
        return None
    # Only as much of the name as was declared is compared: a dict's keys come after that.
    likeness = {
        known: max(
            difflib.SequenceMatcher(None, form.casefold(), known.casefold()).ratio()
            for form in (name, "/".join(name.split("/")[: known.count("/") + 1]))
        )
        for known in declared
        if known not in but
    }
    # A prefix may be forgotten, or be taken over from a tag that the trainer logs.
    near = [
        known
        for known in likeness
        if likeness[known] >= _SIMILAR or known.endswith(f"/{name}") or name == f"train/{known}"
    ]
    return max(near, key=likeness.__getitem__, default=None)


def _misspelt(part: AnyPlan, name: str, near: str, declared: Iterable[str]) -> str:
    return (
        f"{part!r} names the metric {name!r}, which nothing declares. Did you mean {near!r}? "
        f"The declared ones are {[*declared]}. If a handler of yours publishes it, say so with "
        f"fl.on(..., publishes={name!r})."
    )
