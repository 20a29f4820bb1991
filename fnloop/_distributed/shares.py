"""How samplers share the data out among ranks: without padding, and back into one order."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from fnloop._data import bases, sources
from fnloop._distributed import collectives, ddp
from fnloop._state.traversal import names_in_reach
from fnloop._torch.nested import children, with_children
from fnloop._torch.outputs import joined
from fnloop._torch.rows import chosen_rows, columns_in, is_a_column
from fnloop._torch.sizes import samples_in


def uneven_samplers(data: object) -> list[DistributedSampler[Any]]:
    """Those that repeat or drop samples, to give every rank as many."""
    # timm and others have samplers with the same attributes, which are no subclasses.
    names = {"total_size", "num_replicas", "dataset"}
    pieces: Iterator[Any] = sources.pieces(data)
    samplers = (each for each in pieces if names <= getattr(each, "__dict__", {}).keys())
    return [each for each in samplers if each.total_size != sources.length_of(each.dataset)]


@contextmanager
def without_padding(sampler: DistributedSampler[Any]) -> Iterator[None]:
    """Inside, the ranks get each sample once."""
    if type(sampler).__iter__ is not DistributedSampler.__iter__:
        raise ValueError(
            f"This evaluation's {type(sampler).__name__} repeats or drops samples to even out the "
            "ranks, which would skew the metrics. Use fl.loader(dataset, batch_size), or torch's "
            "own DistributedSampler."
        )
    before = sampler.total_size, sampler.num_samples
    sampler.total_size = sources.length_of(sampler.dataset) or 0
    sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
    try:
        yield
    finally:
        sampler.total_size, sampler.num_samples = before


def refuse_accelerates_padding(data: object, step: object) -> None:
    """It fills the last batches with the first samples, which only `gather_for_metrics` drops."""
    loader: Any = sources.root(data)
    sampler = loader.batch_sampler if sources.is_prepared(loader) else None
    is_evened = getattr(sampler, "even_batches", False) and not getattr(sampler, "drop_last", True)
    pads = is_evened and (sources.length_of(loader.dataset) or 0) % (loader.total_batch_size or 1)
    if pads and "gather_for_metrics" not in names_in_reach(step):
        raise ValueError(
            "This evaluation's loader is prepared by Accelerate, which repeats samples to even out "
            "the ranks, and that would skew the metrics. Evaluate on fl.loader(dataset, "
            "batch_size) without preparing it, or use DataLoaderConfiguration(even_batches=False)."
        )


def refuse_uneven_shards(
    models: Sequence[nn.Module], data: object, world_size: int, most: int | None = None
) -> None:
    """FSDP gathers its parameters in every forward pass, so all ranks must make as many."""
    if world_size > 1 and ddp.sharded(models):
        with ExitStack() as stack:
            for sampler in uneven_samplers(data):
                stack.enter_context(without_padding(sampler))
            limits = [each for each in (sources.length_of(data), most) if each is not None]
            lengths = collectives.gather(min(limits, default=None))
        if len(lengths) < world_size or len(set(lengths)) > 1 or None in lengths:
            raise ValueError(
                "A sharded model can be evaluated only by all ranks, with the same number of "
                f"batches on each, but without padding they have {lengths}. Use "
                "fl.loader(dataset, batch_size) with a batch size above 1, which evens them out."
            )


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
