"""Noticing that a scheduler's settings differ from the saved run's, and applying the new ones."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fnloop._checkpoint.resuming import settings
from fnloop._state.traversal import schedulers_within
from fnloop._torch import compat
from fnloop._torch.nested import children

_NOT_SETTINGS: Final = {
    *("last_epoch", "base_lrs", "verbose", "best", "num_bad_epochs", "cooldown_counter"),
    *("T_cur", "T_i", "lr_lambdas"),
}
"""What torch's schedulers change as they step, and what the optimizer's settings cover."""
_SCHEDULED: Final = ("lr", "momentum", "betas")


class Change(NamedTuple):
    key: str
    description: str


def of(scheduler: LRScheduler) -> dict[str, object]:
    """Its settings and those of the schedulers that it chains, by name."""
    return settings_of(scheduler.state_dict())


def settings_of(state: Mapping[str, Any]) -> dict[str, object]:
    return dict(_settings_in(state, ""))


def _settings_in(state: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in state.items():
        if key == compat.CHAINED_SCHEDULERS:
            for index, inner in enumerate(value):
                yield from _settings_in(inner, f"{prefix}scheduler {index}'s ")
        elif key == compat.ONE_CYCLE_PHASES:
            share = (value[0]["end_step"] + 1) / state["total_steps"]
            yield f"{prefix}pct_start", f"{share:.6g}"
            yield f"{prefix}three_phase", repr(len(value) == 3)
        elif _is_a_setting(key) and (text := _text_of(value)) is not None:
            yield prefix + str(key).lstrip("_"), text


def _is_a_setting(key: object) -> bool:
    return key not in _NOT_SETTINGS and (str(key)[:1] != "_" or key == compat.MILESTONES)


def _text_of(value: object) -> str | None:
    """A number, a string or a flat container of those, as a file would give it back."""
    items = children(value)
    values = [value] if items is None else [*items.values()]
    if not all(isinstance(each, int | float | str | np.number | None) for each in values):
        return None
    if isinstance(value, Counter):  # MultiStepLR counts its milestones.
        values = sorted(value.elements())
    text = ", ".join(map(str, values))
    return text if items is None else f"[{text}]"


def changes(
    scheduler: LRScheduler,
    at_first: Mapping[str, object],
    saved: Mapping[str, Any],
    *,
    compare_rates: bool,
) -> list[Change]:
    """`compare_rates` says that a `LambdaLR`'s functions read nothing that the run changed."""
    now, at_the_save = of(scheduler), settings_of(saved)
    found = [
        Change(key, f"{key} was {at_first[key]} and is now {value}")
        for key, value in now.items()
        if key in at_first and value != at_first[key] and at_first[key] == at_the_save.get(key)
    ]
    if (
        compare_rates
        and isinstance(scheduler, LambdaLR)
        and not _has_its_saved_rates(scheduler, saved)
    ):
        found.append(Change("lr_lambda", "lr_lambda gives other rates than before"))
    return found


def _has_its_saved_rates(scheduler: LambdaLR, saved: Mapping[str, Any]) -> bool:
    """A function's settings cannot be read, but its value at the saved step can."""
    if any(saved["lr_lambdas"]) or compat.LAST_RATES not in saved:
        return True  # A callable object gets its saved attributes back.
    rows = zip(scheduler.lr_lambdas, saved["base_lrs"], saved[compat.LAST_RATES], strict=False)
    step = saved["last_epoch"]
    return all(math.isclose(base * fn(step), rate, rel_tol=1e-6) for fn, base, rate in rows)


def _steps_of(scheduler: LRScheduler) -> int:
    """A `ChainedScheduler` has no count of its own."""
    counting = (s for s in schedulers_within([scheduler]) if hasattr(s, "last_epoch"))
    return max(int(next(counting).last_epoch), 0)


class NewSchedule:
    """The schedulers of one optimizer as the script built them, kept while the saved ones load."""

    def __init__(self, schedulers: Sequence[LRScheduler]) -> None:
        self._fresh = [(each, copy.deepcopy(each.state_dict())) for each in schedulers]
        self._can_run = not any(
            isinstance(s, ReduceLROnPlateau) or _steps_of(s) for s in schedulers
        )
        self._groups = settings.of(schedulers[0].optimizer.param_groups)

    def apply(self, changed: Sequence[Change]) -> None:
        """Run the new schedule up to the saved step, from the optimizer's first settings."""
        if not self._can_run:
            # A schedule that follows a metric, or has begun already, only gets the new values.
            for scheduler, state in self._fresh:
                vars(scheduler).update({c.key: state[c.key] for c in changed if c.key in state})
            return
        steps = []
        for scheduler, state in self._fresh:
            count = _steps_of(scheduler)
            scheduler.load_state_dict(state)
            steps += [(n / count, scheduler) for n in range(1, count + 1)]
        for group, first in zip(scheduler.optimizer.param_groups, self._groups, strict=False):
            for key in first.keys() & _SCHEDULED:
                settings.assign(group, key, first[key])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`optimizer.step|.*epoch parameter")
            for _, scheduler in sorted(steps, key=lambda step: step[0]):
                scheduler.step()
