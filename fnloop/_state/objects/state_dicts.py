"""The state of a user's objects, under keys without the prefixes that wrappers add."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fnloop import _arguments as arguments
from fnloop._state import frames
from fnloop._state.objects import wrapped
from fnloop._state.objects.listed import CONTAINERS, ListedValue
from fnloop._state.objects.stateful import Stateful, is_stateful, parameters_of, require_stateful
from fnloop._torch import compat
from fnloop._torch.randomness import ListedGenerator, PrivateGenerator
from fnloop._torch.ranks import is_sharded


def named(state: Mapping[str, object], example: str) -> dict[str, Stateful]:
    arguments.instance(state, Mapping, "The state", "a dict of named objects", example)
    held = {key: _with_the_two_methods(value) for key, value in state.items()}
    for key, value in held.items():
        require_stateful(value, f"state[{arguments.text(key, 'A key of the state', example)!r}]")
    return cast("dict[str, Stateful]", held)


def _with_the_two_methods(value: object) -> object:
    if isinstance(value, PrivateGenerator):
        return ListedGenerator(value)
    is_a_state = isinstance(value, dict) and (
        compat.module_versions(value) or "param_groups" in value
    )
    is_a_container = isinstance(value, CONTAINERS) or frames.is_frame_type(type(value))
    if is_a_container and not (is_a_state or is_stateful(value)):
        return ListedValue(value)
    return wrapped.ListedAccelerator(value) if wrapped.is_accelerator_type(type(value)) else value


def original_of(held: object) -> object:
    """What the user has listed."""
    is_ours = isinstance(held, ListedGenerator | ListedValue | wrapped.ListedAccelerator)
    return attrs.astuple(cast("Any", held), recurse=False)[0] if is_ours else held


def whole_state_of(held: Any) -> object:
    """As `state_of`, but all ranks call it together, and rank 0 gets ZeRO's parts from them all."""
    if wrapped.is_zero_redundancy(held):
        held.consolidate_state_dict(to=0)
        # It copies to the host without waiting for the copies.
        for device in {each.device for each in parameters_of(held) if not each.is_cpu}:
            getattr(torch, device.type).synchronize(device)
        if held.rank == 0:
            return held.state_dict()
    return state_of(held)


def state_of(held: Any) -> object:
    """This rank's `state_dict` of an object, without the prefixes of wrappers."""
    state = (held.optim if wrapped.is_zero_redundancy(held) else held).state_dict()
    if not isinstance(held, nn.Module) or not isinstance(state, dict):
        return state
    wrappers = wrappers_in(held)
    # A lazy layer has no values before its first batch.
    shaped = ((key, value) for key, value in state.items() if not nn.parameter.is_lazy(value))
    bare = OrderedDict((bare_key(key, wrappers), value) for key, value in shaped)
    versions = (compat.module_versions(state) or {}).items()
    compat.set_module_versions(bare, {bare_key(key, wrappers): value for key, value in versions})
    return bare


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's unsharded buffers, under their keys in the file."""
    wrappers = wrappers_in(model)
    return {
        bare_key(key, wrappers): each
        for key, each in model.named_buffers()
        if not (is_sharded(each) or nn.parameter.is_lazy(each))
    }


def saved_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The parameters in the model's state, under their keys in the file."""
    wrappers, state = wrappers_in(model), cast("Mapping[str, object]", state_of(model))
    named = model.named_parameters(remove_duplicate=False)
    return {bare: each for key, each in named if (bare := bare_key(key, wrappers)) in state}


def bare_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each submodule under its path without wrappers, which the module inside a wrapper gets."""
    wrappers = wrappers_in(model)
    return [*{bare_key(path, wrappers): module for path, module in model.named_modules()}.items()]


def wrappers_in(model: nn.Module) -> set[str]:
    """The paths of the submodules that a wrapper has put one level down."""
    return {
        f"{path}.module".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, DistributedDataParallel | nn.DataParallel)
    }


def bare_key(key: str, wrappers: set[str]) -> str:
    steps = key.split(".")
    if not wrappers and compat.HOLDERS.isdisjoint(steps):
        return key
    return ".".join(
        step
        for depth, step in enumerate(steps, 1)
        if step not in compat.HOLDERS and ".".join(steps[:depth]) not in wrappers
    )
