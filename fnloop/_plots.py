"""Drawing curves with matplotlib, which is optional."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS: Final = 3
_MOST_MARKERS: Final = 30


def new_figure(width: float = 6.4, height: float = 4.8) -> Figure:
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "Plotting needs matplotlib. Install it with: pip install matplotlib"
        ) from None
    return pyplot.figure(figsize=(width, height), layout="constrained")


def curves(points: Mapping[str, Sequence[tuple[float, int, int]]]) -> Figure:
    """One panel for names such as `loss` and `val/loss`, or `recall/0` and `recall/1`."""
    panels: dict[str, list[str]] = {}
    for name in points:
        words = [word for word in name.split("/") if not word.isdigit()] or [name]
        panels.setdefault(words[-1], []).append(name)
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = new_figure(4 * columns, 3 * rows)
    for number, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="iteration")
        axes.set_title(title, parse_math=False)
        for name in names:
            values, iterations, _ = zip(*points[name], strict=True)
            axes.plot(iterations, values, marker="." * (len(values) <= _MOST_MARKERS), label=name)
        for text in axes.legend(axes.lines[:10], names[:10]).get_texts():
            text.set_parse_math(False)
    return figure
