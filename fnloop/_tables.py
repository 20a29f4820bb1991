"""Rows of text, shown aligned in a terminal and as HTML in a notebook."""

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fnloop._terminal import printable


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def as_text(self) -> str:
        lines = [[*map(printable, row)] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def as_html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            start = f'<{tag} style="text-align: left">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        # The classes keep a notebook from typesetting text between dollar signs.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"<thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"
        )


def metrics_as_html(
    headline: str,
    last: Mapping[str, float],
    history: Mapping[str, Sequence[tuple[float, int, int]]],
) -> str:
    rows = []
    for name, value in last.items():
        points = [each for each in history.get(name, ()) if each[0] == each[0]]
        ends = [pick(points, key=lambda point: point[0]) for pick in (min, max) if points]
        shown = [f"{each:.6g} at {iteration}" for each, iteration, _ in ends] or ["", ""]
        rows.append([name, f"{value:.6g}", *shown])
    table = Table(["metric", "last", "lowest", "highest"], rows).as_html() if rows else ""
    return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(headline)}</p>{table}'


class Tabular:
    """A value that prints as a table."""

    __slots__ = ()

    def _table(self) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()
