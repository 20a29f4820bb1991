"""The objects of a plan that lists none: the models that train, and what trains them."""

import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Final

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop._checkpoint.contents.unlisted import functions_of, left_in
from fnloop._checkpoint.specs import CheckpointSpec, SavingSpec
from fnloop._interpreter.config import RunConfig
from fnloop._language.plan import AnyPlan, Handler
from fnloop._state.kinds import CELLS, Keyed, Ordered
from fnloop._state.leftovers import Leftovers
from fnloop._state.libraries import is_ours
from fnloop._state.objects.stateful import Stateful, parameters_of
from fnloop._state.traversal import Node, Traversal, reached

_KEYS: Final = {
    nn.Module: "model",
    Optimizer: "optimizer",
    LRScheduler: "scheduler",
    GradScaler: "scaler",
}


def objects_of(
    config: RunConfig, parts: Sequence[AnyPlan], spec: SavingSpec
) -> dict[str, Stateful]:
    """A frozen model is left out. A best file has the averages of the trained ones too."""
    only_models = not isinstance(spec, CheckpointSpec)
    unsaved = spec.unsaved if isinstance(spec, CheckpointSpec) else ()
    earlier = None if only_models else left_in(spec.store)
    read = partial(_as_after_a_restart, earlier) if earlier else None
    found = Traversal(functions_of(config, parts), read=read, without=unsaved).nodes.values()
    by_kind = {k: [n for n in found if issubclass(type(n.value), k)] for k in _KEYS}
    by_kind[GradScaler] = [each for each in by_kind[GradScaler] if each.value.is_enabled()]
    trained = {id(p) for node in by_kind[Optimizer] for p in parameters_of(node.value)}
    updated = {id(each) for part in parts if isinstance(part, Handler) for each in part.updates}
    models = _outermost(by_kind[nn.Module], nn.Module)

    def trains(model: Any) -> bool:
        return any(id(p) in trained if trained else p.requires_grad for p in model.parameters())

    shapes = [_shapes(node.value) for node in models if trains(node.value)]
    by_kind[nn.Module] = [
        node
        for node in models
        if trains(node.value)
        or id(node.value) in updated
        or (only_models and _shapes(node.value) in shapes)
    ]
    objects: dict[str, Stateful] = {}
    for kind in [nn.Module] if only_models else _KEYS:
        nodes = by_kind[kind] if kind is nn.Module else _outermost(by_kind[kind], kind)
        for node in nodes:
            name = _KEYS[kind] if len(nodes) == 1 else _variable_of(node)
            keys = (name, *(f"{name}_{number}" for number in range(2, len(objects) + 3)))
            objects[next(key for key in keys if key not in objects)] = node.value
    return objects


def _as_after_a_restart(earlier: Leftovers, value: object, kind: Keyed | Ordered) -> object:
    """A plain search would find nothing that an earlier run has made, and nothing in a frame."""
    return [] if kind is CELLS else earlier.undone(value, kind, kind.read(value))


def _shapes(model: nn.Module) -> list[object]:
    return [p.shape for p in model.parameters() if not nn.parameter.is_lazy(p)]


def _outermost(nodes: Sequence[Node], kind: type) -> list[Node]:
    inner: set[int] = set()
    for value in (node.value for node in nodes):
        if id(value) not in inner:
            held = value.modules() if kind is nn.Module else reached(kind, [*vars(value).values()])
            inner |= {id(each) for each in held if each is not value}
    return [node for node in nodes if id(node.value) not in inner]


def _variable_of(node: Node) -> str:
    """Its name where the script called `run`, or else the last name on its route."""
    frame: Any = sys._getframe()
    while frame and is_ours(frame.f_globals.get("__name__")):
        frame = frame.f_back
    for variables in (frame.f_locals, frame.f_globals) if frame else ():
        for name, value in variables.items():
            if value is node.value and name[0] != "_":
                return str(name)
    return str(re.findall(r"[A-Za-z_]\w*", node.name)[-1])
