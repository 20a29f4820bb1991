"""Drawing curves with matplotlib, which is optional."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curve = Sequence[tuple[float, int, int]]
"""Each point's value, iteration and epoch."""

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


def curves(points: Mapping[str, Curve]) -> Figure:
    """One panel for names such as `loss` and `val/loss`, or `recall/0` and `recall/1`."""
    found: dict[str, dict[str, Curve]] = {}
    for name, curve in points.items():
        words = [word for word in name.split("/") if not word.isdigit()] or [name]
        found.setdefault(words[-1], {})[name] = curve
    return panels(found)


def panels(by_title: Mapping[str, Mapping[str, Curve]], *, legends_alike: bool = False) -> Figure:
    """With `legends_alike`, a name has one colour in all panels."""
    columns = min(len(by_title), _COLUMNS)
    rows = -(-len(by_title) // columns)
    figure = new_figure(4 * columns, 3 * rows)
    every_name = [*dict.fromkeys(name for named in by_title.values() for name in named)]
    for number, (title, named) in enumerate(by_title.items(), 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="iteration")
        axes.set_title(title, parse_math=False)
        for name, curve in named.items():
            values, iterations, _ = zip(*curve, strict=True)
            colour = f"C{(every_name if legends_alike else [*named]).index(name)}"
            marker = "." * (len(values) <= _MOST_MARKERS)
            axes.plot(iterations, values, marker=marker, label=name, color=colour)
        for text in axes.legend(axes.lines[:10], [*named][:10]).get_texts():
            text.set_parse_math(False)
    return figure
