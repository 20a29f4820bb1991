"""Paths, and files that grow by whole batches."""

import io
import os

import numpy as np
from numpy.typing import NDArray

from fnloop import _arguments as arguments


def absolute(path: object, what: str, example: str) -> str:
    """One spelling for each path, so that sinks for the same place are equal."""
    name = arguments.text(os.fspath(path) if isinstance(path, os.PathLike) else path, what, example)
    return name.rstrip("/") if "://" in name else os.path.abspath(os.path.expanduser(name))


class Appender:
    """Unbuffered, so that a forked loader worker holds nothing that it could write again."""

    def __init__(self, path: str) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._file = io.FileIO(path, "a")
        except OSError as error:
            error.add_note("fnloop: give the sink a path that can be written to")
            raise

    def append(self, data: bytes) -> int:
        """Write all or nothing, so that a full disk leaves no torn record. Gives the new size."""
        size = self._file.seek(0, os.SEEK_END)
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(size)
            raise
        return size + len(data)

    def close(self) -> None:
        self._file.close()


def png(pixels: NDArray[np.uint8]) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
