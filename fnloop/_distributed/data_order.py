"""Putting the items that the ranks have gathered back into the order of the data."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from fnloop._data import bases, sources
from fnloop._torch.nested import children, with_children
from fnloop._torch.outputs import joined
from fnloop._torch.rows import chosen_rows, columns_in, is_a_column
from fnloop._torch.sizes import samples_in


def in_order(shares: Sequence[tuple[list[object], list[int | None]]], data: object) -> list[object]:
    """One list, from each rank's items and its batches' sizes.

    `fl.loader` and `DistributedSampler` deal out the samples in turn, and a batch sampler whole
    batches. Of other data, each rank is taken to have one stretch.
    """
    pieces = [*sources.pieces(data)] if len(shares) > 1 else []
    orderings = [each for each in pieces if isinstance(each, bases.Ordering)]
    by_sample = any(isinstance(each, DistributedSampler) for each in pieces) or any(
        not each.has_whole_batches for each in orderings
    )
    if sources.is_prepared(sources.root(data)):
        by_sample = False
    elif not (by_sample or orderings):
        return [item for items, _ in shares for item in items]
    # A run that an earlier release began has no sizes for the epoch under way.
    sized = ([*zip_longest(i, sizes if len(sizes) == len(i) else ())] for i, sizes in shares)
    result: list[object] = []
    for turn in zip_longest(*sized):
        items, sizes = zip(*filter(None, turn), strict=True)
        result += _interleaved(items, sizes) if by_sample else items
    return result


def _interleaved(items: Sequence[Any], sizes: Sequence[int | None]) -> Sequence[object]:
    """The item of the ranks' joined batch; or one for each sample, if their shapes differ."""
    rows = [size or samples_in(item) or 0 for item, size in zip(items, sizes, strict=True)]
    columns = [[*columns_in(item, n)] for item, n in zip(items, rows, strict=True)]
    if len(items) == 1 or not all(columns):
        return items
    order = [(rank, row) for row in range(max(rows)) for rank, n in enumerate(rows) if row < n]
    if len({repr([getattr(each, "shape", ())[1:] for each in own]) for own in columns}) > 1:
        return [chosen_rows(items[rank], rows[rank], slice(row, row + 1)) for rank, row in order]
    return [_merged(items, rows, order)]


def _merged(values: Sequence[Any], rows: list[int], order: list[tuple[int, int]]) -> object:
    first = values[0]
    if all(map(is_a_column, values, rows)):
        found = [values[rank][row] for rank, row in order]
        if isinstance(first, list | tuple):
            return type(first)(found)
        return torch.stack(found) if isinstance(first, Tensor) else np.stack(found)
    if not [*columns_in(first, rows[0])]:
        return joined(values, [n / sum(rows) for n in rows])
    inside = [children(each) or {} for each in values]
    return with_children(
        first, {k: _merged([e[k] for e in inside], rows, order) for k in inside[0]}
    )
