"""The probe of the memory in use."""

import sys
from typing import Final

import torch

from fnloop._language.moments import Moment
from fnloop._logging.records import Probe, Record, Scalar

_MEGABYTE: Final = 2**20


def memory() -> Probe[Moment]:
    """This process's memory in MiB, now and at its peak, on the host and on an accelerator in use.

    The tags are `memory/host` and `memory/host_peak`, and the same for `cuda` or another device.
    A loader's workers are other processes, and are not counted.

    Example:
        >>> probe, memory = probes.memory(), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records][:2]
        ['memory/host', 'memory/host_peak']
    """
    return lambda moment: _measured()


def _measured() -> list[Record]:
    import psutil

    info = psutil.Process().memory_info()
    found = {"host": info.rss, "host_peak": max(info.rss, _peak(info))}
    for kind in ("cuda", "xpu"):
        if (device := getattr(torch, kind)).is_initialized():
            found[kind] = device.memory_allocated()
            found[f"{kind}_peak"] = device.max_memory_allocated()
    if torch.mps.is_available():
        found["mps"] = torch.mps.current_allocated_memory()
    return [Scalar(f"memory/{name}", value / _MEGABYTE) for name, value in found.items()]


def _peak(info: object) -> int:
    if sys.platform == "win32":
        return getattr(info, "peak_wset", 0)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
