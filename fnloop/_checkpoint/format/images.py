"""Pillow's images as plain data. fnloop never imports Pillow for them."""

import sys
from typing import Any

import numpy as np


def plain(value: Any) -> tuple[object, ...] | None:
    """It is `None` for anything else, and for an image that is closed or still unread."""
    kind = getattr(sys.modules.get("PIL.Image"), "Image", ())
    if not issubclass(type(value), kind) or getattr(value, "tile", None):
        return None
    try:
        pixels = np.frombuffer(value.tobytes(), np.uint8)
    except ValueError:
        return None
    palette = value.palette and (value.getpalette(value.palette.mode), value.palette.mode)
    return value.mode, value.size, pixels, palette, dict(value.info)


def built(saved: tuple[Any, ...]) -> object:
    mode, size, pixels, palette, info = saved
    image = sys.modules["PIL.Image"].frombytes(mode, size, pixels.tobytes())
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image
