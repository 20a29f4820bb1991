"""Which large results a checkpoint can do without, as they are replaced before they are read."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
from torch import Tensor

from fnloop._data.group_outputs import Measuring
from fnloop._distributed.evaluating import Evaluation
from fnloop._language.events import Events, Improvement, Publication, Trigger
from fnloop._language.filters import Filter, always
from fnloop._language.moments import Moment
from fnloop._language.names import is_under
from fnloop._language.plan import AnyPlan, Handler, triggers_of
from fnloop._language.readings import NonNumber
from fnloop._state import kinds
from fnloop._state.traversal import names_in_reach
from fnloop._torch.nested import walk

_MOST_BYTES: Final = 2**16
_ENDS: Final = (Events.EPOCH_COMPLETED, Events.COMPLETED)


class SavedResults:
    """Such a result goes into the first file after it was published, and into no later one."""

    def __init__(self) -> None:
        self._first_saved: dict[str, tuple[int, NonNumber]] = {}
        self._verdicts: dict[str, bool] = {}
        self._parts: Sequence[AnyPlan] = ()

    def needed(
        self, finals: Mapping[str, object], iteration: int, parts: Sequence[AnyPlan]
    ) -> dict[str, object]:
        if parts != self._parts:
            self._parts, self._verdicts = parts, {}
        earlier, self._first_saved = self._first_saved, {}
        for name, value in finals.items():
            if isinstance(value, NonNumber):
                is_new = name not in earlier or earlier[name][1] is not value
                self._first_saved[name] = (iteration, value) if is_new else earlier[name]
        repeated = (name for name, (at, _) in self._first_saved.items() if at < iteration)
        spared = {name for name in repeated if self._can_be_spared(name)}
        return {name: value for name, value in finals.items() if name not in spared}

    def _can_be_spared(self, name: str) -> bool:
        if name not in self._verdicts and _is_large(self._first_saved[name][1].value):
            self._verdicts[name] = _is_replaced_unread(name, self._parts)
        return self._verdicts.get(name, False)


def _is_large(value: object) -> bool:
    sizes = (kinds.size_of(e) if isinstance(e, Tensor | np.ndarray) else 8 for e in walk(value))
    return sum(sizes) > _MOST_BYTES


def _is_replaced_unread(name: str, parts: Sequence[AnyPlan]) -> bool:
    """Whether the run's end publishes it again, and no handler reads an old one."""
    handlers = (part for part in parts if isinstance(part, Handler))
    ours = (each for each in handlers if isinstance(each.fn, Evaluation | Measuring))
    source = next((e for e in ours if any(is_under(name, n) for n in e.publishes)), None)
    if source is None or source.when.events.get(Events.COMPLETED) != always:
        return False
    is_an_evaluation = isinstance(source.fn, Evaluation)

    def is_fresh(event: Trigger[Moment], only: Filter) -> bool:
        if isinstance(event, Publication | Improvement):
            return is_an_evaluation and event.metric in source.publishes
        publishes = is_an_evaluation or event in _ENDS
        return publishes and source.when.events.get(event) in (always, only)

    others = [
        part
        for part in parts
        if part is not source
        and not (
            isinstance(part, Handler)
            and part.stage > source.stage
            and all(is_fresh(*e) for when in triggers_of(part) for e in when.events.items())
        )
    ]
    return "results" not in names_in_reach(*others)
