"""The probe of rows, or of a matrix with labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._logging.records import Notice, Record, Table
from fnloop.probes._media import converting
from fnloop.probes._values import OutputProbe

M = TypeVar("M", bound=Moment)


def table(
    tag: str,
    fn: Callable[[M], object],
    *,
    columns: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
) -> OutputProbe[M]:
    """The table `fn(moment)`. For `None` nothing is logged.

    Args:
        tag: Its name.
        fn: Gives a list of dicts, a dict of lists, a list of rows, a 2-D tensor or array, or a
            pandas `DataFrame`. Cells are numbers or plain text.
        columns: The names for rows that have none. The default is `labels`, or else numbers.
        labels: The rows' names, such as a confusion matrix's classes.

    Example:
        >>> table = probes.table("samples", lambda m: [{"prompt": "2 + 2", "answer": "4"}])
        >>> result = fl.Loop(abs).run([1], fl.log(Events.COMPLETED, sinks.Console(), table))
        1  samples
           prompt  answer
           ------  ------
           2 + 2   4
    """
    example = 'probes.table("confusion", lambda m: m.results["val/confusion"], labels=classes)'
    for name, given in {"columns": columns, "labels": labels}.items():
        if isinstance(given, str) or not isinstance(given, Iterable | None):
            raise TypeError(f"{name} must be a list, got {arguments.shown(given)}. As in {example}")

    def convert(value: object) -> list[Record | Notice]:
        header, rows = _rows(value)
        width = len(rows[0]) if rows else len(header or columns or ())
        square = labels if labels is not None and len(labels) == width else None
        header = [
            *next(each for each in (columns, header, square, range(width)) if each is not None)
        ]
        if labels is not None and len(labels) == len(rows):
            header, rows = ["", *header], [[a, *b] for a, b in zip(labels, rows, strict=True)]
        elif labels is not None or any(len(row) != len(header) for row in rows):
            return [
                Notice(
                    f"The table {tag!r} is not logged: its {len(rows)} rows do not fit its "
                    f"{len(header)} columns or its labels. Give each row a cell for each column."
                )
            ]
        return [Table(tag, header, rows)] if rows else []

    return converting(tag, fn, "table", convert)


def _rows(value: Any) -> tuple[list[object] | None, list[list[object]]]:
    if hasattr(value, "itertuples"):
        return [*value.columns], [*map(list, value.itertuples(index=False))]
    if isinstance(value, Mapping):
        return [*value], [*map(list, zip_longest(*map(_cells, value.values())))]
    rows = _cells(value)
    if rows and all(isinstance(row, Mapping) for row in rows):
        header = [*dict.fromkeys(key for row in rows for key in row)]
        return header, [[row.get(key) for key in header] for row in rows]
    return None, [*map(_cells, rows)]


def _cells(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*value] if isinstance(value, Iterable) and not isinstance(value, str) else [value]
