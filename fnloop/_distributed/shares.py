"""Giving each sample of an evaluation to one rank, once, without a sampler's padding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DistributedSampler

from fnloop._data import sources
from fnloop._distributed import collectives, ddp
from fnloop._state.traversal import names_in_reach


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
