"""Giving a log the running values of all ranks, without an exchange on every step.

Each rank keeps its folds' states of the latest iterations. Rank 0's records wait until the ranks
synchronise anyway, and one exchange then serves them all. So the other ranks need no log plan.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fnloop._distributed import collectives
from fnloop._interpreter.run import Run
from fnloop._language.moments import AfterStep, BeforeStep, Moment
from fnloop._language.names import is_under
from fnloop._language.plan import Fold
from fnloop._language.readings import Reader
from fnloop._language.state_view import StateView, flattened
from fnloop._torch import ranks

Write = Callable[[Mapping[str, float]], None]
"""Takes the values of all ranks, by name. It lacks those that cannot be had."""


class RunningValues:
    def __init__(self, run: Run, *, can_join: bool) -> None:
        self._clock, self._state, self._can_join = run.clock, run.state, can_join
        self._reader = Reader(run.config.flatten)
        self._views: dict[int, StateView] = {}
        self._waiting: list[tuple[int, Write]] = []
        self._last: Mapping[str, float] = {}

    def joined_among(self, names: Iterable[str]) -> set[str]:
        """The metrics whose value on one rank is only a part of the whole."""
        folds = _joined_folds(self._state.view)
        return {name for name in names if any(is_under(name, fold.name) for fold in folds)}

    def write_later(self, moment: Moment, write: Write, *, needs_values: bool) -> None:
        """All writes keep their order."""
        if self._can_join and (needs_values or self._waiting):
            is_ahead = isinstance(moment, BeforeStep) and not isinstance(moment, AfterStep)
            self._waiting.append((moment.iteration - is_ahead, write))
        else:
            write(self._last)

    def note(self) -> None:
        """Called at each boundary."""
        self._views[self._clock.iteration] = self._state.view

    def first_wanted(self) -> int | None:
        return min((iteration for iteration, _ in self._waiting), default=None)

    def forget(self) -> None:
        self._views = {self._clock.iteration: self._state.view}

    def join(self, first: int, *, is_the_end: bool) -> None:
        """All ranks call this together. At the end, the last values stay for `COMPLETED`."""
        folds = {n: _joined_folds(view) for n, view in self._views.items() if n >= first}
        own = {n: {fold.name: state for fold, state in each.items()} for n, each in folds.items()}
        by_rank = ranks.of_replicas(collectives.gather(own))

        def values_at(iteration: int) -> Mapping[str, float]:
            merged: dict[object, object] = {}
            for fold in folds.get(iteration, ()):
                found = (each.get(iteration, {}) for each in by_rank)
                states = [each[fold.name] for each in found if fold.name in each]
                assert fold.merge
                merged[fold] = (fold.merge(states), True)
            return self._reader.running(merged)

        waiting, self._waiting = self._waiting, []
        for iteration, write in waiting:
            write(values_at(iteration))
        if is_the_end:
            self._can_join, self._last = False, values_at(self._clock.iteration)
        self.forget()

    def abort(self) -> None:
        waiting, self._waiting, self._can_join = self._waiting, [], False
        for _, write in waiting:
            write({})


def _joined_folds(view: StateView) -> dict[Fold[Any, Any, Any], object]:
    """The state of each running fold that publishes one value for all ranks."""
    states: dict[object, Any] = flattened(view)
    folds = (each for each in states if type(each) is Fold and each.merge and each.publish)
    return {fold: states[fold][0] for fold in folds if states[fold][1]}
