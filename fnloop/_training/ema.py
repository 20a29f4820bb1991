"""An exponential moving average of a model's weights."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import nn
from torch.optim import swa_utils

from fnloop import _arguments as arguments
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import BeforeStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on
from fnloop._language.schedules import every
from fnloop._torch import compat
from fnloop._torch.digests import digests_of_samples
from fnloop._torch.models import Model, module_of
from fnloop._training.cells import numbered_cell

_EXAMPLE = "average = copy.deepcopy(model); fl.ema(model, average, decay=0.999)"


def ema(
    model: Model,
    average: Model,
    *,
    decay: float | Callable[[int], float] | None = None,
    when: Trigger[Moment] = Events.ITERATION_COMPLETED,
) -> Plan[object, object]:
    """Move a second model's weights towards the trained one's, before the event's evaluations.

    The second is an ordinary module, to evaluate and to save. Its buffers are copied.

    Args:
        model: The one that trains.
        average: A copy of it, on the same device. Or torch's `AveragedModel`, with its own rule.
        decay: The share of the average that each update keeps. The default is 0.999. A function
            gets the number of updates so far, from 0.
        when: When to update. If it begins late, the first update copies the weights.

    Raises:
        ValueError: The two models' parameters differ, or the average is narrower than float32.

    Example:
        >>> model, average = nn.Linear(2, 1), nn.Linear(2, 1)
        >>> result = fl.Loop(abs).run(range(200), fl.ema(model, average, decay=0.5))
        >>> torch.allclose(average.weight, model.weight)
        True
    """
    example = "fl.ema(model, copy.deepcopy(model))"
    both = (module_of(model, "The model", example), module_of(average, "The average", example))
    return _ema(*both, decay, when)


def _ema(
    model: nn.Module,
    average: nn.Module,
    decay: float | Callable[[int], float] | None,
    when: Trigger[Moment],
) -> Plan[object, object]:
    _require_twins(model, average)
    if isinstance(average, swa_utils.AveragedModel):
        if decay is not None:
            raise TypeError("An AveragedModel has its own rule. Drop decay=, or pass a plain copy.")
        pairs = zip(average.module.parameters(), model.parameters(), strict=True)
        is_torchs = getattr(average.multi_avg_fn, "__module__", None) == swa_utils.__name__
        if is_torchs and any(mean.dtype != weight.dtype for mean, weight in pairs):
            raise TypeError(
                "torch's multi_avg_fn functions fail on an average of another dtype than the "
                "model's. Use a plain copy: fl.ema(model, copy.deepcopy(model).float(), decay=...)."
            )
        return _updating(average, when, lambda moment: average.update_parameters(model))
    if callable(decay):
        arguments.function(decay, "decay", ("updates",), "decay=lambda n: min(0.999, n / (n + 10))")
    else:
        _checked(decay)
    # A function's count has its own cell, so that a run with a fixed decay keeps its saved state.
    count, counting = numbered_cell("ema updates", int)

    def next_decay(moment: Moment) -> float:
        if not callable(decay):
            return 0.999 if decay is None else decay
        updates = moment.resource(count)
        updates.value += 1
        return _checked(decay(updates.value - 1))

    at_first = digests_of_samples([*average.parameters()])
    # An earlier run, or a checkpoint of an earlier format, shows only in the average's values.
    begun, cells = numbered_cell(
        "ema", lambda: digests_of_samples([*average.parameters()]) != at_first
    )

    def update(moment: Moment) -> None:
        has_begun = moment.resource(begun)
        is_late = not has_begun.value and _is_late(when, moment)
        has_begun.value, kept = True, next_decay(moment)
        with torch.no_grad():
            _copy_buffers(model, average)
            if is_late:
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.copy_(weight)
                return
            # One call blends each kind, as it cannot mix devices, or sharded and plain tensors.
            kinds: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                if (mean.dtype, mean.device) == (weight.dtype, weight.device):
                    kind = (type(mean), mean.dtype, mean.device)
                    means, weights = kinds.setdefault(kind, ([], []))
                    means.append(mean)
                    weights.append(weight)
                else:  # Unlike lerp_, add_ reads half precision without a widened copy.
                    mean.add_(mean, alpha=kept - 1).add_(weight.to(mean.device), alpha=1 - kept)
            for means, weights in kinds.values():
                swa_utils.get_ema_multi_avg_fn(kept)(means, weights, None)  # type: ignore[no-untyped-call]  # torch has none

    return plan(cells, counting if callable(decay) else plan(), _updating(average, when, update))


def _checked(decay: float | None) -> float:
    return arguments.real(0.999 if decay is None else decay, "decay", _EXAMPLE, least=0, below=1)


def _is_late(when: Trigger[Moment], first: Moment) -> bool:
    """Whether the first update comes later than one period after the run's start."""
    count = first.iteration if isinstance(first, BeforeStep) else first.epoch
    return count > 1 and when.events.get(first.event) != every(count)


def _copy_buffers(model: nn.Module, average: nn.Module) -> None:
    """A forward pass may give a buffer its first value, or another shape."""
    both = [_buffers(model), _buffers(average)]
    if len(both[0]) != len(both[1]):  # A scripted module drops those that are None.
        both = [[each for each in buffers if each[2] is not None] for buffers in both]
    for (_, _, theirs), (module, name, ours) in zip(*both, strict=True):
        if ours is None or theirs is None or ours.shape != theirs.shape:
            setattr(module, name, None if theirs is None else theirs.clone())
        else:
            ours.copy_(theirs)


def _buffers(model: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor | None]]:
    return [
        (module, *item) for module in model.modules() for item in compat.buffers_of(module).items()
    ]


def _updating(
    average: nn.Module, when: Trigger[Moment], update: Callable[[Moment], None]
) -> Plan[object, object]:
    return on(when, update, label="ema", stage=Stage.UPDATE, commands=False, updates=[average])


def _require_twins(model: nn.Module, average: nn.Module) -> None:
    if isinstance(model, swa_utils.AveragedModel):
        raise TypeError("The model that trains comes first: fl.ema(model, average).")
    inner = average.module if isinstance(average, swa_utils.AveragedModel) else average
    ours, theirs = ([t.shape for t in chain(m.parameters(), m.buffers())] for m in (inner, model))
    if ours != theirs:
        raise ValueError(f"The average's shapes differ from the model's. For example: {_EXAMPLE}")
    if any(mean.is_floating_point() and mean.element_size() < 4 for mean in inner.parameters()):
        raise ValueError(
            "The average is in half precision, which rounds its small updates away. "
            "Widen it, as a plain copy: average = copy.deepcopy(model).float()"
        )
    if set(map(id, inner.parameters())) == set(map(id, model.parameters())):
        raise ValueError(f"The average has the model's own parameters. Copy them: {_EXAMPLE}")
