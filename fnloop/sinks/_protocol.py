"""The names that all sinks share. They are defined in `_logging`, which imports no sink."""

from fnloop._logging.connection import Connection, connect
from fnloop._logging.sink import Context, Entry, Outcome, Sink, Writer

__all__ = ["Connection", "Context", "Entry", "Outcome", "Sink", "Writer", "connect"]
