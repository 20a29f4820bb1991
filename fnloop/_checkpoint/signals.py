"""Delaying a signal until the run is at a boundary, where it can save before it exits."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, Literal

from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._data import sources
from fnloop._data.cursor import DataCursor
from fnloop._interpreter.protocols import Coordinator, Service
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Ending
from fnloop._language.clock import Status

_handling: SignalService | None = None
"""The service whose handlers are installed. A process has only one handler for each signal."""


class SignalService(Service):
    """Suspends the run on the first signal. The earlier handlers take any second one at once.

    It is also a context manager, which keeps the handlers installed until the last write is done.
    """

    def __init__(self, cursor: DataCursor, ranks: Coordinator) -> None:
        self._cursor, self._ranks = cursor, ranks
        self._run: Run | None = None
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()
        self._received = 0
        self._agreed = 0
        """The signal that any rank has received."""
        self.exit: BaseException | None = None
        """What the run raises for that signal, once it has saved."""

    def open(self, run: Run) -> None:
        self._run = run
        self._follow_plans()

    def request(self) -> int:
        self._follow_plans()
        return self._received and 1 << self._received

    def ending(self, request: int) -> Ending:
        return Ending(Status.SUSPENDED, f"received {signal.Signals(request.bit_length() - 1).name}")

    def at_boundary(self, request: int, end: Ending | None) -> None:
        self._agreed = request.bit_length() - 1

    def recover(self, error: Exception) -> Literal["retry", "boundary"] | None:
        """A signal to the whole process group kills a loader's workers, perhaps in mid-fetch."""
        if not (_handling and _handling._received and sources.has_workers(self._cursor.data)):
            return None
        self._cursor.forget_iterator()
        if _handling is self and not self._ranks.in_lockstep:
            return "boundary"
        # An evaluation must finish, and other ranks wait for this batch.
        self._cursor.seek(in_epoch=True)
        _handling._ignore_dead_workers()
        return "retry"

    def finish(self, result: Result) -> None:
        if self._specs():  # A signal may have come during the last write.
            self._agreed = max(self._agreed, *self._ranks.gather(self._received))

    def close(self, error: BaseException | None) -> None:
        if error is None and self._agreed:
            sources.drop_workers(self._cursor.data)
            self.exit = _exit_for(self._agreed)
            raise self.exit

    def __enter__(self) -> SignalService:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._uninstall()
        self._run = None
        if error is None and self._received:  # It came while the scopes closed.
            raise _exit_for(self._received)

    def _specs(self) -> list[CheckpointSpec]:
        active = self._run.plans.specs if self._run else ()
        return [spec for spec in active if isinstance(spec, CheckpointSpec)]

    def _follow_plans(self) -> None:
        if self._received:
            return
        if wanted := {number for spec in self._specs() for number in spec.signals}:
            self._install(wanted - self._earlier.keys())
        else:
            self._uninstall()

    def _install(self, numbers: Iterable[int]) -> None:
        """Only the main thread gets signals, and only the outermost run that asks for them."""
        global _handling
        if threading.current_thread() is threading.main_thread() and _handling in (None, self):
            for number in numbers:
                _handling = self
                self._earlier[number] = signal.signal(number, self._handle)

    def _uninstall(self) -> None:
        global _handling
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if _handling is self:
            _handling = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child, such as a loader's worker, waits for its parent to end it.
            if number == signal.SIGTERM:
                self._uninstall()
                signal.raise_signal(number)
            return
        self._received = number
        for each, handler in self._earlier.items():
            default = signal.default_int_handler if each == signal.SIGINT else signal.SIG_DFL
            signal.signal(each, handler if callable(handler) else default)
        self._ignore_dead_workers()
        if self._run:
            self._run.bus.interrupt()

    def _ignore_dead_workers(self) -> None:
        """Replace torch's SIGCHLD handler, which would raise in the middle of the step."""
        if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGCHLD, lambda number, frame: None)
            self._earlier.setdefault(signal.SIGCHLD, earlier)


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
