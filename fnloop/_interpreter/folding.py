"""A fold's state in one run."""

import copy
from typing import Final, Never, cast

from fnloop._interpreter.bus import EventBus
from fnloop._interpreter.state import RunState
from fnloop._language.moments import BeforeStep, Moment
from fnloop._language.plan import Fold
from fnloop._language.state_view import Folded

CHANGED: Final = object()
"""A fold's reply, which says that the handlers after it need a new moment."""


class FoldRunner:
    def __init__(
        self,
        spec: Fold[object, Never, Never],
        run_state: RunState,
        bus: EventBus,
        saved: Folded | None,
    ) -> None:
        self._spec = spec
        self._run_state = run_state
        self._bus = bus
        # This is a copy, so that a careless in-place update cannot reach the spec or a result.
        self._state, self._running = copy.deepcopy(saved or (spec.initial, False))
        self._store(self._state, running=self._running)

    def fold(self, moment: Moment) -> object:
        spec = self._spec
        self._state = state = spec.fn(self._state, moment)
        self._running = True
        self._run_state.put(spec, (state, True))
        return CHANGED if isinstance(moment, BeforeStep) else self.finalise(moment)

    def finalise(self, moment: Moment) -> object:
        spec = self._spec
        own = (self._state, self._running)
        found = moment.gather(own, data_parallel=True) if spec.merge else [own]
        states = [state for state, running in found if running]
        if states and spec.publish is not None:
            self._store(self._state, running=False)
            joined = spec.merge(states) if spec.merge and len(states) > 1 else states[0]
            self._bus.publish(spec.name, spec.publish(joined))
        return CHANGED

    def end_period(self, moment: Moment) -> object:
        self.finalise(moment)
        return self.reset(moment)

    def reset(self, moment: Moment) -> object:
        self._store(copy.deepcopy(self._spec.initial), running=False)
        return CHANGED

    def _store(self, state: object, *, running: bool) -> None:
        self._state, self._running = state, running
        self._run_state.put(self._spec, (state, running))


def fold_states(run_state: RunState) -> dict[str, Folded]:
    return {k.name: cast("Folded", v) for k, v in run_state.live.items() if isinstance(k, Fold)}
