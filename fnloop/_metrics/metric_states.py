"""The state of a metric object as plain data: to save it, and to join the ranks'."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fnloop._state.kinds import ATTRIBUTES
from fnloop._state.objects import torchmetrics_compat
from fnloop._state.objects.stateful import is_stateful


def keep_to_itself(metric: object) -> None:
    """Stop torchmetrics from talking to other ranks, some of which may have had no batch."""
    for _, part in _parts(metric):
        if torchmetrics_compat.is_metric(part):
            torchmetrics_compat.turn_off_syncing(part)


def has_own_state(metric: object) -> bool:
    return is_stateful(metric) and not isinstance(metric, nn.Module)


def state_of(metric: Any) -> object:
    if has_own_state(metric):
        return metric.state_dict()
    # torchmetrics leaves its state out of `state_dict`, and a plain object has none.
    return {path: dict(_fields(part)) for path, part in _parts(metric)}


def restore(metric: Any, state: Any) -> None:
    if has_own_state(metric):
        metric.load_state_dict(state)
        return
    for path, part in _parts(metric):
        for name, value in state[path].items():
            setattr(part, name, list(value) if isinstance(value, list) else value)


def can_merge(metric: object) -> bool:
    return any(torchmetrics_compat.is_metric(part) for _, part in _parts(metric))


def merge(metric: object, states: Sequence[Any]) -> None:
    """Give a torchmetrics object the joined states, by its own rule for each."""
    restore(metric, states[0])
    for path, part in _parts(metric):
        reductions = (
            torchmetrics_compat.reductions_of(part) if torchmetrics_compat.is_metric(part) else {}
        )
        for name, reduction in reductions.items():
            values = [state[path][name] for state in states]
            if isinstance(values[0], list):
                setattr(part, name, [item for value in values for item in value])
            elif getattr(reduction, "__name__", None) == "dim_zero_cat":
                setattr(part, name, reduction(values))
            else:
                stacked = torch.stack(values)
                setattr(part, name, stacked if reduction is None else reduction(stacked))


def _parts(metric: object) -> list[tuple[str, Any]]:
    return [*metric.named_modules()] if isinstance(metric, nn.Module) else [("", metric)]


def _fields(part: Any) -> Iterator[tuple[str, object]]:
    if torchmetrics_compat.is_metric(part):
        yield from torchmetrics_compat.fields_of(part)
    elif isinstance(part, nn.Module):
        if callable(getattr(part, "update", None)) and not isinstance(part, nn.ModuleDict):
            yield from part.named_buffers(recurse=False)
            built_in = vars(nn.Module())
            yield from (
                (k, v) for k, v in vars(part).items() if k not in built_in and not callable(v)
            )
    else:
        yield from ((k, v) for k, v in ATTRIBUTES.read(part).items() if not callable(v))
