"""Histograms, binned on each tensor's own device and fetched together."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, cast

import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._logging.records import Histogram, Record, Scalar
from fnloop.probes._selection import computable, entire

_MOST_BINS: Final = 512
"""Polyaxon and W&B take no more."""
_CPU_CHUNK: Final = 2**17
"""Temporaries of this size stay in the cache."""
_DEVICE_CHUNK: Final = 2**24


def checked_bins(bins: int) -> int:
    if arguments.whole(bins, "bins", "bins=64") > _MOST_BINS:
        raise ValueError(f"bins must be at most {_MOST_BINS}, got {bins}. For example: bins=64")
    return int(bins)


def histograms(named: Iterable[tuple[str, Tensor]], bins: int) -> list[Record]:
    """A histogram of each tensor's finite values, and `tag/non_finite` if there are others."""
    by_device: defaultdict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for tag, tensor in named:
        values = entire(tensor)
        if values.numel():
            values = values.abs() if values.is_complex() else computable(values)
            by_device[values.device][tag] = _summary(values.reshape(-1), bins)
    records: list[Record] = []
    for summaries in by_device.values():
        for tag, row in zip(summaries, torch.stack([*summaries.values()]).tolist(), strict=True):
            records += _records(tag, row)
    return records


def _summary(values: Tensor, bins: int) -> Tensor:
    """The range; scaled to it, a centre and two moments; the counts; and the count of the rest."""
    kind = torch.float64 if values.dtype is torch.float64 else torch.float32
    wide = torch.float32 if values.is_mps else torch.float64
    chunks = values.split_with_sizes(_sizes(values))
    # Asking an accelerator whether all is finite would wait for it, so there the answer is no.
    clean = False
    if values.is_cpu:
        low, high = (end.to(kind) for end in torch.aminmax(values))
        clean = math.isfinite(low.item()) and math.isfinite(high.item())
    if not clean:
        low = torch.stack([_finite(c.to(kind), math.inf).min() for c in chunks]).min()
        high = torch.stack([_finite(c.to(kind), -math.inf).max() for c in chunks]).max()
    # The ends are halved, as the span of two finite numbers can overflow.
    offset, half_span = low * -0.5, high * 0.5 - low * 0.5
    half_span = half_span.where(half_span > 0, 1.0)
    counts = torch.zeros(bins + 1, dtype=torch.int64, device=values.device)
    sums, centre = [], None
    for chunk in chunks:
        unit = torch.add(offset, chunk.to(kind), alpha=0.5).div_(half_span)
        if not clean:
            spoilt = ~chunk.isfinite()
            unit.masked_fill_(spoilt, 0.0)
        # Moments are taken about the mean, or one outlier would drown the variance in rounding.
        centre = unit.mean() if centre is None else centre
        apart = unit - centre if clean else (unit - centre).masked_fill_(spoilt, 0.0)
        sums.append(torch.stack([apart.sum(), apart.square_().sum()]))
        index = unit.mul_(bins).clamp_(0, bins - 1)
        if clean:
            counts += index.to(torch.int16).bincount(minlength=bins + 1)
        else:
            # histc is avoided: it waits for the device, and is refused in deterministic mode.
            index = index.masked_fill_(spoilt, bins).long()
            counts.scatter_add_(0, index, counts.new_ones(()).expand_as(index))
    ends = torch.stack([low, high, cast("Tensor", centre)])
    return torch.cat([ends.to(wide), torch.stack(sums).to(wide).sum(0), counts.to(wide)])


def _sizes(values: Tensor) -> list[int]:
    size = _CPU_CHUNK if values.is_cpu else _DEVICE_CHUNK
    return [min(size, len(values) - start) for start in range(0, len(values), size)]


def _finite(values: Tensor, otherwise: float) -> Tensor:
    return values.nan_to_num(otherwise, otherwise, otherwise)


def _records(tag: str, row: list[float]) -> list[Record]:
    low, high, centre, total, squares, *counts, spoilt = row
    records: list[Record] = [Scalar(f"{tag}/non_finite", spoilt)] if spoilt else []
    if size := sum(counts):
        if low == high:
            return [Histogram(tag, (low, high), (int(size),), low, 0.0), *records]

        def at(share: float) -> float:
            return low * (1 - share) + high * share

        edges = tuple(at(index / len(counts)) for index in range(len(counts) + 1))
        deviation = math.sqrt(max(squares / size - (total / size) ** 2, 0.0))
        std = high * deviation - low * deviation
        records.insert(
            0, Histogram(tag, edges, tuple(map(int, counts)), at(centre + total / size), std)
        )
    return records
