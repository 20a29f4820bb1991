"""The size of a batch, where the user has not said how to count it."""

import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final, cast

import numpy as np
from torch import Tensor

from fnloop._torch.nested import walk

_REMEDY: Final = (
    "Say how to count it with size=, as in fl.Loop(step, size=lambda batch: len(batch[0]))."
)
_CHANNELS: Final = 3


given_size: Final = ContextVar[Callable[[Any], int] | None]("fnloop.given_size", default=None)
"""The `size=` of the run under way, if any, which then also gives the denominator of its loss."""


def default_size(batch: object) -> int:
    """The first dimension that a batch's tensors share, or 1 for a plain number."""
    if type(batch) in (tuple, list) and len(pair := cast("list[Any]", batch)) == 2:
        x, y = pair
        if type(x) is Tensor is type(y) and (shared := x.shape[:1]) and shared == y.shape[:1]:
            return shared[0]
    parts = [*walk(batch)]
    arrays = [each for each in parts if isinstance(each, (Tensor, np.ndarray)) and each.ndim]
    lengths = {array.shape[0] for array in arrays}
    if not lengths and (batch is None or isinstance(batch, numbers.Number | Tensor)):
        return 1
    if len(lengths) != 1:
        found = (
            f"tensors of first dimensions {sorted(lengths)}" if lengths else "no tensor to measure"
        )
        raise _unclear(batch, found)
    size, lists = lengths.pop(), [each for each in parts if type(each) in (list, tuple)]
    for each in cast("list[list[object]]", lists):
        # One list holds all the tensors, which nothing else then shows to be batches.
        if len(each) == len(arrays) and all(
            item is a for item, a in zip(each, arrays, strict=True)
        ):
            beside = [other for other in lists if other is not each and other is not batch]
            are_items = any(len(cast("list[object]", o)) == len(each) for o in beside)
            are_images = len(each) > size == _CHANNELS and all(a.ndim == 3 for a in arrays)
            if len(each) != size and (are_items or are_images):
                raise _unclear(batch, f"lists of {len(each)} items with first dimension {size}")
    return size


def samples_in(batch: object) -> int | None:
    """The default size, if that is clear."""
    try:
        return default_size(batch)
    except ValueError:
        return None


def _unclear(batch: object, found: str) -> ValueError:
    return ValueError(
        f"The size of a batch is needed, but this {type(batch).__name__} has {found}. {_REMEDY}"
    )
