"""A comparison of runs, as a table that fits a terminal and as a picture."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import fnloop as fl
from fnloop import _plots as plots
from fnloop._tables import Table
from fnloop._terminal import printable

_Rows = Sequence[Mapping[str, Any]]

_WIDEST_CELL: Final = 28
_MOST_PANELS: Final = 12


def text(rows: _Rows, width: int) -> str:
    """Columns that do not fit go into further tables, each with the runs' names."""
    columns = [("status", [row["status"] for row in rows])]
    for unit in ("iteration", "epoch"):
        columns.append(
            (unit, [f"{row['progress'][unit]:,}" if row["progress"] else "" for row in rows])
        )
    for key in dict.fromkeys(key for row in rows for key in row["settings"]):
        columns.append((key, [str(row["settings"].get(key, "")) for row in rows]))
    for name in _metrics(rows):
        points = [row["metrics"].get(name, {}) for row in rows]
        for title, end in ((name, "last"), (f"best {name}", "best")):
            if any(each.get(end) for each in points):
                columns.append(
                    (title, [f"{e[end]['value']:.4g}" if e.get(end) else "" for e in points])
                )
    first, *others = (
        [
            _shortened(printable(cell), min(_WIDEST_CELL, (width - 2) // 2))
            for cell in (title, *cells)
        ]
        for title, cells in [("run", _names(rows)), *columns]
    )
    tables = [[first]]
    for column in others:
        if sum(max(map(len, each)) + 2 for each in (*tables[-1], column)) - 2 > width:
            tables.append([first])
        tables[-1].append(column)
    blocks = [
        Table(lines[0], lines[1:]).as_text() for lines in ([*zip(*t, strict=True)] for t in tables)
    ]
    troubled = [
        (n, r)
        for n, r in zip(_names(rows), rows, strict=True)
        if r["status"] in ("failed", "damaged")
    ]
    notes = [printable(f"{name}: {' '.join(row['reason'].split())}") for name, row in troubled]
    return "\n\n".join([*blocks, *["\n".join(_cut(each, width) for each in notes)] * bool(notes)])


def _metrics(rows: _Rows) -> list[str]:
    """Those with a best value come first, and among them the evaluations'."""
    found = {name: bool(each["best"]) for row in rows for name, each in row["metrics"].items()}
    return sorted(found, key=lambda name: (not found[name], "/" not in name))


def _names(rows: _Rows) -> list[str]:
    names = [row["run"].rstrip("/") for row in rows]
    folders = {name.rpartition("/")[0] for name in names}
    return [name.rpartition("/")[2] for name in names] if len(folders) == 1 else names


def _shortened(cell: str, most: int) -> str:
    """Names and paths differ at either end, so the middle goes."""
    return cell if len(cell) <= most else f"{cell[: most // 2 - 1]}..{cell[-(most // 2 - 1) :]}"


def _cut(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width - 3]}..."


def plot(rows: _Rows, places: Sequence[str], path: str) -> None:
    panels: dict[str, dict[str, plots.Curve]] = {name: {} for name in _metrics(rows)[:_MOST_PANELS]}
    for name, row, place in zip(_names(rows), rows, places, strict=True):
        try:
            history = fl.load_result(place).history if row["metrics"] else {}
        except (FileNotFoundError, ValueError):  # Its row says what is wrong.
            continue
        for metric in panels.keys() & history.keys():
            panels[metric][name] = history[metric]
    if not any(panels.values()):
        raise ValueError("None of these runs has saved a metric, so there is nothing to plot.")
    plots.panels({k: v for k, v in panels.items() if v}, legends_alike=True).savefig(path)
