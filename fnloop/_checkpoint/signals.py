"""Putting a signal off until the run is at a boundary."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, ClassVar


class Watch:
    """Notes the first signal, and puts the earlier handlers back so that a second acts at once."""

    current: ClassVar["Watch | None"] = None

    def __init__(self) -> None:
        self.received = 0
        self._wake: Callable[[], None] = lambda: None
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()

    def arm(self, signals: Iterable[int], wake: Callable[[], None]) -> None:
        """Only the main thread gets signals, and only the outermost run that asks."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and Watch.current in (None, self) and not self.received:
            self._wake = wake
            for number in set(signals) - self._earlier.keys():
                Watch.current = self
                self._earlier[number] = signal.signal(number, self._note)

    def disarm(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._wake = lambda: None
        if Watch.current is self:
            Watch.current = None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child, such as a loader's worker, waits for its parent to end it.
            if number == signal.SIGTERM:
                self.disarm()
                signal.raise_signal(number)
            return
        self.received = number
        for each, handler in self._earlier.items():
            default = signal.default_int_handler if each == signal.SIGINT else signal.SIG_DFL
            signal.signal(each, handler if callable(handler) else default)
        self.ignore_dead_workers()
        self._wake()

    def ignore_dead_workers(self) -> None:
        """A signal to the whole group kills them, and torch's handler then raises in the step."""
        if hasattr(signal, "SIGCHLD") and Watch.current is self:
            earlier = signal.signal(signal.SIGCHLD, lambda number, frame: None)
            self._earlier.setdefault(signal.SIGCHLD, earlier)


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
