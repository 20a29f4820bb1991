"""pandas' frames, series and other values as plain data. fnloop never imports pandas."""

import sys
import zlib
from typing import Any, Final, NamedTuple

import attrs
import numpy as np

from fnloop._state import cells

_MOST_OBJECTS: Final = 2**17
_MOST_NUMBERS: Final = 2**23
"""Of a longer column, values at even distances stand for the rest."""
_OTHERS: Final = ("Index", "Timestamp", "Timedelta", "Period", "Interval")


def is_frame_type(kind: type) -> bool:
    return issubclass(kind, _classes("DataFrame", "Series"))


def is_a_value(value: object) -> bool:
    """Whether it is anything of pandas' that `plain` takes."""
    if (pandas := sys.modules.get("pandas")) is None:
        return False
    kinds = (_classes("DataFrame", "Series", *_OTHERS), pandas.api.extensions.ExtensionArray)
    return issubclass(type(value), kinds) or value is pandas.NA or value is pandas.NaT


def _classes(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(sys.modules.get("pandas"), name, ()) for name in names)


@attrs.frozen
class _Memory:
    """Where a column's values are. A script may have kept a view of them, from `.values`."""

    address: int
    values: object = attrs.field(eq=False)
    """Holding them keeps the address from being used again."""


class Mark(NamedTuple):
    sums: list[int]
    memory: dict[int, _Memory]


def mark(frame: Any, most_bytes: int) -> Mark:
    parts = [*(axis.to_flat_index() for axis in frame.axes), *_columns_of(frame).values()]
    return Mark([*frame.shape, *map(_checksum, parts)], _memory_of(frame))


def _checksum(column: Any) -> int:
    sample = _sample_of(column)
    begun = zlib.crc32(str(column.dtype).encode())
    if sample.dtype.hasobject:
        return begun ^ cells.Reader(sample.tolist(), checks=True).checksum
    return zlib.crc32(sample.tobytes(), begun)


def _sample_of(column: Any) -> Any:
    most = _MOST_NUMBERS if _is_numeric(column) else _MOST_OBJECTS
    sample = column.array[:: len(column) // most + 1]
    return np.asarray(getattr(sample, "asi8", sample))  # Dates are much quicker as numbers.


def objects_in(frame: Any) -> list[object]:
    """What its cells and labels hold that is no plain data."""
    found: list[object] = []
    levels = (axis.get_level_values(n) for axis in frame.axes for n in range(axis.nlevels))
    for column in (*_columns_of(frame).values(), *levels):
        held = column.array.categories if column.dtype.name == "category" else column
        if held.dtype.name == "object" and (objects := _objects_among(_sample_of(held))):
            found += objects if len(held) < _MOST_OBJECTS else _objects_among(held)
    return found


def _objects_among(values: Any) -> list[object]:
    items = values.tolist()
    is_text = {str, float}.issuperset(map(type, items))  # A missing string is a NaN.
    return [] if is_text else cells.Reader(items, checks=False).objects


def _memory_of(frame: Any) -> dict[int, _Memory]:
    found, again = {}, _columns_of(frame)
    for key, column in _columns_of(frame).items():
        if isinstance(column.dtype, np.dtype):
            found[key] = _Memory((values := np.asarray(column)).ctypes.data, values)
        elif column.array is again[key].array:  # Dates give another array each time.
            found[key] = _Memory(id(column.array), column.array)
    return found


def plain(value: Any, first: Mark | None = None) -> dict[str, Any]:
    """With the mark of its start, it also notes which columns have been replaced since."""
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.Index):
        return {"is": "index", "axes": [_plain_axis(value)], "columns": []}
    if not is_frame_type(type(value)):
        is_an_array = isinstance(value, pandas.api.extensions.ExtensionArray)
        dtype = "Int64" if value is pandas.NA else None
        series = pandas.Series(value if is_an_array else [value], dtype=dtype)
        return {"is": "array" if is_an_array else "scalar", "axes": [], "columns": [_plain(series)]}
    memory = _memory_of(value).items() if first else ()
    return {
        "is": "frame" if value.ndim == 2 else "series",
        "name": None if value.ndim == 2 else value.name,
        "axes": [*map(_plain_axis, value.axes)],
        "columns": [*map(_plain, _columns_of(value).values())],
        "replaced": [key for key, each in memory if first and first.memory.get(key) != each],
    }


def built(saved: dict[str, Any]) -> Any:
    axes, columns = [*map(_axis, saved["axes"])], [*map(_series, saved["columns"])]
    match saved["is"]:
        case "frame":
            frame = sys.modules["pandas"].DataFrame(dict(enumerate(columns)), range(len(axes[0])))
            frame.index, frame.columns = axes
            return frame
        case "series":
            columns[0].index, columns[0].name = axes[0], saved["name"]
            return columns[0]
        case "index":
            return axes[0]
    return columns[0].array if saved["is"] == "array" else columns[0].iloc[0]


def refill(frame: Any, saved: dict[str, Any]) -> None:
    """A column that the run changed in place is written in place, for its views to see."""
    new = built(saved)
    if new.ndim != frame.ndim:
        raise ValueError(f"it was a {type(new).__name__}")
    if new.ndim == 2 and new.columns.is_unique and frame.columns.is_unique:
        for name in frame.columns.difference(new.columns, sort=False):
            del frame[name]
        for name in new.columns.difference(frame.columns, sort=False):
            frame[name] = None
    if not all(a.equals(b) for a, b in zip(frame.axes, new.axes, strict=True)):
        type(new).__init__(frame, new)  # It is the only public way to replace all of it.
        return
    for name, axis in zip(("index", "columns"), new.axes, strict=False):
        setattr(frame, name, axis)
    dtypes = [each.dtype for each in _columns_of(frame).values()]
    for key, column in _columns_of(new).items():
        if key not in saved["replaced"] and column.dtype == dtypes[key]:
            rows = np.arange(len(column))  # With a slice, pandas may replace the column.
            frame.iloc[(rows, key) if frame.ndim == 2 else rows] = column
        elif frame.ndim == 2:
            frame.isetitem(key, column)
        else:
            type(new).__init__(frame, new)


def _columns_of(frame: Any) -> dict[int, Any]:
    return dict(enumerate((each for _, each in frame.items()) if frame.ndim == 2 else [frame]))


def _is_numeric(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufc"


def _plain_axis(axis: Any) -> tuple[Any, ...]:
    if isinstance(axis, _classes("RangeIndex")):
        return range(axis.start, axis.stop, axis.step), [axis.name], None
    levels = [_plain(axis.get_level_values(n)) for n in range(axis.nlevels)]
    return levels, [*axis.names], getattr(axis, "freqstr", None)


def _axis(saved: tuple[Any, ...]) -> Any:
    pandas, (levels, names, frequency) = sys.modules["pandas"], saved
    if isinstance(levels, range):
        return pandas.RangeIndex(levels, name=names[0])
    if len(levels) > 1:
        return pandas.MultiIndex.from_arrays([*map(_series, levels)], names=names)
    values = _series(levels[0])
    axis = pandas.Index(values, values.dtype, name=names[0], tupleize_cols=False)
    if isinstance(axis, pandas.DatetimeIndex | pandas.TimedeltaIndex):
        axis.freq = frequency
    return axis


def _plain(column: Any) -> tuple[Any, ...]:
    name, own = str(column.dtype), column.array
    if name == "category":
        return name, np.array(own.codes), _plain(own.categories), bool(own.ordered)
    if name.startswith("interval"):
        return "interval", _plain(own.left), _plain(own.right), own.closed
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
    if name == "interval":
        ends = (_series(values), _series(more[0]))
        return pandas.Series(pandas.arrays.IntervalArray.from_arrays(*ends, more[1]))
    return pandas.Series(values, dtype=name, copy=True)
