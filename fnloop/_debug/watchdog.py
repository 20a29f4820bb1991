"""Ending a process whose run has hung, so that its launcher can restart it."""

import faulthandler
import os
import threading
from collections.abc import Callable
from typing import Final

import attrs

from fnloop import _arguments as arguments
from fnloop._data.cursor import DataCursor
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.run import Run
from fnloop._language.plan import Plan, ServiceSpec
from fnloop._process import background

STATUS: Final = 124
"""The exit status, which is also that of the `timeout` command."""
_STDERR: Final = 2


@attrs.frozen(eq=False, repr=False)
class WatchdogSpec(ServiceSpec):
    seconds: float

    def __repr__(self) -> str:
        return f"watchdog({self.seconds:g})"


def watchdog(seconds: float) -> Plan[object, object]:
    """End the process if the run makes no progress for this long.

    It first prints where the run is and every thread's stack, and the exit status is 124. An
    iteration of the run or of an evaluation is progress, and so is the time spent on a save.

    Example:
        >>> result = fl.Loop(abs).run([1, 2], fl.watchdog(600))
    """
    return WatchdogSpec(arguments.real(seconds, "seconds", "fl.watchdog(600)", above=0))


class Watchdog(Service):
    """A thread looks at the run's clock now and then, so a step costs nothing more."""

    def __init__(self, cursor: DataCursor, is_saving: Callable[[], bool]) -> None:
        self._cursor, self._is_saving = cursor, is_saving
        self._seconds: float | None = None
        self._thread: threading.Thread | None = None

    def open(self, run: Run) -> None:
        self._run = run
        self.request()

    def request(self) -> int:
        specs = [spec for spec in self._run.plans.specs if isinstance(spec, WatchdogSpec)]
        if (seconds := min((spec.seconds for spec in specs), default=None)) != self._seconds:
            self.close(None)
            self._seconds = seconds
            if seconds is not None:
                self._done = threading.Event()
                self._thread = threading.Thread(
                    target=self._watch, args=(seconds,), name="fnloop-watchdog", daemon=True
                )
                self._thread.start()
        return 0

    def close(self, error: BaseException | None) -> None:
        if self._thread:
            self._done.set()
            self._thread.join()
            self._thread = None
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, seconds: float) -> None:
        def progress() -> object:
            # This thread cannot run while a hung call holds the GIL, but faulthandler's can.
            faulthandler.dump_traceback_later(2 * seconds + 5, exit=True, file=_STDERR)
            places = [(id(each), each.epoch.number, each.batches) for each in self._cursor.clocks()]
            return object() if self._is_saving() else (places, self._cursor.runs)

        if not background.wait(self._done.wait, seconds, progress):
            places = (each.where() for each in self._cursor.clocks())
            self._exit(seconds, ", in an inner run at ".join(places))

    def _exit(self, seconds: float, where: str) -> None:
        info = self._run.clock.epoch.run
        rank = f" on rank {info.rank}" if info.world_size > 1 else ""
        message = f"\nfnloop: no progress for {seconds:g} seconds{rank}, at {where}. Exiting.\n"
        os.write(_STDERR, message.encode())  # The hung thread may hold sys.stderr's lock.
        faulthandler.dump_traceback(_STDERR, all_threads=True)
        os._exit(STATUS)
