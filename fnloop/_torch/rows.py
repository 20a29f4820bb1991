"""The rows of a batch or an output: which of its values have an entry for each sample."""

import numbers
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Final, TypeVar, cast

import numpy as np
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._torch.nested import children, tensors_in, walk, with_children
from fnloop._torch.sizes import samples_in

T = TypeVar("T")

_ARRAYS: Final = (Tensor, np.ndarray)
_SINGLE: Final = (str, bytes, numbers.Number, np.generic, type(None))


def is_a_column(value: object, rows: int) -> bool:
    """Whether it has an entry for each sample. A list of such tensors holds fields instead."""
    if isinstance(value, _ARRAYS):
        return value.shape[:1] == (rows,)
    if type(value) not in (list, tuple) or len(items := cast("list[object]", value)) != rows:
        return False
    kinds = {None if isinstance(e, _SINGLE) else (type(e), getattr(e, "ndim", 0)) for e in items}
    are_fields = all(isinstance(each, _ARRAYS) and is_a_column(each, rows) for each in items)
    return len(kinds) <= 1 and not are_fields


def columns_in(item: object, rows: int) -> Iterator[object]:
    if is_a_column(item, rows):
        yield item
    else:
        for child in (children(item) or {}).values():
            yield from columns_in(child, rows)


def chosen_rows(item: Any, rows: int, chosen: slice) -> object:
    if is_a_column(item, rows):
        return item[chosen]
    inside = {key: chosen_rows(each, rows, chosen) for key, each in (children(item) or {}).items()}
    return with_children(item, inside) if inside else item


def rows_of(batch: object) -> int:
    """The number of samples in a batch that can be split."""
    if _is_of_samples(batch):
        return len(cast("list[object]", batch))
    fields = children(batch)
    if (rows := _agreed_rows(batch if fields is None else [*fields.values()])) is None:
        raise _unsplittable(batch)
    return rows


def _is_of_samples(batch: object) -> bool:
    """Whether it is a list of strings, numbers or dicts. Any other list holds a batch's fields."""
    if not isinstance(batch, list):
        return False
    keys = {tuple(each) if isinstance(each, dict) else None for each in batch}
    are_records = len(batch) > 2 and len(keys) == 1 and None not in keys
    return are_records or all(isinstance(each, _SINGLE) for each in batch)


def _agreed_rows(fields: object) -> int | None:
    values = fields if isinstance(fields, list) else [fields]
    lengths = (
        len(cast("list[object]", v)) for v in walk(values) if _has_a_length(v) and v is not values
    )
    candidates = dict.fromkeys([samples_in(values) or 0, *lengths])
    found = (n for n in candidates if any(True for each in values for _ in columns_in(each, n)))
    return next((n for n in found if all(_is_split(each, n) for each in values)), None)


def _has_a_length(value: object) -> bool:
    return bool(value.ndim) if isinstance(value, _ARRAYS) else type(value) in (list, tuple)


def _is_split(value: object, rows: int) -> bool:
    """Whether cutting its columns leaves nothing in it that belongs to other samples."""
    if is_a_column(value, rows) or isinstance(value, _SINGLE):
        return True
    if isinstance(value, _ARRAYS):
        return not value.ndim
    if (inside := children(value)) is None:
        return not tensors_in(value)
    is_plain = type(value) in (list, tuple) and all(isinstance(e, _SINGLE) for e in inside.values())
    return not (is_plain and inside) and all(_is_split(each, rows) for each in inside.values())


def split(batch: T, most: int | None) -> list[tuple[T, int]]:
    """Pieces of at most so many samples, each with its number. They share the tensors' memory."""
    rows = rows_of(batch)
    cuts = [*range(0, rows, most or rows or 1), rows] if rows else [0, 0]
    if len(cuts) > 2 and rows - cuts[-2] == 1 and cuts[1] > 2:
        cuts[-2] -= 1  # Batch norm fails on one sample.
    return [(_piece(batch, rows, slice(a, b)), b - a) for a, b in pairwise(cuts)]


def _piece(batch: Any, rows: int, chosen: slice) -> Any:
    if (fields := children(batch)) is None or _is_of_samples(batch):
        return batch[chosen]
    # Beside a dict for each sample, three images of three channels are no fields.
    lists = [each for each in fields.values() if type(each) in (list, tuple) and len(each) == rows]
    own = {*map(id, lists)} if any(each and isinstance(each[0], dict) for each in lists) else ()
    inside = {
        k: v[chosen] if id(v) in own else chosen_rows(v, rows, chosen) for k, v in fields.items()
    }
    if isinstance(encodings := getattr(batch, "encodings", None), list):  # It is a tokenizer's.
        return type(batch)(inside, encodings[chosen], n_sequences=batch.n_sequences)
    return with_children(batch, inside)


def _unsplittable(batch: object) -> ValueError:
    shapes = [tuple(each.shape) for each in tensors_in(batch)][:6]
    found = f"has tensors of the shapes {shapes}" if shapes else f"is {arguments.shown(batch)}"
    return ValueError(
        f"This {type(batch).__name__} cannot be split into samples: it {found}. fnloop splits "
        "tuples, lists, dicts and dataclasses whose tensors, arrays and lists all have one entry "
        "for each sample along their first dimension. For other batches, load smaller ones and "
        "accumulate those in place of micro_batch=: fl.grouped(loader, n)."
    )
