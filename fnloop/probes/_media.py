"""Probes of whatever a function of the moment gives: text, images, figures and distributions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, Literal, TypeAlias, TypeVar

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._logging.records import Image, Notice, Record, Text
from fnloop.probes._binning import checked_bins, histograms
from fnloop.probes._selection import entire
from fnloop.probes._values import OutputProbe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

M = TypeVar("M", bound=Moment)
T = TypeVar("T")

Array: TypeAlias = Tensor | np.ndarray[tuple[int, ...], np.dtype[np.generic]]


def text(tag: str, source: str | Callable[[M], str | None]) -> OutputProbe[M]:
    """A string, or what a function of the moment gives. For `None` nothing is logged.

    Example:
        >>> probe, memory = probes.text("note", "a baseline"), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['note']
    """
    fn = (lambda moment: source) if isinstance(source, str) else source
    return converting(tag, fn, "text", lambda value: [Text(tag, str(value))])


def histogram(tag: str, fn: Callable[[M], Array | None], *, bins: int = 64) -> OutputProbe[M]:
    """The distribution of the finite values in `fn(moment)`. Others count as `tag/non_finite`.

    Example:
        >>> probe, memory = probes.histogram("a", lambda m: torch.randn(99)), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['a']
    """
    bins = checked_bins(bins)
    return converting(tag, fn, "histogram", lambda value: histograms([(tag, _tensor(value))], bins))


def image(
    tag: str, fn: Callable[[M], Array | None], *, channels: Literal["first", "last"] = "first"
) -> OutputProbe[M]:
    """`fn(moment)`: one image, or a batch of them (4-D) as a grid.

    Floats run from 0 to 1 and integers to 255. There are 1, 3 or 4 channels, or no such dimension.

    Example:
        >>> probe, memory = probes.image("a", lambda m: torch.rand(3, 8, 8)), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['a']
    """
    if channels not in ("first", "last"):
        raise ValueError(f'channels must be "first" or "last", got {arguments.shown(channels)}.')
    return converting(tag, fn, "image", lambda value: _image(tag, _tensor(value), channels))


def figure(tag: str, fn: Callable[[M], Figure | None], *, close: bool = True) -> OutputProbe[M]:
    """The matplotlib figure `fn(moment)`, as an image. With `close`, pyplot then forgets it.

    Example:
        >>> from matplotlib.figure import Figure
        >>> probe, memory = probes.figure("a", lambda m: Figure()), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['a']
    """
    return converting(tag, fn, "figure", lambda value: [_drawn(tag, value, close)])


@attrs.frozen
class _Converted(Generic[M, T]):
    fn: Callable[[M], T | None]
    convert: Callable[[T], Sequence[Record | Notice]]

    def __call__(self, moment: M, /) -> Sequence[Record | Notice]:
        value = self.fn(moment)
        return [] if value is None else self.convert(value)


def converting(
    tag: str,
    fn: Callable[[M], T | None],
    kind: str,
    convert: Callable[[T], Sequence[Record | Notice]],
) -> OutputProbe[M]:
    example = f'probes.{kind}("sample", lambda moment: ...)'
    arguments.text(tag, "The tag", example)
    arguments.function(fn, f"The second argument of probes.{kind}()", ("moment",), example)
    return _Converted(fn, convert)


def _tensor(value: Array) -> Tensor:
    # The array is copied, as torch takes neither read-only arrays nor reversed ones.
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _image(tag: str, given: Tensor, channels: str) -> list[Record | Notice]:
    batch = entire(given)
    if batch.ndim == 2:
        batch = batch[:, :, None]
    elif batch.ndim > 2 and channels == "first":
        batch = batch.movedim(-3, -1)
    if batch.ndim not in (3, 4) or batch.shape[-1] not in (1, 3, 4) or not batch.numel():
        return [
            Notice(
                f"{tag!r} is not logged: a tensor of shape {tuple(given.shape)} is no image with "
                f'its channels {channels}. Give 1, 3 or 4 channels, and check channels="first" or '
                '"last". A batch of grey images needs its channel dimension.'
            )
        ]
    scale = 255 if batch.is_floating_point() or batch.dtype is torch.bool else 1
    levels = (batch.float().cpu() * scale).round().reshape(-1, *batch.shape[-3:])
    shown = levels.nan_to_num(0).clamp(0, 255)
    records: list[Record | Notice] = [Image(tag, _rgb(_grid(shown).numpy()))]
    if not torch.equal(levels, shown):
        limit = 255 // scale
        records.append(Notice(f"The image {tag!r} was clipped. Scale it to between 0 and {limit}."))
    return records


def _grid(batch: Tensor) -> Tensor:
    if len(batch) > 1:  # The padding keeps neighbouring images apart.
        batch = torch.nn.functional.pad(batch, (0, 0, 1, 1, 1, 1))
    count, height, width, depth = batch.shape
    columns = min(count, 8)
    rows = -(-count // columns)
    padded = torch.cat([batch, batch.new_zeros(rows * columns - count, height, width, depth)])
    cells = padded.view(rows, columns, height, width, depth).transpose(1, 2)
    return cells.reshape(rows * height, columns * width, depth)


def _rgb(levels: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Grey is repeated, and what is transparent is laid on white."""
    if levels.shape[-1] == 4:
        opacity = levels[..., 3:] / 255
        levels = np.rint(levels[..., :3] * opacity + 255 * (1 - opacity))
    return np.broadcast_to(levels, (*levels.shape[:2], 3)).astype(np.uint8)


def _drawn(tag: str, drawing: Figure, close: bool) -> Record | Notice:
    if not hasattr(drawing, "set_canvas"):
        kind = type(drawing).__name__
        return Notice(f"{tag!r} is a {kind}, not a matplotlib figure. For axes, use axes.figure.")
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    # savefig is avoided, as ClearML would capture it and log the figure a second time.
    own = drawing.canvas
    render: Callable[[], tuple[bytes, tuple[int, int]]] = FigureCanvasAgg(drawing).print_to_buffer
    try:
        data, (width, height) = render()
    finally:
        drawing.set_canvas(own)
    if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
        pyplot.close(drawing)
    levels = np.frombuffer(data, np.uint8).reshape(height, width, 4)
    return Image(tag, _rgb(levels.astype(np.float32)))
