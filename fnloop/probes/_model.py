"""Probes of a model's weights and gradients."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Final, Literal, TypeAlias

import attrs
import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._logging.records import Notice, Probe, Record, Scalar
from fnloop._torch import compat
from fnloop._torch.models import Model
from fnloop._torch.ranks import is_sharded
from fnloop._torch.scalars import Number, fetch, pending, widened
from fnloop.probes._binning import checked_bins, histograms
from fnloop.probes._selection import Select, Selection, computable, entire, is_idle

Reduction: TypeAlias = Callable[[Tensor], Tensor | float]
Named: TypeAlias = Sequence[tuple[str, Tensor]]

_EXAMPLE: Final = 'reduction=torch.mean, or reduction=lambda t: t.abs().max(), name="peak"'
_NO_GRADIENTS: Final = Notice(
    "No chosen parameter has a gradient, so none is logged. If the step zeroes its gradients at "
    "its end, zero them at its start instead, or use fl.log_grad_histograms."
)


def weights(
    model: Model,
    reduction: Reduction | None = None,
    *,
    select: Select | None = None,
    name: str | None = None,
) -> Probe[Moment]:
    """A number for each parameter, frozen ones too, tagged like `weights_norm/fc/weight`.

    Args:
        model: Wrappers such as DDP and `torch.compile` do not show in the tags.
        reduction: From a tensor to one number. The default is the Euclidean norm.
        select: Prefixes of the parameters' names, or a predicate of name and parameter.
        name: What the tags call the reduction. The default is the function's own name.

    Raises:
        ValueError: No parameter has a prefix in `select`.

    Example:
        >>> probe, memory = probes.weights(nn.Linear(2, 1), select="bias"), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['weights_norm/bias']
    """
    return _Reduced("weights", Selection.of(model, select), reduction, _named(reduction, name))


def grads(
    model: Model,
    reduction: Reduction | None = None,
    *,
    select: Select | None = None,
    name: str | None = None,
) -> Probe[Moment]:
    """As `weights`, for each gradient that exists, and their joint norm as `grads_total_norm`.

    Raises:
        ValueError: No parameter has a prefix in `select`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> model(torch.ones(2)).backward()
        >>> probe, memory = probes.grads(model), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['grads_norm/weight', 'grads_norm/bias', 'grads_total_norm']
    """
    return _Reduced("grads", Selection.of(model, select), reduction, _named(reduction, name))


def weight_histograms(
    model: Model, *, select: Select | None = None, bins: int = 64
) -> Probe[Moment]:
    """A histogram of each parameter, tagged like `weights/fc/weight`.

    Raises:
        ValueError: No parameter has a prefix in `select`.

    Example:
        >>> probe, memory = probes.weight_histograms(nn.Linear(2, 1)), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['weights/weight', 'weights/bias']
    """
    return _Binned("weights", Selection.of(model, select), checked_bins(bins))


def grad_histograms(model: Model, *, select: Select | None = None, bins: int = 64) -> Probe[Moment]:
    """A histogram of each gradient that exists, tagged like `grads/fc/weight`.

    Raises:
        ValueError: No parameter has a prefix in `select`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> model(torch.ones(2)).backward()
        >>> probe, memory = probes.grad_histograms(model), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['grads/weight', 'grads/bias']
    """
    return _Binned("grads", Selection.of(model, select), checked_bins(bins))


@attrs.frozen
class _OfModel:
    part: Literal["weights", "grads"]
    selection: Selection

    def __call__(self, moment: Moment, /) -> Sequence[Record | Notice]:
        named = self.selection.parameters()
        if is_idle(moment, named):
            return []
        if not named:
            return [Notice(f"The probe of {self.part} chose no parameter. Check its select=.")]
        if self.part == "grads":
            named = [(tag, tensor.grad) for tag, tensor in named if tensor.grad is not None]
        with torch.no_grad():
            return self.measure(named) if named else [_NO_GRADIENTS]

    def measure(self, named: Named) -> list[Record]:
        raise NotImplementedError


@attrs.frozen
class _Binned(_OfModel):
    bins: int

    def measure(self, named: Named) -> list[Record]:
        return histograms(((f"{self.part}/{tag}", tensor) for tag, tensor in named), self.bins)


@attrs.frozen
class _Reduced(_OfModel):
    reduction: Reduction | None
    name: str

    def measure(self, named: Named) -> list[Record]:
        norms: dict[str, Number] = {}
        if self.reduction is None or self.part == "grads":
            norms = {tag: _number(norm) for tag, norm in _norms(named).items()}
        values = norms
        if self.reduction is not None:
            values = {
                tag: _number(self.reduction(computable(entire(t)))) for tag, t in named if t.numel()
            }
        fetch([*norms.values(), *values.values()])
        stem = f"{self.part}_{self.name}/"
        records: list[Record] = [
            Scalar(stem + tag, float(values[tag])) for tag, _ in named if tag in values
        ]
        if self.part == "grads":
            total = math.sqrt(sum(float(norm) * float(norm) for norm in norms.values()))
            records.append(Scalar("grads_total_norm", total))
        return records


def _norms(named: Named) -> dict[str, Tensor]:
    """Each tensor's norm in float32 or wider, with one kernel for each device and dtype."""
    norms: dict[str, Tensor] = {}
    groups: defaultdict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for tag, tensor in named:
        tensor = computable(tensor)
        kind = torch.promote_types(tensor.dtype, torch.float32)
        if is_sharded(tensor):  # Only the partial norms travel.
            norms[tag] = entire(torch.linalg.vector_norm(tensor.to(kind)))
            continue
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        groups[tensor.device, tensor.dtype][tag] = tensor
    for (_, own), group in groups.items():
        kind = torch.promote_types(own, torch.float32)
        norms.update(zip(group, compat.norms([*group.values()], kind), strict=True))
    return norms


def _number(value: Tensor | float) -> Number:
    if isinstance(value, Tensor) and not value.is_cpu:
        return pending(widened(value).reshape(()))
    return float(value)


def _named(reduction: Reduction | None, name: str | None) -> str:
    """Try the reduction, and say what the tags call it."""
    if name is not None:
        arguments.text(name, "name", _EXAMPLE)
    if reduction is None:
        return name or "norm"
    if not callable(reduction):
        raise TypeError(
            f"reduction must be a function of a tensor, got {arguments.shown(reduction)}. "
            f"To choose parameters, use select=. For example: {_EXAMPLE}"
        )
    try:
        _number(reduction(torch.ones(2, 3, device="cpu")))
    except Exception as error:
        raise TypeError(
            f"reduction must turn a tensor into one number, but {arguments.label_of(reduction)} "
            f"did not on a 2 by 3 tensor ({error}). For example: {_EXAMPLE}"
        ) from error
    inner = getattr(reduction, "func", reduction)
    return name or str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")
