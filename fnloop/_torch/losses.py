"""What a loss was divided by, found by noting the calls of cross-entropy and NLL.

Those divide by the targets that are not ignored, or by their class weights. An evaluation has no
graph to read that from, and a `TorchFunctionMode` would slow every other operation. So torch's two
kernels are wrapped while anything watches, and a value is recognised by being equal to a result.
"""

import math
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar, Final, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from fnloop._language.moments import Moment
from fnloop._language.primitives import scope
from fnloop._torch import compat
from fnloop._torch.outputs import Amount, choose
from fnloop._torch.scalars import widened

SUM: Final = math.inf
"""The denominator of a loss with `reduction="sum"`."""
UNKNOWN: Final = math.nan
"""The denominator of any other value. Like `SUM`, it carries over to a total."""

_DENOMINATOR: Final = "fnloop.denominator"
_SCALING: Final = re.compile("(Mul|Div)Backward")
_FEW_TARGETS: Final = 256
_MOST_KEPT: Final = 4096
_MOST_COMPARED_ON_A_DEVICE: Final = 2


class _Call(NamedTuple):
    result: Tensor
    value: Amount
    """A copy, as the result may be changed in place."""
    denominator: Amount
    is_distinct: bool | Tensor
    """A sum of one term equals its mean, and so cannot be told from that."""


class Watch:
    """While it is open, it notes the losses that its thread computes."""

    _open: ClassVar[list["Watch"]] = []
    _lock: ClassVar = threading.Lock()
    _wrapping: ClassVar = ExitStack()

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._calls: list[_Call] = []
        self._step, self._known = -1, 0

    def __enter__(self) -> Self:
        with Watch._lock:
            if not Watch._open:
                Watch._wrapping.enter_context(compat.class_losses_wrapped(_noting))
            Watch._open = [*Watch._open, self]
        return self

    def __exit__(self, *error: object) -> None:
        with Watch._lock:
            Watch._open = [each for each in Watch._open if each is not self]
            if not Watch._open:
                Watch._wrapping.close()
        self._calls.clear()

    @staticmethod
    def note(result: Tensor, denominator: Amount, is_distinct: bool | Tensor = True) -> None:
        value = result.item() if result.is_cpu else widened(result)
        call, thread = (
            _Call(result.detach(), value, denominator, is_distinct),
            threading.get_ident(),
        )
        for watch in Watch._open:
            if watch._thread == thread:
                if len(watch._calls) == _MOST_KEPT:
                    watch._calls, watch._known = watch._calls[_MOST_KEPT // 2 :], 0
                watch._calls.append(call)

    def denominator(
        self, value: object, step: int, size: int, *, among_sums: bool | Tensor = False
    ) -> Amount:
        """What the value was divided by, if it is a loss of this step. It waits for no device.

        Args:
            size: The batch's number of samples.
            among_sums: Whether the same value was a sum in earlier steps.
        """
        if step != self._step:
            del self._calls[: self._known]
        calls, self._step, self._known = self._calls, step, len(self._calls)
        if not calls:
            return UNKNOWN
        _, latest, count, _ = calls[-1]
        if (
            type(latest) is type(count) is float
            and count < SUM
            and type(value) is Tensor
            and value.is_cpu
            and not value.ndim
            and value.item() == latest
        ):
            return count  # This is the usual case on the CPU, where a step may be very short.
        value = (
            value.item()
            if isinstance(value, np.ndarray | np.floating) and value.size == 1
            else value
        )
        if not (isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)):
            return UNKNOWN
        is_a_tensor = isinstance(value, Tensor) and type(value) is Tensor
        address = value.data_ptr() if isinstance(value, Tensor) and is_a_tensor else None
        same = [call for call in calls if call.result.data_ptr() == address]
        own: Any = value
        if not isinstance(value, Tensor) or value.is_cpu:
            own = value.item() if isinstance(value, Tensor) else value
        else:
            calls = [
                c for c in calls[-_MOST_COMPARED_ON_A_DEVICE:] if c.result.device == own.device
            ]
        found: Amount = UNKNOWN
        for _, theirs, denominator, is_distinct in reversed(same or calls):
            if not isinstance(own, Tensor):
                theirs, denominator, is_distinct = (
                    float(theirs),
                    float(denominator),
                    bool(is_distinct),
                )
            is_equal = (own == theirs) | ((own != own) & (theirs != theirs))
            if not same and (size <= 1 or is_distinct is not True):
                # The script may have divided a sum by the number of samples or targets.
                is_equal &= (denominator != SUM) | among_sums | (is_distinct & (size > 1))
            if is_equal is True:
                return denominator
            found = choose(is_equal, denominator, found)
        return found


WATCHING: Final = scope(lambda moment: Watch(), label="losses")
"""The plans of a run share one watch."""


def is_of_no_target(value: object, moment: Moment) -> bool:
    """Whether the value is a loss whose targets are all ignored. It is NaN, but does no harm."""
    return bool(moment.resource(WATCHING).denominator(value, moment.iteration, 1) == 0)


def note_if_combined(loss: Tensor) -> None:
    """Note a weighted sum of cross-entropies with one denominator, as with an auxiliary head."""
    waiting: list[Any] = [loss.grad_fn]
    found: list[Amount] = []
    while waiting:
        node = waiting.pop()
        inputs = [each for each, _ in node.next_functions if each is not None]
        if _DENOMINATOR in node.metadata:
            found.append(node.metadata[_DENOMINATOR])
        elif node.name().startswith("AddBackward") or (
            _SCALING.match(node.name()) and inputs == [node.next_functions[0][0]]
        ):
            waiting += inputs
        else:
            return
    if found and _DENOMINATOR not in cast("Any", loss.grad_fn).metadata:
        count = found[0]
        for other in found[1:]:
            count = choose(other == found[0], count, UNKNOWN)
        Watch.note(loss, count)


def _noting(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def noting(*given: Any, **keywords: Any) -> Tensor:
        result = kernel(*given, **keywords)
        if len(given) >= 5 and compat.is_an_ordinary_result(result) and given[3]:
            scores, target, weight, reduction, ignored = given[:5]
            if reduction == compat.MEAN_REDUCTION:
                Watch.note(result, count := _count(scores, target, weight, ignored))
                if result.grad_fn is not None:
                    cast("Any", result.grad_fn).metadata[_DENOMINATOR] = count
            else:
                Watch.note(result, SUM, _count(scores, target, None, ignored) > 1)
        return result

    return noting


def _count(scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Amount:
    if target.is_floating_point():  # These are probabilities, and every row counts once.
        return float(target.numel() // max(scores.shape[min(scores.ndim - 1, 1)], 1))
    if weight is None and target.is_cpu and target.ndim == 1 and target.numel() <= _FEW_TARGETS:
        labels = target.tolist()  # Two of torch's operations would take several times as long.
        return float(len(labels) - labels.count(ignored))
    counted = target.ne(ignored)
    if weight is None:
        count = counted.count_nonzero()
    else:
        count = torch.sum(widened(weight)[target.long() * counted] * counted)
    return float(count.item()) if count.is_cpu else widened(count)
