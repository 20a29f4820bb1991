"""pandas' frames and series as plain data. fnloop never imports pandas."""

import pickle
import sys
import zlib
from contextlib import suppress
from typing import Any, Final

import numpy as np

_MOST_OBJECTS: Final = 2**17
_MOST_NUMBERS: Final = 2**23
"""Of a longer column, values at even distances stand for the rest."""


def is_frame_type(kind: type) -> bool:
    pandas = sys.modules.get("pandas")
    return issubclass(kind, tuple(getattr(pandas, name, ()) for name in ("DataFrame", "Series")))


def mark(frame: Any, most_bytes: int) -> object:
    with suppress(Exception):  # A cell may hold anything.
        parts = [frame.index.to_flat_index(), *_columns_of(frame)]
        most = [_MOST_NUMBERS if _is_numeric(each) else _MOST_OBJECTS for each in parts]
        samples = (p.array[:: len(p) // n + 1] for p, n in zip(parts, most, strict=True))
        sums = [zlib.crc32(pickle.dumps(np.array(each))) for each in samples]
        return frame.shape, repr([*frame.axes[-1][: len(parts) - 1]]), sums
    return None


def plain(frame: Any) -> dict[str, Any]:
    return {
        "index": [_plain(frame.index.get_level_values(n)) for n in range(frame.index.nlevels)],
        "levels": [*frame.index.names],
        "names": frame.columns.tolist() if frame.ndim == 2 else None,
        "name": frame.name if frame.ndim == 1 else None,
        "columns": [*map(_plain, _columns_of(frame))],
    }


def built(saved: dict[str, Any]) -> Any:
    pandas = sys.modules["pandas"]
    columns = [*map(_series, saved["columns"])]
    if saved["names"] is None:
        frame = columns[0].rename(saved["name"])
    else:
        frame = pandas.DataFrame(dict(enumerate(columns)), range(len(saved["index"][0][1])))
        frame.columns = pandas.Index(saved["names"])
    index = pandas.MultiIndex.from_arrays([*map(_series, saved["index"])], None, saved["levels"])
    frame.index = index if index.nlevels > 1 else index.get_level_values(0)
    return frame


def refill(frame: Any, saved: dict[str, Any]) -> None:
    """Its constructor is the only public way to replace all of it in place."""
    new = built(saved)
    if new.ndim != frame.ndim:
        raise ValueError(f"it was a {type(new).__name__}")
    type(new).__init__(frame, new)


def _columns_of(frame: Any) -> list[Any]:
    return [column for _, column in frame.items()] if frame.ndim == 2 else [frame]


def _is_numeric(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufc"


def _plain(column: Any) -> tuple[Any, ...]:
    name = str(column.dtype)
    if name == "category":
        own = column.array
        return name, np.array(own.codes), _plain(own.categories), bool(own.ordered)
    if _is_numeric(column):
        return name, np.array(column)
    if name == "object":
        return name, column.tolist()
    # Dates are parsed again from their text.
    values = zip(column.tolist(), column.isna().tolist(), strict=True)
    return name, [None if na else v if isinstance(v, int | float) else str(v) for v, na in values]


def _series(saved: tuple[Any, ...]) -> Any:
    pandas, (name, values, *more) = sys.modules["pandas"], saved
    if name == "category":
        return pandas.Series(pandas.Categorical.from_codes(values, _series(more[0]), more[1]))
    return pandas.Series(values, dtype=name, copy=True)
