"""Work in daemon threads, and the one way to wait for it with a deadline.

An executor's threads would keep the process alive while a server does not answer.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def wait(
    until: Callable[[float], object],
    seconds: float | Callable[[], float],
    progress: Callable[[], object] = lambda: None,
) -> bool:
    """Whether the work ended before it had gone so many seconds without progress.

    Args:
        until: Waits for at most the given time, and says whether the work has ended.
        seconds: The limit, or a function for one that may change.
        progress: Its value changes with each sign of life.
    """
    limit = seconds if callable(seconds) else lambda: seconds
    silent, seen = 0.0, progress()
    # Ticks are counted instead of reading a clock, which runs on while a job is suspended.
    while not until(tick := min(0.5, limit() / 10)):
        before, seen = seen, progress()
        silent = silent + tick if seen == before else 0.0
        if silent >= limit():
            return False
    return True


class Worker:
    """A thread that makes calls in order. It ends once this is dropped and they are done."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread(target=_serve, args=[self._calls], name=name, daemon=True)
        self.thread.start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, fn: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(fn())
            except BaseException as error:
                result.set_exception(error)

        self._calls.put(call)
        return result


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # It may refer to a checkpoint's tensors.


def repeat(
    name: str, seconds: float, fn: Callable[[], object], until: threading.Event
) -> threading.Thread:
    """Start a thread that calls `fn` after each pause, until the event is set."""

    def serve() -> None:
        while not until.wait(seconds):
            fn()

    thread = threading.Thread(target=serve, name=name, daemon=True)
    thread.start()
    return thread
