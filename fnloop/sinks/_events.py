"""TensorBoard's event format, encoded directly: protobuf's classes take ten times as long.

The field numbers are those of `event.proto`, `summary.proto` and `tensor.proto`.
"""

import functools
import os
import re
import struct
from collections.abc import Iterable, Mapping
from time import time_ns

from fnloop._logging.records import Histogram, Image, Table, cell_text
from fnloop.sinks._files import png

_PREFIX = "events.out.tfevents."

pack_float = struct.Struct("<f").pack
_pack_start = struct.Struct("<BdB").pack
_pack_checksum = struct.Struct("<I").pack


def _varint(number: int) -> bytes:
    if number < 1 << 14:
        return bytes((number,) if number < 128 else (number & 127 | 128, number >> 7))
    return bytes((number & 127 | 128, number >> 7 & 127 | 128)) + _varint(number >> 14)


def _field(number: int, data: bytes) -> bytes:
    return _field_start(number, len(data)) + data


@functools.lru_cache(maxsize=1024)
def _field_start(number: int, size: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(size)


def _integer(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def _string(number: int, text: str) -> bytes:
    return _field(number, text.encode(errors="backslashreplace"))


def file_name(others: Iterable[str]) -> str:
    """Readers go by name. This one sorts after the others, even if they are from a clock ahead."""
    seconds, fraction = divmod(time_ns(), 10**9)
    return f"{_PREFIX}{max(seconds, latest_second(others) + 1):010}.-{fraction:09}.{os.getpid()}"


def latest_second(names: Iterable[str]) -> int:
    """The latest time that the name of an event file has, or 0."""
    found = (re.match(rf"{re.escape(_PREFIX)}(\d{{10}})\.", name) for name in names)
    return max((int(each[1]) for each in found if each), default=0)


def summary(time: float, step: int, values: bytes) -> bytes:
    return _pack_start(9, time, 16) + _varint(step) + _field_start(5, len(values)) + values


def version(time: float) -> bytes:
    return _pack_start(9, time, 16) + _varint(0) + _string(3, "brain.Event:2")


def restart(time: float, step: int) -> bytes:
    """The marker that hides what was written for this step and later ones."""
    return _pack_start(9, time, 16) + _varint(step) + _field(7, _integer(1, 1))


def scalar_start(tag: str) -> bytes:
    """A scalar's value, all but the four bytes of its number."""
    return _field(1, _string(1, tag) + b"\x15" + bytes(4))[:-4]


def histogram(record: Histogram) -> bytes:
    tag, edges, counts, mean, std = record
    size = sum(counts)
    totals = (edges[0], edges[-1], size, mean * size, (std * std + mean * mean) * size)
    fields = [struct.pack("<Bd", n << 3 | 1, total) for n, total in enumerate(totals, 1)]
    doubles = struct.Struct(f"<{len(counts)}d").pack
    fields += [_field(6, doubles(*edges[1:])), _field(7, doubles(*counts))]
    return _field(1, _string(1, tag) + _field(5, b"".join(fields)))


def image(record: Image) -> bytes:
    shape = b"".join(_integer(n, size) for n, size in enumerate(record.pixels.shape, 1))
    return _field(1, _string(1, record.tag) + _field(4, shape + _field(4, png(record.pixels))))


def text(tag: str, content: str) -> bytes:
    # The page reads Markdown, in which only an indented block is shown as it is.
    return _markdown(tag, "    " + re.sub(r"\r\n?|\n", "\n    ", content))


def table(record: Table) -> bytes:
    def row(cells: Iterable[object]) -> str:
        # A character reference is never read as Markdown or HTML.
        texts = (re.sub(r"[^\w .,]|_", lambda m: f"&#{ord(m[0])};", cell_text(c)) for c in cells)
        return f"| {' | '.join(texts)} |"

    rule = f"|{' --- |' * len(record.columns)}"
    return _markdown(record.tag, "\n".join([row(record.columns), rule, *map(row, record.rows)]))


def _markdown(tag: str, block: str) -> bytes:
    tensor = _integer(1, 7) + _field(2, _field(2, _integer(1, 1))) + _string(8, block)
    plugin = _field(1, _string(1, "text"))
    return _field(1, _string(1, tag) + _field(8, tensor) + _field(9, plugin))


def session(parameters: Mapping[str, object]) -> bytes:
    """A run's row in the HParams table, by `plugin_data.proto` and `struct.proto`."""

    def value_of(value: object) -> bytes:
        if isinstance(value, bool):
            return _integer(4, value)
        is_a_number = isinstance(value, int | float) and abs(value) <= 2**53
        return struct.pack("<Bd", 2 << 3 | 1, value) if is_a_number else _string(3, str(value))

    entries = (_field(1, _string(1, k) + _field(2, value_of(v))) for k, v in parameters.items())
    plugin = _field(1, _string(1, "hparams") + _field(2, _field(3, b"".join(entries))))
    return _field(1, _string(1, "_hparams_/session_start_info") + _field(9, plugin))


def framed(events: Iterable[bytes]) -> bytes:
    """Events as the records of a file: each with its length, and a checksum of both."""
    from google_crc32c import value as crc

    def checksum(data: bytes) -> bytes:
        plain = crc(data)
        return _pack_checksum(((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    headers: dict[int, bytes] = {}
    pieces: list[bytes] = []
    for event in events:
        size = len(event)
        if size not in headers:
            length = size.to_bytes(8, "little")
            headers[size] = length + checksum(length)
        pieces += (headers[size], event, checksum(event))
    return b"".join(pieces)
