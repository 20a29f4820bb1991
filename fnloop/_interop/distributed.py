"""A folder of `torch.distributed.checkpoint`, whose own reader would unpickle anything."""

import io
from pathlib import Path
from typing import Any, Final

import torch

from fnloop._checkpoint.format import shards
from fnloop._interop import pickles
from fnloop._torch import compat

INDEX: Final = ".metadata"


def contents_of(folder: Path) -> dict[str, Any]:
    """The whole state, nested as it was saved."""
    index: Any = shards.index_in(folder)
    entries = index.state_dict_metadata.items()
    flat: dict[str, Any] = {
        key: torch.empty(each.size, dtype=each.properties.dtype, device="cpu")
        for key, each in entries
        if hasattr(each, "size")
    }
    shards.fill(folder, flat)
    for key, name, offset, length in compat.stored_parts(index):
        if key not in flat:
            with (folder / Path(name).name).open("rb") as file:
                file.seek(offset)
                flat[key] = pickles.load(io.BytesIO(file.read(length)))
    nested: dict[Any, Any] = {}
    for key, _ in entries:
        *steps, last = (index.planner_data or {}).get(key, [key])
        inner = nested
        for before, step in zip([None, *steps], steps, strict=False):
            # torch has turned the numbers of an optimizer's parameters into text.
            inner = inner.setdefault(
                int(step) if before == "state" and str(step).isdigit() else step, {}
            )
        inner[last] = flat[key]
    return {key: _with_lists(key, value) for key, value in nested.items()}


def _with_lists(key: object, value: Any) -> object:
    if type(value) is not dict:
        return value
    items = {name: _with_lists(name, each) for name, each in value.items()}
    is_a_list = items and key != "state" and [*items] == [*range(len(items))]
    return [*items.values()] if is_a_list else items
