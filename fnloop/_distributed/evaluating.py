"""The guard under which measuring a model cannot change its training."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import attrs
import torch
from torch import nn

from fnloop._data.sources import FIXED
from fnloop._distributed import ddp
from fnloop._language.commands import Publish
from fnloop._language.moments import Moment
from fnloop._state.searches import Search
from fnloop._state.traversal import Node, Traversal
from fnloop._torch import ranks
from fnloop._torch.models import Model, module_of
from fnloop._torch.randomness import (
    Generators,
    GlobalsWatch,
    is_generator_type,
    is_global,
    kept_random_state,
)


@attrs.frozen(eq=False)
class Evaluation:
    """The function of `evaluate`'s handler, which a rehearsal calls early."""

    run: Callable[[Moment], Publish | None]

    def __call__(self, moment: Moment) -> Publish | None:
        return self.run(moment)


def modules_of(models: Model | Iterable[Model]) -> tuple[nn.Module, ...]:
    several = isinstance(models, Iterable) and not isinstance(models, nn.Module)
    found = [*models] if several and isinstance(models, Iterable) else [models]
    return tuple(module_of(each, "A model", "model=[net, critic]") for each in found)


class Reach(NamedTuple):
    models: list[nn.Module]
    """The outermost ones. A dataset's transforms are left as they are."""
    modules: list[nn.Module]
    """All within those, parents first."""
    generators: Generators


class Guard:
    """Keeps what makes a repeated guard quick: the latest search, and NumPy's random state."""

    def __init__(self) -> None:
        self.watch = GlobalsWatch()
        self._search = Search[Reach]()

    def reach(self, data: object, roots: Sequence[object]) -> Reach:
        own = () if type(data) in FIXED else data
        return self._search.found(
            lambda: Traversal([("", each) for each in roots], data=[("", own)]), _reach_in
        )


def _reach_in(nodes: Collection[Node]) -> Reach:
    modules = [n.value for n in nodes if issubclass(type(n.value), nn.Module) and not n.in_data]
    inner = {id(child) for module in modules for child in module.children()}
    own = (n.value for n in nodes if is_generator_type(type(n.value)) and not is_global(n.value))
    outer = [module for module in modules if id(module) not in inner]
    within = [module for model in outer for module in model.modules()]
    return Reach(outer, within, {str(number): each for number, each in enumerate(own)})


@contextmanager
def evaluating(
    models: Sequence[nn.Module],
    data: object,
    *roots: object,
    guard: Guard | None = None,
    seed: int | None = None,
) -> Iterator[None]:
    """The guard covers the models, and every other that the roots reach."""
    guard = guard or Guard()
    reach = guard.reach(data, (*models, *roots))
    synced = (models or reach.models) if ranks.world()[1] > 1 else ()
    # inference_mode is avoided: tensors cached under it break a later backward pass.
    with (
        undisturbed(reach, guard.watch, seed),
        torch.no_grad(),
        ddp.without_buffer_sync(reach.models, synced=synced),
    ):
        yield


@contextmanager
def undisturbed(
    reach: Reach, watch: GlobalsWatch | None, seed: int | None = None
) -> Iterator[None]:
    """The models are in eval mode. Afterwards their modes and the random states are as before."""
    modes = [(module, module.training) for module in reach.modules]
    try:
        for model in reach.models:
            model.eval()
        with kept_random_state(reach.generators, watch, seed):
            yield
    finally:
        # Parents come first. train() is called, not the flag set, as modules may override it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            if module.training != training:
                module.training = training
