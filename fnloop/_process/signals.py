"""Handlers that note a signal instead of ending the process. A process has one set of them."""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, Final

_MILLISECONDS_FOR_A_READER_TO_DIE: Final = 100

_installed: SignalHandlers | None = None


def require_catchable(number: int, example: str) -> None:
    unusable = {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP", "SIGCHLD")}
    if number not in set(signal.Signals) or number in unusable:
        raise ValueError(
            f"{number!r} is not a signal that a run can wait for. For example: {example}"
        )


def pending() -> SignalHandlers | None:
    """The installed handlers, if they have received a signal that is yet to end the process."""
    return _installed if _installed and _installed.received else None


class SignalHandlers:
    """Notes the first signal. Only a second Ctrl-C acts at once, as a job gets SIGTERM twice."""

    def __init__(self) -> None:
        self.received = 0
        self.all_received: set[int] = set()
        self._notify: Callable[[], None] | None = None
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()

    def install(self, numbers: Iterable[int], notify: Callable[[], None]) -> None:
        """This does nothing outside the main thread, or if an outer run has installed its own."""
        global _installed
        if _on_main_thread() and _installed in (None, self):
            _installed, self._notify = self, notify
            for number in set(numbers) - self._earlier.keys():
                self._earlier[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        global _installed
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._notify = None
        if _installed is self:
            _installed = None

    def ignore_dead_workers(self) -> None:
        """Replace torch's SIGCHLD handler, which would raise in the middle of the step."""
        if hasattr(signal, "SIGCHLD") and _on_main_thread():
            earlier = signal.signal(signal.SIGCHLD, lambda number, frame: None)
            self._earlier.setdefault(signal.SIGCHLD, earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child, such as a loader's worker, waits for its parent to end it.
            if number == signal.SIGTERM:
                self.uninstall()
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            earlier = self._earlier[number]
            signal.signal(number, earlier if callable(earlier) else signal.default_int_handler)
        self.all_received.add(number)
        if self.received:
            return
        self.received = number
        self.ignore_dead_workers()
        _drop_dead_output()
        notice = (
            f"\nfnloop: received {signal.Signals(number).name}. The run saves after this iteration "
            "and exits; a second Ctrl-C stops it at once.\n"
        )
        with suppress(OSError):
            os.write(2, notice.encode())  # The code that was interrupted may be inside sys.stderr.
        if self._notify:
            self._notify()


def submitits() -> dict[int, Callable[[int, None], object]]:
    """The handler with which submitit requeues its job, by its signal, if it has set one."""
    if "submitit" not in sys.modules:
        return {}
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in signal.Signals}
    names = {n: getattr(each, "__name__", None) for n, each in handlers.items()}
    return {n: handlers[n] for n, name in names.items() if name == "checkpoint_and_try_requeue"}


def hang_up() -> list[int]:
    """SIGHUP, if it would end the process. Under `nohup` or with a handler, it would not."""
    number = getattr(signal, "SIGHUP", None)
    return [number] if number and signal.getsignal(number) == signal.SIG_DFL else []


def _drop_dead_output() -> None:
    """With the terminal closed or `tee` killed, the next `print` would raise before the save."""
    if hasattr(select, "poll"):
        streams = select.poll()
        for descriptor in (1, 2):
            streams.register(descriptor, 0)  # It reports only errors and hang-ups.
        for descriptor, _ in streams.poll(_MILLISECONDS_FOR_A_READER_TO_DIE):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
