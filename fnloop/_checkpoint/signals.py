"""Delaying a signal until the run is at a boundary, where it can save before it exits."""

from __future__ import annotations

import signal
import time
from typing import Final, Literal

from fnloop._checkpoint.specs import specs_in
from fnloop._data import sources
from fnloop._data.cursor import DataCursor
from fnloop._distributed import collectives
from fnloop._interpreter.protocols import Coordinator, Service
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Ending
from fnloop._language.clock import Status
from fnloop._process.signals import SignalHandlers, hang_up, pending, submitits

_SECONDS_TO_BE_REQUEUED: Final = 20


class SignalService(Service):
    """Suspends the run on a signal, and raises the matching exit once the run has saved.

    It is also a context manager, which keeps the handlers installed until the last write is done,
    and across rollbacks.
    """

    def __init__(self, ranks: Coordinator) -> None:
        self._ranks = ranks
        self._handlers = SignalHandlers()
        self._agreed = 0
        """The signal that any rank has received."""
        self.exit: BaseException | None = None
        """What the run raises for that signal, once it has saved."""
        self._requeuers = submitits()

    def open(self, run: Run) -> None:
        cursor = run.clock.epoch.run.cursor()
        assert isinstance(cursor, DataCursor)
        self._run, self._cursor = run, cursor
        self._follow_plans()

    def request(self) -> int:
        self._follow_plans()
        return self._handlers.received and 1 << self._handlers.received

    def ending(self, request: int, end: Ending | None) -> Ending:
        name = signal.Signals(request.bit_length() - 1).name
        return end or Ending(Status.SUSPENDED, f"received {name}")

    def at_boundary(self, request: int, end: Ending | None) -> None:
        self._agreed = max(request.bit_length() - 1, 0)

    def recover(self, error: Exception) -> Literal["retry", "boundary"] | None:
        """A signal to the whole process group kills a loader's workers, perhaps in mid-fetch."""
        signalled, elsewhere = pending(), isinstance(error, collectives.BatchLostError)
        if not (elsewhere or (signalled and sources.has_workers(self._cursor.data))):
            return None
        self._cursor.forget_iterator()
        is_own = elsewhere or signalled is self._handlers
        if (is_own and self._ranks.give_up_the_batch(elsewhere=elsewhere)) or not signalled:
            return "boundary"
        # An evaluation must finish, or the other ranks have gone on with their batches.
        self._cursor.seek(in_epoch=True)
        signalled.ignore_dead_workers()
        return "retry"

    def finish(self, result: Result) -> None:
        if specs_in(self._run.plans.specs):  # A signal may have come during the last write.
            self._agreed = max(self._agreed, *self._ranks.gather(self._handlers.received))

    def close(self, error: BaseException | None) -> None:
        if error is None and self._agreed:
            sources.drop_workers(self._cursor.data)
            self.exit = _exit_for(self._agreed)
            raise self.exit

    def __enter__(self) -> SignalService:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._handlers.uninstall()
        if error is None or error is self.exit:
            for number in self._requeuers.keys() & {*self._handlers.all_received, self._agreed}:
                self._requeuers[number](number, None)
                # It has returned, so this is not the first task, which an early exit might end.
                time.sleep(_SECONDS_TO_BE_REQUEUED)
        if error is None and self._handlers.received:  # It came while the scopes closed.
            raise _exit_for(self._handlers.received)

    def _follow_plans(self) -> None:
        if self._handlers.received:
            return
        if wanted := [
            number for spec in specs_in(self._run.plans.specs) for number in spec.signals
        ]:
            self._handlers.install([*wanted, *hang_up(), *self._requeuers], self._run.bus.interrupt)
        else:
            self._handlers.uninstall()


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
