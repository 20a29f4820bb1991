"""Resuming with other ranks or other batches than the saved run had."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents import per_rank
from fnloop._checkpoint.format.files import File
from fnloop._data import sources
from fnloop._data.cursor import DataPosition
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.plan import Fold
from fnloop._state.objects.stateful import SHARES
from fnloop._torch import ranks


def has_the_same_updates(ours: Mapping[str, Any], data: object) -> bool:
    """Whether each update has the saved run's samples, whatever the ranks and the batch size."""
    size = sources.global_batch_size(data)
    return size is not None and size == ours["data"].get("global_batch_size")


def in_other_batches(snapshot: Snapshot) -> Snapshot:
    position = cast("DataPosition", snapshot.position)
    return attrs.evolve(snapshot, position=position._replace(first_batch=None))


def on_other_data(snapshot: Snapshot, config: RunConfig) -> Snapshot:
    """The rest of the epoch under way is of unknown length, and the data's state may not fit."""
    position = cast("DataPosition", snapshot.position)
    fits = sources.is_portable(config.data) or sources.varies(config.data)
    return attrs.evolve(
        snapshot,
        clock=snapshot.clock._replace(epoch_length=config.epoch_length),
        position=position._replace(data_state=position.data_state if fits else None, inexact=True),
    )


def on_other_ranks(
    snapshot: Snapshot,
    file: File,
    folds: Sequence[Fold[Any, Any, Any]],
    decoded: Callable[[Mapping[str, Any]], Snapshot],
) -> Snapshot:
    """The first share of the data takes over what all the saved shares had measured."""
    shares, own = per_rank.shares_in(file), ranks.data_share()[0]
    by_share = dict(zip(shares, file.ours["ranks"], strict=True))
    taken = [] if own else [decoded(by_share[share]) for share in sorted(by_share)]
    states, scopes = dict(snapshot.folds), dict(snapshot.scopes)
    for fold in folds:
        if fold.merge and states.get(fold.name, (None, False))[1]:
            found = [each.folds[fold.name][0] for each in taken if fold.name in each.folds]
            states[fold.name] = (fold.merge(found) if found else fold.initial, True)
    for name, state in snapshot.scopes.items():
        if isinstance(state, dict) and SHARES in state:
            scopes[name] = state | {SHARES: [e.scopes[name] for e in taken if name in e.scopes]}
    services = snapshot.services if own < shares[0][1] else {}
    return attrs.evolve(snapshot, folds=states, scopes=scopes, services=services)


def warn(file: File, data: object) -> None:
    shares = per_rank.shares_in(file)
    before, now = len(shares), ranks.world()[1]
    split = f", with the data in {ranks.data_share()[1]} shares and not {shares[0][1]}"
    if has_the_same_updates(file.ours, data):
        samples = "Each update has the same samples as before."
    elif sources.is_portable(data):
        samples = (
            "Updates have other samples, but none is repeated or dropped, unless fewer than one "
            "for each rank are left. fl.loader's global_batch_size keeps the updates too."
        )
    else:
        samples = "In that epoch, samples may be repeated or dropped; fl.loader avoids that."
    if ranks.world()[0] == 0:
        arguments.warn(
            f"The checkpoint is from {before} rank(s), and this run has {now}"
            f"{split * (before == now)}. No longer exact are the random draws, the rounding and "
            f"each rank's own state. {samples} To resume exactly, run on {before} "
            f"rank(s){', split as before' * (before == now)}."
        )
