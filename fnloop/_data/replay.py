"""Resuming data that has no state of its own, by reading up to its position again."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, repeat
from typing import Final, cast

from torch.utils.data import DataLoader, IterableDataset

from fnloop import _arguments as arguments
from fnloop._data import bases, sources
from fnloop._data.changes import OtherData
from fnloop._data.generators import generators_of, may_draw
from fnloop._state.objects.stateful import is_stateful
from fnloop._terminal import is_live
from fnloop._torch import ranks
from fnloop._torch.digests import digest
from fnloop._torch.randomness import NO_DRAWS, RandomState, seed_globals

SECONDS_UNSHOWN: Final = 1.0
"""A replay that is over sooner shows no bar."""
_TRIAL_BATCHES: Final = 4
_UNLIKELY_SEED: Final = 0x5EED_F00D


def why_inexact(data: object) -> str | None:
    """Why a run on this data may not resume bit for bit, with the remedy."""
    holder = sources.stateful(data)
    if isinstance(holder, bases.Seekable):
        if sources.has_workers(data) and generators_of(getattr(holder, "dataset", None)):
            return (
                "the dataset has a random generator of its own, of which each worker has a copy. "
                "Draw from the global generators, which fl.loader seeds for each sample."
            )
        return None
    remedy = "Use fl.loader, which is exact with any workers; or num_workers=0."
    if sources.is_stream(data):
        remedy = "Draw the noise in the step, or from each sample's own seed; or use num_workers=0."
    is_noisy = sources.has_workers(data) and may_draw(data)
    if is_noisy and holder is not None:
        return f"the loader's state lacks its workers' random state, if they draw any. {remedy}"
    for piece in sources.pieces(data):
        if getattr(piece, "persistent_workers", False) and holder is None:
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
    data: Iterable[object],
    rewind: Callable[[], None],
    at_start: RandomState,
    seen: int,
    first_batch: int | None,
    strict: bool,
    on_other_data: OtherData,
) -> Iterator[object]:
    """Begin a pass as it was begun before, and skip the batches that were seen."""
    at_the_save, carries_draws = RandomState.capture(), False
    batches, first, after_the_first = _skipping(data, at_start, seen, strict)
    if _may_carry_draws(data) and RandomState.capture().shares_draws(after_the_first, at_the_save):
        # The step's draws are missing from the replay. Try whether that changes later batches.
        following = _digests_of_the_next(batches, data, at_the_save)
        rewind()
        batches = _skipping(data, at_start, seen, strict, other_draws=True)[0]
        carries_draws = _digests_of_the_next(batches, data, at_the_save) != following
        rewind()
        batches, first, _ = _skipping(data, at_start, seen, strict)
    if strict and seen and first_batch not in (None, first) and not why_inexact(data):
        rewind()
        batches, again, _ = _skipping(data, at_start, seen, strict)
        if again == first or not _has_torchs_order(data):
            on_other_data(
                "the data began this pass with another batch than before, so samples would be "
                "repeated or missed. If it is split or generated at random, seed that. If it "
                "shuffles in place or counts its passes, give it state_dict() and "
                "load_state_dict(), or use fl.loader",
                may_be_unseeded=again == first,
            )
        else:
            arguments.warn(
                "This run does not resume bit for bit: the samples have noise from a generator "
                "that cannot be saved. Draw it from the global ones."
            )
    elif carries_draws:
        why = (
            "the data keeps global random draws for later batches, as a shuffle buffer or a "
            "prefetching sampler does, and the step drew from the same generator. Give the data a "
            "generator of its own, as an attribute, or a state_dict()"
        )
        if sources.is_prepared(sources.root(data)):  # Only one batch's noise is another.
            arguments.warn(f"This run may not resume bit for bit: {why}.")
        else:
            on_other_data(why)
    return batches


def batch_digest(batch: object, data: object) -> int:
    grouped = sources.batches_per_item(data) > 1 or sources.global_batch_size(data)
    grouped = grouped and isinstance(batch, Iterable)
    return digest([*cast("Iterable[object]", batch)] if grouped else batch)


def _skipping(
    data: Iterable[object],
    at_start: RandomState,
    seen: int,
    strict: bool,
    *,
    other_draws: bool = False,
) -> tuple[Iterator[object], int | None, RandomState]:
    """The rest of the pass, a digest of its first batch, and the random state after that."""
    at_start.restore(generators_of(data))
    batches = iter(data)
    found, first, after_the_first = 0, None, NO_DRAWS
    for found, batch in enumerate(_shown(islice(batches, seen), seen), 1):
        if found == 1:
            first, after_the_first = batch_digest(batch, data), RandomState.capture()
            if other_draws:
                seed_globals(_UNLIKELY_SEED)
    if found < seen and strict:
        raise ValueError(
            f"The run to resume had taken {seen} batches from its data, but this data has only "
            f"{found}. Pass the same data, or begin anew: without start=, or in a new folder."
        )
    return batches, first, after_the_first


def _shown(batches: Iterator[object], total: int) -> Iterable[object]:
    from tqdm.auto import tqdm

    if not total or ranks.world()[0]:
        return batches
    live = is_live(sys.stderr)
    title, pause = "Finding the place in the data", 0.1 if live else 10
    return tqdm(batches, title, total, leave=not live, mininterval=pause, delay=SECONDS_UNSHOWN)


def first_batch_again(data: Iterable[object], at_start: RandomState) -> int | None:
    """The digest of a pass's first batch, where loading it again leaves the data as it was."""
    inner = sources.root(data)
    plain = isinstance(inner, DataLoader) and not is_stateful(inner)
    in_torchs_order = plain and not _may_carry_draws(data)
    harmless = in_torchs_order or isinstance(inner, (bases.Seekable, *sources.FIXED))
    if not harmless or why_inexact(data):
        return None
    at_start.restore(generators_of(data))
    digests = [batch_digest(batch, data) for batch in islice(data, 1)]
    sources.drop_workers(data)
    return digests[0] if digests else None


def _has_torchs_order(data: object) -> bool:
    """torch's own samplers draw the whole order at the start of a pass."""
    inner = sources.root(data)
    if not isinstance(inner, DataLoader) or isinstance(inner.dataset, IterableDataset):
        return False
    return all(map(sources.is_torchs, sources.samplers_of(inner)))


def _may_carry_draws(data: object) -> bool:
    """Whether it can be read again, and a batch may depend on what was drawn for earlier ones."""
    if sources.is_prepared(sources.root(data)):
        return True
    return not (_has_torchs_order(data) or sources.is_one_shot(data))


def _digests_of_the_next(batches: Iterator[object], data: object, state: RandomState) -> list[int]:
    state.restore()
    return [batch_digest(batch, data) for batch in islice(batches, _TRIAL_BATCHES)]
