"""The sink for other programs to read."""

import base64
import json
import math
import os
import secrets
from collections.abc import Sequence
from typing import Final

import attrs

from fnloop._shipped.records import Image, Parameter, Record, Scalar
from fnloop.sinks._files import Appender, absolute, png
from fnloop.sinks._protocol import Context, Entry, Outcome, Writer
from fnloop.sinks._trackers import path_parts

_SIGNATURE: Final = 100
"""The bytes before a saved position, by which the file is known again."""


def _local(path: str | os.PathLike[str]) -> str:
    name = absolute(path, "The path", 'sinks.JsonLines("runs/a/log.jsonl")')
    if "://" in name:
        raise ValueError('JsonLines writes a local file, such as "runs/a/log.jsonl", not a URL.')
    return name


@attrs.frozen
class JsonLines:
    """Appends a line of strict JSON for each record: `run`, `step`, `time`, `kind` and its own."""

    path: str = attrs.field(converter=_local)

    @property
    def place(self) -> tuple[str, ...]:
        return path_parts(self.path)

    def open(self, context: Context, /) -> Writer[str]:
        return _LineWriter(self.path, context)


class _LineWriter:
    def __init__(self, path: str, context: Context) -> None:
        self.client = path
        self._context = context
        self._run = context.notes.setdefault("run", secrets.token_hex(4))
        self._file = Appender(path)
        with open(path, "r+b") as file:
            if context.resumed:
                size, ending = int(context.notes["size"]), bytes.fromhex(context.notes["ending"])
                file.seek(size - len(ending))
                if file.read(len(ending)) == ending:  # Another file's lines are not ours to cut.
                    kept = [line for line in file if not self._comes_again(line)]
                    file.seek(size)
                    file.writelines(kept)
                    file.truncate()
            file.seek(max(file.seek(0, os.SEEK_END) - _SIGNATURE, 0))
            self._ending = file.read()
        torn = self._ending and not self._ending.endswith(b"\n")
        self._append(b"\n" if torn else b"")

    def _comes_again(self, line: bytes) -> bool:
        """Past the saved position lie other runs' lines too, and ours if this sink was behind."""
        if not line.startswith(f'{{"run": "{self._run}"'.encode()):
            return not line.endswith(b"\n")  # Torn by a kill.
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
        self._append("".join(lines).encode())

    def _append(self, data: bytes) -> None:
        size = self._file.append(data)
        self._ending = (self._ending + data[-_SIGNATURE:])[-_SIGNATURE:]
        self._context.notes.update(size=str(size), ending=self._ending.hex())

    def close(self, outcome: Outcome, /) -> None:
        self._file.close()


def _fields(record: Record) -> str:
    """The rest of a line, with its closing brace."""
    if isinstance(record, Scalar) and math.isfinite(record.value):
        return f'"kind": "scalar", "tag": {json.dumps(record.tag)}, "value": {record.value!r}}}'
    fields: dict[str, object] = record._asdict()
    if isinstance(record, Image):
        fields = {"tag": record.tag, "png": base64.b64encode(png(record.pixels)).decode()}
    elif isinstance(record, Scalar | Parameter):
        value = record.value
        if isinstance(value, float) and not math.isfinite(value):
            fields["value"] = json.dumps(value)  # JSON has no NaN, but float() reads this string.
    return json.dumps({"kind": type(record).__name__.lower(), **fields}, allow_nan=False)[1:]
