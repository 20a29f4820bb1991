"""Reading a step's output: its loss, a number in it, and one output for several batches."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._torch.nested import children, walk, with_children
from fnloop._torch.rows import is_a_column
from fnloop._torch.scalars import widened

T = TypeVar("T")

Amount: TypeAlias = float | Tensor
"""A Python float on the CPU, where that is fastest; elsewhere a tensor, so that nothing waits."""


class HasLoss(Protocol):
    @property
    def loss(self) -> Amount | None: ...


WithLoss: TypeAlias = HasLoss | Mapping[str, object] | Amount | tuple[Tensor, *tuple[object, ...]]
"""Has a `loss` field or key, is a plain tuple that begins with the loss, or is the loss itself."""


class Absent:
    """Stands for a tensor that an accumulated output does not have. Any use of it raises."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return "<absent tensor>"

    def _refuse(self, *given: object) -> NoReturn:
        raise RuntimeError(self._why)

    __getitem__ = __len__ = __float__ = __add__ = __sub__ = __mul__ = __eq__ = __gt__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, fn: object, types: object, given: object, *rest: object
    ) -> NoReturn:
        next(
            (each for each in walk([given, rest]) if type(each) is cls), cls("A tensor is absent.")
        )._refuse()


def choose(condition: bool | Tensor, one: Amount, other: Amount) -> Amount:
    """`one if condition else other`, without waiting for a device."""
    if isinstance(condition, Tensor):
        return torch.where(condition, one, other)
    return one if condition else other


def loss_of(output: object) -> Amount:
    loss = getattr(output, "loss", None)
    if loss is None:
        if isinstance(output, Mapping):
            loss = output.get("loss")
        else:
            loss = output[0] if type(output) is tuple and output else output
    if isinstance(loss, Tensor | float | int):
        return loss
    raise TypeError(
        f"The output must have a loss, got {arguments.shown(output)}. Return it as a field or key "
        'called loss, as in {"loss": loss}. A Hugging Face model gives one if the batch has labels.'
    )


def field_of(name: str) -> Callable[[object], object]:
    """The function for a metric that has none. A name such as `train/kl` reads `kl`."""
    field = name.rpartition("/")[2]

    def read(output: Any) -> object:
        own = output.get(field) if isinstance(output, Mapping) else getattr(output, field, None)
        if own is None or callable(own):
            fields = [str(key) for key in children(output) or ()]
            raise TypeError(
                f"The step's output has no {field!r}, for the metric {name!r}. It is "
                f"{f'of the fields {fields}' if fields else arguments.shown(output)}. Return that "
                "field, or give the metric a function of the output."
            )
        return own

    return loss_of if field == "loss" else read


def amount(value: object, source: str) -> Amount:
    """A number, or the mean of a tensor's elements."""
    if isinstance(value, Tensor):
        if not value.is_cpu:
            return widened(value).mean() if value.ndim else widened(value)
        if not value.ndim:
            return float(value.item())
        if value.dtype is torch.bool and (count := value.numel()):  # An accuracy, as a rule.
            return value.count_nonzero().item() / count
        return value.detach().mean(dtype=torch.float64).item()
    if isinstance(value, (float, int, numbers.Real)):
        return float(value)
    if isinstance(value, np.ndarray):
        return float(value.mean(dtype=np.float64))
    raise TypeError(
        f"The function of {source} must return a number or a tensor, got {arguments.shown(value)}. "
        "Pick one value from the output, as in lambda out: out['loss']."
    )


def selector(
    name: str, fn: Callable[..., object] | None, with_batch: bool, example: str
) -> Callable[[object, object], object]:
    """Check a metric's name and function, and give both of its forms one signature."""
    arguments.text(name, "A metric's name", example)
    if fn is None and not with_batch:
        fn = field_of(name)
    parameters = ("batch", "output") if with_batch else ("output",)
    hint = f"{example}, or with_batch=True for a function of (batch, output)"
    arguments.function(fn, f"The function of {name!r}", parameters, hint)
    assert fn is not None
    return fn if with_batch else lambda batch, output: fn(output)


def joined(
    outputs: Sequence[T],
    weights: Sequence[float],
    loss: Tensor | None = None,
    rows: Sequence[int] = (),
) -> T:
    """The output that one large batch would have given, as far as that can be told.

    Floats are averaged by weight, whole numbers added up, and tensors and lists of strings
    concatenated. The rest is the last batch's. `loss` replaces the average of the losses.
    `rows` are those of micro-batches, whose last one must not pass for the whole batch.
    """
    known = {} if loss is None else {id(loss_of(outputs[-1])): loss}
    return outputs[0] if len(outputs) == 1 else cast("T", _joined(outputs, weights, known, rows))


def _joined(
    values: Sequence[Any],
    weights: Sequence[float],
    known: Mapping[int, object],
    rows: Sequence[int],
) -> object:
    last = values[-1]
    if id(last) in known:
        return known[id(last)]
    if absent := [value for value in values if type(value) is Absent]:
        return absent[0]
    if any(type(value) is not type(last) for value in values):
        return last
    if isinstance(last, Tensor | np.ndarray) and last.ndim:
        if all(value.ndim and value.shape[1:] == last.shape[1:] for value in values):
            return torch.cat([*values]) if isinstance(last, Tensor) else np.concatenate(values)
        return _unjoinable(values) if rows else last
    if rows and type(last) in (list, tuple) and all(map(is_a_column, values, rows)):
        return type(last)(item for value in values for item in value)
    if isinstance(last, float | np.floating) or (
        isinstance(last, Tensor) and last.is_floating_point()
    ):
        terms = [value * weight for value, weight in zip(values, weights, strict=True) if weight]
        return sum(terms[1:], terms[0]) if terms else last
    if type(last) is int or (isinstance(last, Tensor) and last.dtype is not torch.bool):
        return sum(values[1:], values[0])
    if isinstance(last, list) and all(isinstance(item, str | int | float) for item in last):
        return [item for value in values for item in value]
    columns = [children(value) or {} for value in values]
    if not columns[-1] or (isinstance(last, tuple | list) and len({*map(len, columns)}) > 1):
        return last
    shared = [key for key in columns[-1] if all(key in column for column in columns)]
    return with_children(
        last, {k: _joined([c[k] for c in columns], weights, known, rows) for k in shared}
    )


def _unjoinable(values: Sequence[Any]) -> Absent:
    return Absent(
        f"The micro-batches gave tensors of the shapes {[tuple(each.shape) for each in values]}, "
        "which cannot be joined. Have the forward function give each sample the same shape, or a "
        "list with an item for each sample."
    )
