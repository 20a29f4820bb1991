"""Giving up on a call to a service that has stopped answering, and on its client at exit.

A call in the main thread stays there, as clients depend on that, and is interrupted by a signal.
Python cannot interrupt any other thread, so there a daemon thread makes the call and is abandoned.
"""

import atexit
import functools
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Final, NamedTuple, TypeVar

from fnloop._process import background, signals

T = TypeVar("T")

VARIABLE: Final = "FNLOOP_TIMEOUT"
SECONDS: Final = 300.0
SECONDS_AFTER_A_SIGNAL: Final = 30.0
SECONDS_TO_CLEAN_UP: Final = 5.0
"""For a service that has been given up already."""
_SECONDS_BETWEEN_PROBES: Final = 5.0
_NOT_CLIENTS: Final = {*sys.stdlib_module_names, "fnloop", "__main__", ""}


def timeout() -> float:
    """How many seconds a service may stay silent."""
    text = os.environ.get(VARIABLE) or str(SECONDS)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"{VARIABLE} is {text!r}. Set it to a positive number of seconds, or to inf.")


class _Interrupted(BaseException):
    """Not an `Exception`, which the clients' retry loops would catch."""


class Deadline:
    """The time limit of one call, counted from the service's last sign of life.

    Args:
        service: Names the store or sink.
        task: What the call does, as in "saving a.pt".
        probe: Returns if the service answers. Another thread calls it while the call lasts.
        seconds: A limit to use in place of `timeout()`, if it is lower.
    """

    def __init__(
        self,
        service: str,
        task: str,
        probe: Callable[[], object] | None = None,
        seconds: float = math.inf,
    ) -> None:
        self._service, self._task, self._probe = service, task, probe
        self._seconds = min(seconds, timeout())
        self._signs_of_life, self._extra = 0, 0.0
        self._done = threading.Event()

    def extend(self, seconds: float = 0.0) -> None:
        """Note a sign of life, and allow so much more silence from now on."""
        self._signs_of_life += 1
        self._extra += seconds

    def call(self, fn: Callable[[], T], *, in_this_thread: bool = False) -> T:
        """What `fn` returns, or `TimeoutError`.

        With `in_this_thread`, there is no limit in a thread that cannot be interrupted.
        """
        if _can_interrupt():
            return self._call_here(fn)
        return fn() if in_this_thread else self._call_in_helper(fn)

    def _call_here(self, fn: Callable[[], T]) -> T:
        assert sys.platform != "win32"
        watchdog = _Watchdog(self._expires, self._done)
        earlier = signal.signal(signal.SIGURG, watchdog.interrupt)
        try:
            try:
                return fn()
            finally:
                self._done.set()
        except _Interrupted as error:
            self._done.set()  # The interruption may have come just before the line above.
            raise self._give_up(f for f, _ in traceback.walk_tb(error.__traceback__)) from None
        finally:
            signal.signal(signal.SIGURG, signal.SIG_DFL if earlier is None else earlier)
            watchdog.thread.join()

    def _call_in_helper(self, fn: Callable[[], T]) -> T:
        # One helper makes all calls for a thread, so that a store's connection can last.
        helper = getattr(_local, "helper", None) or background.Worker("fnloop-store")
        _local.helper = helper
        result = helper.submit(fn)
        result.add_done_callback(lambda _: self._done.set())
        if self._expires():
            del _local.helper
            self._done.set()
            raise self._give_up(stack_of(helper.thread))
        return result.result()

    def _expires(self) -> bool:
        """Wait until the call is done or its time is up."""
        if self._probe:
            pause = min(_SECONDS_BETWEEN_PROBES, self._seconds / 10)
            background.repeat("fnloop-probe", pause, self._look_for_life, self._done)
        return not background.wait(self._done.wait, self._limit, lambda: self._signs_of_life)

    def _limit(self) -> float:
        most = SECONDS_AFTER_A_SIGNAL if signals.pending() else math.inf
        return min(self._seconds, most) + self._extra

    def _look_for_life(self) -> None:
        assert self._probe
        with suppress(Exception):  # An error is no sign of life, and the call reports its own.
            self._probe()
            self.extend()

    def _give_up(self, stack: Iterable[FrameType]) -> TimeoutError:
        give_up(self._service, stack, SECONDS_TO_CLEAN_UP)
        return TimeoutError(
            f"{self._service} gave no answer for {self._limit():.3g} seconds while "
            f"{self._task}. Check that its server is running and can be reached. To wait longer, "
            f"set {VARIABLE} to a number of seconds."
        )


_local: Final = threading.local()


def _can_interrupt() -> bool:
    return sys.platform != "win32" and threading.current_thread() is threading.main_thread()


class _Watchdog:
    """If `wait` returns true, it interrupts the main thread each second until `done` is set."""

    def __init__(self, wait: Callable[[], bool], done: threading.Event) -> None:
        self._wait, self._done = wait, done
        self._expired = False
        self.thread = threading.Thread(target=self._watch, name="fnloop-deadline", daemon=True)
        self.thread.start()

    def _watch(self) -> None:
        assert sys.platform != "win32"
        self._expired = self._wait()
        while self._expired and not self._done.is_set():
            # The system ignores SIGURG by default, and programs seldom have a use for it.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            self._done.wait(1)

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        """The signal's handler."""
        if self._expired and not self._done.is_set():
            raise _Interrupted("fnloop has stopped waiting for a server that does not answer.")


class _Client(NamedTuple):
    packages: set[str]
    seconds: float


given_up: Final[dict[str, _Client]] = {}
"""The services that have not answered since they were given up."""


def stack_of(thread: threading.Thread | None) -> list[FrameType]:
    """Its frames, from the outermost."""
    return _stack(sys._current_frames().get(thread.ident or 0) if thread else None)


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []


def _packages(stack: Iterable[FrameType]) -> list[str]:
    names = (str(frame.f_globals.get("__name__", "")).partition(".")[0] for frame in stack)
    return [name for name in names if name not in _NOT_CLIENTS]


def give_up(service: str, stack: Iterable[FrameType], seconds: float) -> None:
    """Limit the exit handlers of the packages in a stuck call's stack, which would wait too."""
    earlier = given_up[service].packages if service in given_up else set()
    given_up[service] = _Client(earlier | set(_packages(stack)), seconds)
    if sys.platform != "win32":
        begin = _exit_limit()
        # The handler that is registered last runs first.
        atexit.unregister(begin)
        atexit.register(begin)


@functools.cache
def _exit_limit() -> Callable[[], None]:
    """The exit handler that starts the clock. Its thread starts now, as none can start at exit."""
    exiting, never = threading.Event(), threading.Event()

    def wait() -> bool:
        exiting.wait()
        seconds = min((client.seconds for client in given_up.values()), default=math.inf)
        return not background.wait(never.wait, seconds)

    def interrupt(number: int, frame: FrameType | None) -> None:
        # Only the outermost package counts, as a user's handler may call the same libraries.
        outermost = _packages(_stack(frame))[:1]
        if any(client.packages.intersection(outermost) for client in [*given_up.values()]):
            watchdog.interrupt(number, frame)

    def begin() -> None:
        assert sys.platform != "win32"
        signal.signal(signal.SIGURG, interrupt)
        exiting.set()

    watchdog = _Watchdog(wait, never)
    return begin
