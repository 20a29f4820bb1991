"""Testing your filters, plans and scripts. Strategies and `check_filter` need hypothesis."""

from fnloop._debug.rehearsal.processes import rehearse
from fnloop._debug.rehearsal.verdict import Rehearsal
from fnloop.testing._laws import check_filter
from fnloop.testing._rehearsing import check_resume
from fnloop.testing._sink_contract import check_sink
from fnloop.testing._strategies import filters, ticks, triggers
from fnloop.testing._trace import FakeTimer, Firing, Trace, trace

__all__ = [
    "FakeTimer",
    "Firing",
    "Rehearsal",
    "Trace",
    "check_filter",
    "check_resume",
    "check_sink",
    "filters",
    "rehearse",
    "ticks",
    "trace",
    "triggers",
]
