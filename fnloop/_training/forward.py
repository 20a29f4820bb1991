"""Forward functions: from a batch to an output, on the right device and in the right precision."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._language.groups import Group
from fnloop._torch import ranks
from fnloop._torch.models import Model, module_of
from fnloop._torch.nested import moved

B = TypeVar("B")
O = TypeVar("O")


class Supervised(NamedTuple):
    """The output of `supervised`."""

    loss: Tensor
    prediction: Tensor
    target: Tensor


def supervised(
    model: Model,
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    *,
    autocast: torch.dtype | None = None,
) -> Callable[[tuple[Tensor, Tensor]], Supervised]:
    """The forward function of `(x, y)` batches, which it moves to the model's device.

    Args:
        model: Called as `model(x)`.
        loss_fn: Called as `loss_fn(prediction, y)`. It gives the batch's mean.
        autocast: `torch.bfloat16` or `torch.float16`, for mixed precision.

    Returns:
        A function from a batch to `Supervised(loss, prediction, target)`.

    Raises:
        TypeError: `loss_fn` is a class.

    Example:
        >>> forward = fl.supervised(nn.Identity(), nn.functional.mse_loss)
        >>> forward((torch.ones(2), torch.zeros(2))).loss
        tensor(1.)
    """
    example = "fl.supervised(model, F.cross_entropy)"
    model = module_of(model, "The model", example)
    if isinstance(loss_fn, type):
        raise TypeError(f"loss_fn is a class. Make an instance of it: {loss_fn.__name__}().")
    arguments.function(loss_fn, "loss_fn", ("prediction", "target"), example)
    _require_precision(autocast)
    # model.to() changes a parameter in place, so this one keeps telling where the model is.
    anchor = next(chain(model.parameters(), model.buffers()), None)
    is_offloaded = anchor is not None and ranks.device_for_work(anchor) != anchor.device

    def forward(batch: tuple[Tensor, Tensor]) -> Supervised:
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            raise _not_a_pair(batch)
        x, y = batch
        if (
            autocast is None
            and anchor is not None
            and anchor.is_cpu
            and not is_offloaded
            and type(x) is Tensor is type(y)
            and x.is_cpu
            and y.is_cpu
        ):
            # On the CPU a step may be so short that the checks below would slow it.
            prediction = model(x)
            return tuple.__new__(Supervised, (loss_fn(prediction, y), prediction, y))
        if anchor is None or anchor.is_meta:
            device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
        else:
            device = ranks.device_for_work(anchor) if is_offloaded else anchor.device
        if not (type(x) is Tensor is type(y) and x.device == device == y.device):
            x, y = moved((x, y), device)
        if autocast is None:
            prediction = model(x)
            return Supervised(loss_fn(prediction, y), prediction, y)
        with torch.autocast(device.type, dtype=autocast):
            prediction = model(x)
            return Supervised(loss_fn(prediction, y), prediction, y)

    return forward


def _not_a_pair(batch: object) -> TypeError:
    remedy = (
        "Only train_step takes groups. Give other steps the data without fl.grouped."
        if isinstance(batch, Group)
        else "For others, write the forward function yourself and wrap it in "
        "fl.on_device(forward, device)."
    )
    if batch is None:
        remedy = "To leave those out, add fl.skip_batches(where=lambda batch: batch is None)."
    return TypeError(
        f"supervised() takes batches of (x, y), got {arguments.shown(batch)}. {remedy}"
    )


def on_device(
    forward: Callable[[B], O], device: torch.device | str, *, autocast: torch.dtype | None = None
) -> Callable[[B], O]:
    """Any forward function, with the tensors in its batch moved to the device first.

    Args:
        forward: Takes a tensor, or tuples, lists, mappings and dataclasses of them, nested.
        device: Where the tensors go.
        autocast: `torch.bfloat16` or `torch.float16`, for mixed precision.

    Returns:
        A forward function.

    Raises:
        ValueError: torch cannot use the device.

    Example:
        >>> fl.on_device(lambda batch: batch["x"].device, "cpu")({"x": torch.ones(2)})
        device(type='cpu')
    """
    example = 'fl.on_device(lambda batch: model(**batch), "cuda", autocast=torch.bfloat16)'
    arguments.function(forward, "The forward function", ("batch",), example)
    _require_precision(autocast)
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f'The device {device!r} cannot be used here. Name one that can, such as "cpu". '
            f"torch says: {str(error).splitlines()[0]}"
        ) from None

    def moving(batch: B) -> O:
        if autocast is None:
            return forward(moved(batch, target))
        with torch.autocast(target.type, dtype=autocast):
            return forward(moved(batch, target))

    return moving


def _require_precision(autocast: object) -> None:
    if autocast is not None and autocast not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"autocast must be torch.bfloat16, torch.float16 or None, got "
            f"{arguments.shown(autocast)}. For example: autocast=torch.bfloat16"
        )
