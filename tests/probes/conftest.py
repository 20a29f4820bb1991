import pytest

import fnloop as fl
from fnloop import Events, sinks


@pytest.fixture
def measured():
    """What probes give at the last of three steps, by tag."""

    def measure(*probes, step=float, plans=(), **keywords):
        memory = sinks.Memory()
        log = fl.log(Events.ITERATION_COMPLETED, memory, *probes, **keywords)
        fl.Loop(step).run([1, 2, 3], *plans, log)
        return {
            record.tag: record[1] if len(record) == 2 else record for _, record in memory.records
        }

    return measure
