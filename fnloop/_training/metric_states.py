"""The state of a metric object as plain data: to save it, and to join the ranks'."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fnloop._torch.stateful import is_stateful


def keep_to_itself(metric: object) -> None:
    """Stop torchmetrics from talking to other ranks, some of which may have had no batch."""
    for _, part in _parts(metric):
        if _is_torchmetrics(part):
            part.sync_on_compute = part._to_sync = False


def state_of(metric: Any) -> object:
    if is_stateful(metric) and not isinstance(metric, nn.Module):
        return metric.state_dict()
    # torchmetrics leaves its state out of `state_dict`, and a plain object has none.
    return {path: dict(_fields(part)) for path, part in _parts(metric)}


def restore(metric: Any, state: Any) -> None:
    if is_stateful(metric) and not isinstance(metric, nn.Module):
        metric.load_state_dict(state)
        return
    for path, part in _parts(metric):
        for name, value in state[path].items():
            setattr(part, name, list(value) if isinstance(value, list) else value)


def can_merge(metric: object) -> bool:
    return any(_is_torchmetrics(part) for _, part in _parts(metric))


def merge(metric: object, states: Sequence[Any]) -> None:
    """Give a torchmetrics object the joined states, by its own rule for each."""
    restore(metric, states[0])
    for path, part in _parts(metric):
        for name, reduction in part._reductions.items() if _is_torchmetrics(part) else ():
            values = [state[path][name] for state in states]
            if isinstance(values[0], list):
                setattr(part, name, [item for value in values for item in value])
            elif getattr(reduction, "__name__", None) == "dim_zero_cat":
                setattr(part, name, reduction(values))
            else:
                stacked = torch.stack(values)
                setattr(part, name, stacked if reduction is None else reduction(stacked))


def _is_torchmetrics(part: object) -> bool:
    return isinstance(getattr(part, "_reductions", None), Mapping)


def _parts(metric: object) -> list[tuple[str, Any]]:
    return [*metric.named_modules()] if isinstance(metric, nn.Module) else [("", metric)]


def _fields(part: Any) -> Iterator[tuple[str, object]]:
    if _is_torchmetrics(part):
        for name, value in vars(part).items():
            counts = type(value) is int and name.startswith("_")
            if name != "_computed" and (
                name in part._reductions or counts or type(value) is Tensor
            ):
                yield name, value
    elif isinstance(part, nn.Module):
        if callable(getattr(part, "update", None)) and not isinstance(part, nn.ModuleDict):
            yield from part.named_buffers(recurse=False)
            built_in = vars(nn.Module())
            yield from (
                (k, v) for k, v in vars(part).items() if k not in built_in and not callable(v)
            )
    else:
        slots = [slot for kind in type(part).__mro__ for slot in getattr(kind, "__slots__", ())]
        names = [*getattr(part, "__dict__", ()), *(s for s in slots if not s.startswith("__"))]
        values = ((name, getattr(part, name, None)) for name in names)
        yield from ((name, value) for name, value in values if not callable(value))
