"""The state of a user's objects, under keys without the prefixes that wrappers add."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fnloop import _arguments as arguments
from fnloop._torch import compat
from fnloop._torch.randomness import ListedGenerator, PrivateGenerator
from fnloop._torch.ranks import is_sharded
from fnloop._torch.stateful import Stateful, require_stateful


def named(state: Mapping[str, object], example: str) -> dict[str, Stateful]:
    arguments.instance(state, Mapping, "The state", "a dict of named objects", example)
    held = {
        key: ListedGenerator(value) if isinstance(value, PrivateGenerator) else value
        for key, value in state.items()
    }
    for key, value in held.items():
        require_stateful(value, f"state[{arguments.text(key, 'A key of the state', example)!r}]")
    return cast("dict[str, Stateful]", held)


def state_of(held: Stateful) -> object:
    """An object's `state_dict`, without the prefixes of DDP and `torch.compile`."""
    state = held.state_dict()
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
    if not wrappers and compat.COMPILED not in key:
        return key
    steps = key.split(".")
    return ".".join(
        step
        for depth, step in enumerate(steps, 1)
        if step != compat.COMPILED and ".".join(steps[:depth]) not in wrappers
    )
