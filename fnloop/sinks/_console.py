"""The sink for people to read."""

import sys
from collections.abc import Sequence
from typing import TextIO

import attrs

from fnloop import _arguments as arguments
from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Table, Text
from fnloop._logging.sink import Context, Entry, Outcome, Writer
from fnloop._terminal import printable


@attrs.frozen
class Console:
    """A line for each record, in columns, above any progress bars. The default is `sys.stdout`."""

    file: TextIO | None = None

    def __attrs_post_init__(self) -> None:
        if self.file is not None and not hasattr(self.file, "write"):
            raise TypeError(
                f"Console takes an open text stream, got {arguments.shown(self.file)}. "
                "For example: sinks.Console(sys.stderr). For a path, use sinks.JsonLines."
            )

    def open(self, context: Context, /) -> Writer[TextIO]:
        return _Printer(self.file or sys.stdout)


class _Printer:
    direct = True  # Its lines then keep their order among the program's own.

    def __init__(self, stream: TextIO) -> None:
        self.client = stream
        self._width = 20

    def write(self, entries: Sequence[Entry], /) -> None:
        from tqdm import tqdm

        rows = [(e.step, printable(r.tag), _shown(r)) for e in entries for r in e.records]
        self._width = max(self._width, *(len(tag) for _, tag, _ in rows))
        lines = "\n".join(f"{step:>8}  {tag:<{self._width}}  {value}" for step, tag, value in rows)
        encoding = getattr(self.client, "encoding", None) or "utf-8"
        tqdm.write(lines.encode(encoding, "backslashreplace").decode(encoding), file=self.client)
        self.client.flush()

    def close(self, outcome: Outcome, /) -> None:
        pass


def _shown(record: Record) -> str:
    match record:
        case Scalar(_, value):
            return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
        case Histogram(_, edges, counts, mean, std):
            spread = f"from {edges[0]:.4g} to {edges[-1]:.4g}, mean {mean:.4g}, std {std:.4g}"
            return f"{sum(counts)} values {spread}"
        case Image(_, pixels):
            return f"an image of {pixels.shape[1]} by {pixels.shape[0]} pixels"
        case Table(_, text):
            return "".join(f"\n{' ' * 10}{line}" for line in text.splitlines())
        case Text(_, text):
            return printable(text)
        case Parameter(_, setting):
            return repr(setting)
