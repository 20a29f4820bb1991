"""Noticing that an optimizer's settings differ from those that the saved run began with."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from fnloop._checkpoint.format import codec

Settings: TypeAlias = list[dict[str, Any]]
"""Each parameter group, without its parameters."""

HOW_IT_COMPUTES: Final = ("foreach", "fused", "capturable")
"""These suit the hardware, so they are always the script's."""
_NOT_SETTINGS: Final = {"params", "param_names", *HOW_IT_COMPUTES}


class Change(NamedTuple):
    group: int
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} of group {self.group} was {self.before!r} and is now {self.now!r}"


def of(groups: Iterable[Mapping[str, Any]]) -> Settings:
    return [
        {key: _plain(value) for key, value in group.items() if key not in _NOT_SETTINGS}
        for group in groups
    ]


def _plain(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    simple = codec.encode(value, ("An optimizer's setting",))[0]
    return simple.tolist() if isinstance(simple, Tensor) else simple


def changes(
    groups: Sequence[Mapping[str, Any]], at_first: Settings, at_the_save: Settings
) -> list[Change]:
    """`groups` are as the script made them."""
    innocent = (at_first, at_the_save)
    return [
        Change(index, key, before[key], copy.deepcopy(groups[index][key]))
        for index, (now, before) in enumerate(zip(of(groups), at_first, strict=False))
        for key, value in now.items()
        if key in before
        and not any(index < len(s) and (key, value) in s[index].items() for s in innocent)
    ]


def apply(found: list[Change], optimizer: Optimizer, schedulers: Iterable[object]) -> None:
    """Make the changes to an optimizer that has just been loaded. A schedule keeps its place."""
    rebased = {change.group: change for change in found if change.key == "initial_lr"}
    for index, key, _, value in found:
        if not (key == "lr" and index in rebased):
            assign(optimizer.param_groups[index], key, value)
    for index, _, before, now in rebased.values():
        group = optimizer.param_groups[index]
        assign(group, "lr", float(group["lr"]) * now / before if before else now)
        for scheduler in schedulers:
            if getattr(scheduler, "optimizer", None) is optimizer:
                getattr(scheduler, "base_lrs", {})[index] = now


def assign(group: dict[str, Any], key: str, value: Any) -> None:
    group[key] = group[key].fill_(value) if isinstance(group[key], Tensor) else value
