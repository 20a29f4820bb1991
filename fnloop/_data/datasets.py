"""The `state_dict` of a dataset that sits inside a loader which does not save it."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler

from fnloop._data import bases, sources
from fnloop._state.libraries import is_local
from fnloop._state.objects.stateful import is_stateful


def within(data: object) -> dict[str, Any]:
    """The datasets that the data is or holds, each under its class's name and a number."""
    pieces = [*sources.pieces(data)]
    loaders = [piece for piece in pieces if isinstance(piece, DataLoader)]
    samplers = {id(sampler) for loader in loaders for sampler in sources.samplers_of(loader)}
    found: dict[str, Any] = {}
    for piece in pieces:
        ours = bases.Wrapper | bases.Relay | bases.Ordering
        around = isinstance(piece, DataLoader | Sampler | ours)
        if not around and id(piece) not in samplers:
            found[f"{type(piece).__name__} {len(found)}"] = piece
    return found


def samplers_and_collators(data: object) -> dict[str, Any]:
    """Those that have no state of their own. Another library's collator holds only settings."""
    pieces = [*sources.pieces(data)]
    loaders = [p for p in pieces if isinstance(p, DataLoader) and not is_stateful(p)]
    collators = [
        piece._collate if isinstance(piece, bases.Relay) else getattr(piece, "collate_fn", None)
        for piece in pieces
    ]
    found = [
        *(sampler for loader in loaders for sampler in sources.samplers_of(loader)),
        *(each for each in collators if is_local(type(each).__module__) and not is_stateful(each)),
    ]
    distinct = {id(each): each for each in found}.values()
    return {f"{type(each).__name__} s{n}": each for n, each in enumerate(distinct)}


def is_indexed(dataset: object) -> bool:
    return hasattr(type(dataset), "__getitem__") and not isinstance(dataset, IterableDataset)


def states_of(data: object) -> dict[str, object]:
    states: dict[str, object] = {}
    for key, dataset in with_state(data).items():
        # Some libraries' `state_dict` takes arguments, and so is not the usual protocol.
        with suppress(TypeError, NotImplementedError):
            states[key] = copy.deepcopy(dataset.state_dict())
    return states


def load_states(data: object, states: Mapping[str, object], *, streams: bool = True) -> None:
    """Load states from between two passes; or with `streams=False`, from within a pass."""
    for key, dataset in with_state(data).items() if states else ():
        if key in states and (streams or is_indexed(dataset)):
            dataset.load_state_dict(copy.deepcopy(states[key]))
            # A stream may take the state for the last pass's end, and so give one empty pass.
            if issubclass(type(dataset), IterableDataset) and [*islice(dataset, 1)]:
                dataset.load_state_dict(copy.deepcopy(states[key]))


def with_state(data: object) -> dict[str, Any]:
    """The datasets whose own state the run saves."""
    holder = sources.stateful(data)
    if sources.is_replayed(data) or not isinstance(holder, bases.Seekable | None):
        return {}
    # A Hugging Face stream's state is only its position, which the replay finds.
    found = within(data).items()
    return {key: d for key, d in found if is_stateful(d) and not sources.is_hugging_faces(d)}
