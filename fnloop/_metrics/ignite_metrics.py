"""Feeding an ignite metric as ignite does: from an engine, through its `output_transform`."""

import importlib
from typing import Any


class Feeder:
    """Attaches the metric to an engine that never runs, and fires that engine's events."""

    def __init__(self, metric: Any) -> None:
        library = importlib.import_module("ignite.engine")
        self._metric, self._events = metric, library.Events
        self._engine = library.Engine(lambda engine, batch: None)
        self._has_worked = self._is_direct = False
        metric.reset()
        metric.attach(self._engine, "fnloop")
        self._engine.fire_event(self._events.STARTED)

    def begin_epoch(self) -> None:
        self._engine.fire_event(self._events.EPOCH_STARTED)

    def update(self, *inputs: object) -> None:
        if self._is_direct:
            self._metric.update(*inputs)
            return
        state = self._engine.state
        state.iteration, state.output = (
            state.iteration + 1,
            inputs[0] if len(inputs) == 1 else inputs,
        )
        try:
            self._engine.fire_event(self._events.ITERATION_COMPLETED)
        except Exception as error:
            if self._has_worked:
                raise
            self._update_directly(inputs, error)
        finally:
            state.output = None
        self._has_worked = True

    def _update_directly(self, inputs: tuple[object, ...], error: Exception) -> None:
        """The function may already give what `update` takes, and not what the transform does."""
        try:
            self._metric.detach(self._engine)
            self._metric.update(*inputs)
        except Exception:
            raise error from None
        self._is_direct = True
