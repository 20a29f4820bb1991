"""The sink for other programs to read."""

import base64
import json
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, Final

import attrs

from fnloop._logging.records import Image, Parameter, Record, Scalar, Table
from fnloop._logging.sink import Context, Entry, Outcome, Readable, Writer
from fnloop.sinks._files import Appender, absolute, png
from fnloop.sinks._trackers import digest, path_parts

_SIGNATURE: Final = 100
"""The bytes before a saved position, by which the file is known again."""


def _local(path: str | os.PathLike[str]) -> str:
    name = absolute(path, "The path", 'sinks.JsonLines("runs/a/log.jsonl")')
    if "://" in name:
        raise ValueError('JsonLines writes a local file, such as "runs/a/log.jsonl", not a URL.')
    return name


@attrs.frozen
class JsonLines(Readable):
    """Appends a line of strict JSON for each record: `run`, `step`, `time`, `kind` and its own."""

    path: str = attrs.field(converter=_local)

    @property
    def place(self) -> tuple[str, ...]:
        return path_parts(self.path)

    def open(self, context: Context, /) -> Writer[str]:
        return _LineWriter(self.path, context)

    def stored(self) -> Iterator[tuple[str, int, float]]:
        with open(self.path, "rb") as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):  # A kill may have cut it short.
                    if (row := json.loads(line))["kind"] == "scalar":
                        yield row["tag"], row["step"], float(row["value"])


class _LineWriter:
    def __init__(self, path: str, context: Context) -> None:
        self.client = path
        self._context = context
        self._run = context.notes.setdefault("run", secrets.token_hex(4))
        self._start = f'{{"run": "{self._run}"'.encode()
        self._count = int(context.notes.get("lines", 0))
        self._file = Appender(path)
        with open(path, "r+b") as file:
            if context.resumed:
                self._cut_back(file)
            file.seek(max(file.seek(0, os.SEEK_END) - _SIGNATURE, 0))
            self._ending = file.read()
        torn = self._ending and not self._ending.endswith(b"\n")
        self._append(b"\n" if torn else b"")

    def _cut_back(self, file: BinaryIO) -> None:
        """Past the saved position lie other runs' lines too, and ours if this sink was behind."""
        self._seek_saved_position(file)
        position, later = file.tell(), file.readlines()
        kept = [line for line in later if not self._comes_again(line)]
        self._count += sum(line.startswith(self._start) for line in kept)
        if len(kept) < len(later):
            file.seek(position)
            file.writelines(kept)
            file.truncate()

    def _seek_saved_position(self, file: BinaryIO) -> None:
        notes = self._context.notes
        ending = bytes.fromhex(notes["ending"])
        file.seek(int(notes["size"]) - len(ending))
        if file.read(len(ending)) == ending:
            return
        # Another run's resumption has moved our lines, or this is another file.
        file.seek(0)
        wanted, self._count = self._count, 0
        while self._count < wanted and (line := file.readline()):
            if line.startswith(self._start):
                if not self._count and digest(line.decode(errors="replace")) != notes.get("first"):
                    file.seek(0)  # All of ours here are from after the save.
                    return
                self._count += 1

    def _comes_again(self, line: bytes) -> bool:
        if not line.startswith(self._start):
            return self._start.startswith(line)  # A kill has cut this line short.
        try:
            row = json.loads(line)
            written = self._context.written
            last = max(written.values()) if row["kind"] == "parameter" else written[row["tag"]]
            return bool(row["step"] > last)
        except (ValueError, LookupError, TypeError):
            return True

    def write(self, entries: Sequence[Entry], /) -> None:
        lines = [
            f'{{"run": "{self._run}", "step": {step}, "time": {time:.3f}, {_fields(record)}\n'
            for step, time, records in entries
            for record in records
        ]
        if lines and not self._count:
            self._context.notes["first"] = digest(lines[0])
        self._append("".join(lines).encode(), len(lines))

    def _append(self, data: bytes, lines: int = 0) -> None:
        size = self._file.append(data)
        self._count += lines
        self._ending = (self._ending + data[-_SIGNATURE:])[-_SIGNATURE:]
        self._context.notes.update(
            size=str(size), ending=self._ending.hex(), lines=str(self._count)
        )

    def close(self, outcome: Outcome, /) -> None:
        self._file.close()


def _fields(record: Record) -> str:
    """The rest of a line, with its closing brace."""
    if isinstance(record, Scalar) and math.isfinite(record.value):
        return f'"kind": "scalar", "tag": {json.dumps(record.tag)}, "value": {record.value!r}}}'
    fields: dict[str, object] = record._asdict()
    if isinstance(record, Image):
        fields = {"tag": record.tag, "png": base64.b64encode(png(record.pixels)).decode()}
    elif isinstance(record, Table):
        rows = [[*map(_strict, row)] for row in record.rows]
        fields = {"tag": record.tag, "columns": record.columns, "rows": rows}
    elif isinstance(record, Scalar | Parameter):
        fields["value"] = _strict(record.value)
    return json.dumps({"kind": type(record).__name__.lower(), **fields}, allow_nan=False)[1:]


def _strict(value: object) -> object:
    """JSON has no NaN, but `float` reads the string that stands for it."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
