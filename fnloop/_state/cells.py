"""Reading the cells of a frame's column, without pickling the user's objects.

Plain data counts as the frame's own content. Any other object, such as an image or a function, is
known by its identity, and is followed as the item of a list is.
"""

import enum
import io
import pathlib
import pickle
import zlib
from collections.abc import Callable
from datetime import date, timedelta
from typing import Any, Final

import numpy as np
from torch import Tensor

from fnloop._state.libraries import by_class
from fnloop._torch.digests import digest

_KNOWN_BY_HASH: Final = (enum.Enum, pathlib.PurePath, date)
_KNOWN_BY_TEXT: Final = (complex, range, timedelta)
"""A hash is quicker, but these have their numbers' hashes, and -1 has that of -2."""
_SCALARS_OF_PANDAS: Final = {"NAType", "Period", "Interval"}


class Reader(pickle.Pickler):
    """`objects` has what was no plain data, at any depth, in the order that it was found."""

    def __init__(self, cells: list[object], *, checks: bool) -> None:
        """Unless it `checks`, it reads no array, and the checksum means nothing."""
        super().__init__(file := io.BytesIO())
        self._checks = checks
        self.objects: list[object] = []
        self.dump(cells)
        self.checksum = zlib.crc32(file.getvalue())

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        summary = _summary_for(type(value))
        if summary is None or (type(value) is np.ndarray and value.dtype.hasobject):
            self.objects.append(value)
            summary = id
        return tuple, (summary(value),) if self._checks else ()


@by_class
def _summary_for(kind: type) -> Callable[[Any], object] | None:
    """What stands for plain data of this type, within one process."""
    if kind is Tensor:
        return digest
    if kind is np.ndarray or issubclass(kind, np.generic):
        return lambda value: (zlib.crc32(value.tobytes()), value.shape, value.dtype.num)
    if issubclass(kind, _KNOWN_BY_HASH):
        return hash
    is_of_pandas = kind.__module__.startswith("pandas") and kind.__name__ in _SCALARS_OF_PANDAS
    return repr if is_of_pandas or issubclass(kind, _KNOWN_BY_TEXT) else None
