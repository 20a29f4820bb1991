"""The state of the objects that ignite's handlers hold, as plain data for a checkpoint."""

from collections.abc import Mapping
from typing import Any, Final

from ignite.engine import Engine, State
from ignite.handlers import Checkpoint, ConcatScheduler, EMAHandler
from torch import nn

from fnloop._state import libraries, traversal
from fnloop._state.objects import metric_attributes
from fnloop._state.objects.metric_attributes import Attributes
from fnloop._state.objects.stateful import is_stateful
from fnloop._torch.digests import digest
from fnloop.ignite._engine import StandIn

_WITH_STATE: Final = ("ignite.metrics.", "ignite.handlers.")
_OF_THIS_PROCESS: Final = ("logger", "timing", "time_profilers", "time_limit", "frequency")
"""The ends of the names of modules whose objects hold only clocks, bars and connections."""


class HandlerStates:
    """Their own `state_dict` is often incomplete, so their plain attributes are saved instead."""

    def __init__(self, engine: StandIn) -> None:
        roots = [("", each) for _, handler, held in engine.added for each in (handler, *held)]
        # Nearest first, these lead from a closure to an evaluator, and on to its handlers.
        reached = traversal.search(roots, _holds_state)
        owners = [getattr(handler, "__self__", handler) for _, handler, _ in engine.added]
        found = [each.value for each in reached if not each.in_data]
        found += [each for each in owners if _is_users_handler(each)]
        self._objects: dict[str, Any] = {}
        for each in {id(each): each for each in found}.values():
            kind = type(each).__name__
            number = sum(key.rpartition(" ")[0] == kind for key in self._objects)
            self._objects[f"{kind} {number + 1}"] = each
        self._at_first = {key: _digests(_attributes(each)) for key, each in self._objects.items()}
        self._changed: dict[str, set[tuple[Any, ...]]] = {key: set() for key in self._objects}

    def covered(self) -> list[object]:
        objects = self._objects.values()
        return [*objects, *(part for each in objects for part in _stateful_parts(each).values())]

    def state(self) -> dict[str, object]:
        states: dict[str, object] = {}
        for key, each in self._objects.items():
            attributes, first = _attributes(each), self._at_first[key]
            now = _digests(attributes)
            self._changed[key] |= {path for path in now if now[path] != first.get(path)}
            states[key] = {
                "attributes": attributes,
                "changed": [path for path in attributes if path in self._changed[key]],
                "inner": {name: _state_of(held) for name, held in _stateful_parts(each).items()},
            }
        return states

    def load(self, states: Mapping[str, Any], *, settings_too: bool) -> None:
        """What the run has not changed is a setting, and stays as the script has it now."""
        for key, saved in states.items():
            if (each := self._objects.get(key)) is None:
                continue
            self._changed[key] = {*saved["changed"]}
            for name, held in _stateful_parts(each).items():
                held.load_state_dict(saved["inner"][name])
            # Loading its own state may have reset any attribute.
            paths = saved["attributes" if settings_too or "own" in saved["inner"] else "changed"]
            metric_attributes.restore(each, {path: saved["attributes"][path] for path in paths})


def _holds_state(kind: type) -> bool:
    modules = [str(base.__module__) for base in kind.__mro__]
    is_ignites = any(module.startswith(_WITH_STATE) for module in modules)
    return is_ignites and not any(module.endswith(_OF_THIS_PROCESS) for module in modules)


def _is_users_handler(owner: object) -> bool:
    kind = type(owner)
    return libraries.is_local(kind.__module__) and not issubclass(kind, nn.Module | Engine | State)


def _attributes(held: object) -> Attributes:
    if metric_attributes.is_metric(held):
        return metric_attributes.of(held)
    own = getattr(held, "__dict__", {}).items()
    return {(name,): value for name, value in own if metric_attributes.is_plain(value)}


def _stateful_parts(held: Any) -> dict[str, Any]:
    """What it has beside plain attributes: an averaged model, a scheduler, or a list of files."""
    if isinstance(held, EMAHandler):
        return {"model": held.ema_model}
    if metric_attributes.is_metric(held):
        return {}
    if isinstance(held, Checkpoint | ConcatScheduler) or (
        _is_users_handler(held) and is_stateful(held)
    ):
        return {"own": held}
    inside = getattr(held, "__dict__", {}).items()
    return {name: each for name, each in inside if traversal.schedulers_within([each])}


def _state_of(held: Any) -> dict[str, object]:
    """ignite replaces a method of torch's plateau scheduler, which that takes for state."""
    return {key: value for key, value in held.state_dict().items() if not callable(value)}


def _digests(attributes: Attributes) -> dict[tuple[Any, ...], int]:
    return {path: digest(value) for path, value in attributes.items()}
