"""Tools for testing your own filters and plans. The strategies and checks need hypothesis."""

from fnloop.testing._laws import check_filter
from fnloop.testing._sink_contract import check_sink
from fnloop.testing._strategies import filters, ticks, triggers
from fnloop.testing._trace import FakeTimer, Firing, Trace, trace

__all__ = [
    "FakeTimer",
    "Firing",
    "Trace",
    "check_filter",
    "check_sink",
    "filters",
    "ticks",
    "trace",
    "triggers",
]
