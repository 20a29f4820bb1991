"""Telling a run that goes on from another experiment in the same folder."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Final, TypedDict

import torch
from torch import nn

from fnloop._checkpoint.contents import configs
from fnloop._interpreter.snapshot import Phase
from fnloop._language.clock import Clock, Limits, Status, limit_reached
from fnloop._state.objects import state_dicts

HIGHEST_EXPLICIT_SEED: Final = 2**32
"""An unseeded process draws one of 64 bits."""


class Marks(TypedDict):
    """Each list has what the script began with, and then what the run had made of that."""

    seeds: list[int]
    models: list[dict[str, str]]
    """The printed form of each submodule, by its path."""


def marks_of(objects: Mapping[str, object]) -> Marks:
    forms = {
        f"{key}.{path}".rstrip("."): _printed(module)
        for key, model in objects.items()
        if isinstance(model, nn.Module)
        for path, module in state_dicts.bare_modules(model)
    }
    return {"seeds": [torch.initial_seed()], "models": [forms]}


def _printed(module: nn.Module) -> str:
    """Sharding renames a class, and an address or a set's order differs in every process."""
    text = f"{type(module).__name__.removeprefix('FSDP')}({module.extra_repr()})"
    text = re.sub(
        r"\{(.*?)\}", lambda found: f"{{{', '.join(sorted(found[1].split(', ')))}}}", text
    )
    return re.sub(r" at 0x\w+|, device='[\w:]+'", "", text)


def joined(first: Marks, now: Marks) -> Marks:
    models = first["models"][:1]
    return {
        "seeds": [*first["seeds"][:1], *now["seeds"]],
        "models": models + [each for each in now["models"] if each not in models],
    }


def other_marks(saved: Marks, now: Marks) -> list[str]:
    """How the script's seed and models differ from those of the saved run."""
    found, seeds, seed = [], saved["seeds"], now["seeds"][0]
    if seeds and seed not in seeds and max(seed, seeds[0]) < HIGHEST_EXPLICIT_SEED:
        found.append(f"the seed was {seeds[0]} and is now {seed}")
    forms, before = now["models"][0], saved["models"]
    for path in before[0] | forms if before else ():
        if all(each.get(path) != forms.get(path) for each in before):
            was, new = (each.get(path, "absent") for each in (before[0], forms))
            return [*found, f"{path} was {was} and is now {new}"]
    return found


def other_config(
    ours: Mapping[str, Any], config: Mapping[str, object] | None, limits: Limits
) -> list[str]:
    """The keys that differ, except those that changed just as a limit did."""
    if config is None or ours["config"] is None:
        return []
    excused: Sequence[tuple[object, object]] = [
        (before, getattr(limits, name)) for name, before in ours["limits"].items()
    ]
    return configs.differences(ours["config"], config, excused)


def why_over(
    status: Status,
    reason: str,
    place: tuple[Clock, Phase],
    limits: tuple[Limits | None, Limits],
    *,
    continue_stopped: bool,
) -> str | None:
    """Why nothing is left to do after an earlier run. The limits are that run's, and this one's."""
    (clock, phase), (saved, now) = place, limits
    anew = "drop start=" if saved is None else "name another folder for the checkpoints"
    if status is Status.STOPPED and not continue_stopped:
        return (
            f"was stopped for good ({reason}). To go on all the same, pass "
            f"continue_stopped=True. To begin anew, {anew}"
        )
    if status is Status.EXHAUSTED and now == saved:
        return f"is over ({reason}). To begin anew, {anew}"
    reached = limit_reached(now, clock, in_epoch=phase is Phase.IN_EPOCH)
    if reached and status is not Status.SUSPENDED:
        return f"has already {reached}. Pass a higher limit, as it includes that run; or {anew}"
    return None
