"""Events that a signal sets off, while the run goes on."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any, Final

from fnloop._checkpoint.specs import specs_in
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Ending
from fnloop._language.events import Event, Trigger
from fnloop._language.moments import Moment
from fnloop._process.signals import require_catchable

_PREFIX: Final = "on_signal "


def on_signal(number: int) -> Trigger[Moment]:
    """Fires on all ranks, at the next boundary after any of them has received the signal.

    The run goes on. For example, with `when=Events.EPOCH_COMPLETED | fl.on_signal(signal.SIGUSR1)`
    a checkpoint or an evaluation can be asked for from outside.

    Raises:
        ValueError: The signal cannot be caught; or in the run, if a checkpoint plan exits on it.

    Example:
        >>> import signal
        >>> saying = fl.on(fl.on_signal(signal.SIGUSR1), lambda m: print("asked at", m.iteration))
        >>> result = fl.Loop(signal.raise_signal).run([signal.SIGUSR1], saying)
        asked at 1
    """
    require_catchable(number, "fl.on_signal(signal.SIGUSR1)")
    return Event[None](_PREFIX + signal.Signals(number).name)


class SignalEvents(Service):
    """It is also a context manager, which keeps the handlers installed across rollbacks."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}
        self._received: set[int] = set()
        self._seen_events = 0

    def open(self, run: Run) -> None:
        self._run, self._seen_events = run, 0
        self.request()

    def request(self) -> int:
        events = self._run.bus.events
        if len(events) != self._seen_events:  # A plan that is attached later may bring one.
            self._seen_events = len(events)
            for name in [each.name for each in events if isinstance(each, Event)]:
                if name.startswith(_PREFIX):
                    self._install(signal.Signals[name.removeprefix(_PREFIX)])
        return sum(1 << number for number in [*self._received])

    def at_boundary(self, request: int, end: Ending | None) -> None:
        for number in range(request.bit_length()):
            if request >> number & 1 and not end:
                self._received.discard(number)
                self._run.bus.emit(on_signal(number), None)

    def _install(self, number: signal.Signals) -> None:
        if any(number in spec.signals for spec in specs_in(self._run.plans.specs)):
            raise ValueError(
                f"{number.name} makes fl.checkpoint save and exit, so on_signal cannot have it. "
                "Use another, such as SIGUSR2."
            )
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("on_signal would never fire here. Run the loop on the main thread.")
        if number not in self._earlier:
            self._earlier[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)
        self._run.bus.interrupt()

    def __enter__(self) -> SignalEvents:
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
