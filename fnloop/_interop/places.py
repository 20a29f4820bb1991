"""The one reader: what is at a path or URL, whichever library has written it."""

import os
from pathlib import Path

from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.record import contents
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.stores.protocol import Store
from fnloop._checkpoint.stores.remote import Place, store_to_read
from fnloop._interop import foreign


def run_at(place: Place) -> Store | None:
    """The store of a run; or `None` for a single file, and for another library's folder."""
    text = os.fspath(place) if isinstance(place, str | os.PathLike) else ""
    if "://" in text:
        return None if Path(text).suffix in foreign.SUFFIXES else store_to_read(place)
    if text and not Path(text).expanduser().exists():
        raise FileNotFoundError(f"{text} does not exist. Name a checkpoint file, or its folder.")
    if text and Path(text).expanduser().is_file():
        return None
    store = store_to_read(place)
    is_ours = retention.entries(store) or contents.read(store)
    return None if text and not is_ours and foreign.has_weights(Path(text).expanduser()) else store


def entries_of(store: Store) -> list[retention.Entry]:
    """The latest checkpoints from the newest on, and then the best."""
    return sorted(retention.entries(store), key=lambda e: (e.prefix != retention.LATEST, e.prefix))


def no_checkpoint(store: Store) -> FileNotFoundError:
    return FileNotFoundError(f"{store} holds no checkpoint. Name the folder of fl.checkpoint.")


def read(place: Place, *, weights: bool = True, only_models: bool = False) -> File:
    """A file, another library's folder, or a run's newest intact file with finite weights."""
    if (store := run_at(place)) is None:
        assert isinstance(place, str | os.PathLike)
        return foreign.read(place, weights=weights, only_models=only_models)
    if not (entries := entries_of(store)):
        raise no_checkpoint(store)
    of_one_plan = [entry for entry in entries if entry.prefix == entries[0].prefix]
    return retention.first_intact(store, of_one_plan, weights=weights)[1]
