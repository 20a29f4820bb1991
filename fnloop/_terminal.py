"""Where output goes."""

from typing import TextIO


def is_live(stream: TextIO) -> bool:
    """Whether it is a terminal or a notebook, where a bar can redraw itself."""
    return stream.isatty() or type(stream).__module__.startswith("ipykernel")
