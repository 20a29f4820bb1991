"""Finding a place in data that has no state of its own, by reading up to it again."""

import sys
from collections.abc import Iterable, Iterator
from itertools import count, islice, repeat
from typing import Final, cast

from torch.utils.data import DataLoader, IterableDataset

from fnloop import _arguments as arguments
from fnloop._support import ranks, sources
from fnloop._support.digests import digest
from fnloop._support.randomness import RandomState, seed_globals
from fnloop._support.terminals import is_live

_TRIAL_BATCHES: Final = 4


def why_inexact(data: object) -> str | None:
    """Why a run on this data may not resume bit for bit, with the remedy."""
    holder = sources.stateful(data)
    if isinstance(holder, sources.Seekable):
        if sources.has_workers(data) and sources.generators_of(getattr(holder, "dataset", None)):
            return (
                "the data set has a random generator of its own, of which each worker has a copy. "
                "Draw from the global generators, which fl.loader seeds for each sample."
            )
        return None
    remedy = "Use fl.loader, which is exact with any workers; or num_workers=0."
    if getattr(holder, "num_workers", 0):
        return f"the loader's state lacks its workers' random state, if they draw any. {remedy}"
    for piece in sources.pieces(data):
        if getattr(piece, "persistent_workers", False):
            return f"persistent workers keep a random state that cannot be saved. {remedy}"
        if getattr(piece, "num_workers", 0) and not getattr(piece, "in_order", True):
            return f"with in_order=False the batches come in no fixed order. {remedy}"
    repeatable = isinstance(sources.root(data), count | repeat)
    if holder is None and sources.is_one_shot(data) and not repeatable:
        return (
            "the data can be read only once, so the batches already seen are skipped in a new "
            "stream, which may differ. Pass an iterable that can be read again, or give it "
            "state_dict() and load_state_dict()."
        )
    return None


def replayed(
    data: Iterable[object], at_start: RandomState, seen: int, first_batch: int | None, strict: bool
) -> Iterator[object]:
    """Begin a pass as it was begun before, and skip the batches that were seen."""
    at_the_save = RandomState.capture()
    batches, first = _skipping(data, at_start, seen, strict)
    if strict and seen and first_batch not in (None, first):
        arguments.warn(
            "This run does not resume bit for bit: the data began this pass with another batch "
            "than before, so samples may be repeated or missed. If it shuffles in place or counts "
            "its passes, give it state_dict() and load_state_dict(), or use fl.loader."
        )
        return batches
    if (
        _is_read_here(data)
        and seen > 1
        and RandomState.capture().shares_draws(at_start, at_the_save)
    ):
        del batches
        if _carries_draws(data, at_start):
            arguments.warn(
                "This run may not resume bit for bit: the data keeps global random draws for later "
                "batches, as a shuffle buffer does, and the step drew from the same generator. "
                "Give the data a generator of its own, as an attribute, or a state_dict()."
            )
        return _skipping(data, at_start, seen, strict)[0]
    return batches


def batch_digest(batch: object, data: object) -> int:
    grouped = sources.batches_per_item(data) > 1 and isinstance(batch, Iterable)
    return digest([*cast("Iterable[object]", batch)] if grouped else batch)


def _skipping(
    data: Iterable[object], at_start: RandomState, seen: int, strict: bool
) -> tuple[Iterator[object], int | None]:
    """The rest of the pass, and a digest of its first batch."""
    at_start.restore(sources.generators_of(data))
    batches = iter(data)
    found, first = 0, None
    for found, batch in enumerate(_shown(islice(batches, seen), seen), 1):
        first = batch_digest(batch, data) if found == 1 else first
    if found < seen and strict:
        raise ValueError(
            f"The run to carry on had taken {seen} batches from its data, but this data has only "
            f"{found}. Pass the same data, or begin anew: without start=, or in a new folder."
        )
    return batches, first


def _shown(batches: Iterator[object], total: int) -> Iterable[object]:
    from tqdm.auto import tqdm

    if not total or ranks.world()[0]:
        return batches
    live = is_live(sys.stderr)
    title = "Finding the place in the data"
    return tqdm(batches, title, total, leave=not live, mininterval=0.1 if live else 30)


def _is_read_here(data: object) -> bool:
    """Whether it is a stream that this process reads, and can read again."""
    inner = sources.root(data)
    if isinstance(inner, DataLoader):
        return not inner.num_workers and isinstance(inner.dataset, IterableDataset)
    return not sources.is_one_shot(data) and not sources.has_workers(data)


def _carries_draws(data: Iterable[object], at_start: RandomState) -> bool:
    """Whether a batch depends on what was drawn for earlier ones, which a replay cannot repeat."""
    trials = []
    for other_draws in (1, 2):
        at_start.restore(sources.generators_of(data))
        batches = iter(data)
        next(batches, None)
        seed_globals(other_draws)
        for _ in islice(batches, _TRIAL_BATCHES):
            pass
        seed_globals(0)
        trials.append([batch_digest(batch, data) for batch in islice(batches, _TRIAL_BATCHES)])
    return trials[0] != trials[1]
