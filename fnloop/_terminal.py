"""Writing to a terminal."""

from typing import TextIO


def is_live(stream: TextIO) -> bool:
    """Whether it is a terminal or a notebook, where a bar can redraw itself."""
    return stream.isatty() or type(stream).__module__.startswith("ipykernel")


def printable(text: str) -> str:
    """A user's text, with its line breaks and escape codes shown and not obeyed."""
    return text if text.isprintable() else repr(text)
