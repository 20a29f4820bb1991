"""A loop's attachments, and the handles that close them."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import attrs

from fnloop._interpreter.config import RunConfig, uncounted
from fnloop._interpreter.plans import ActivePlans
from fnloop._interpreter.result import Result
from fnloop._language.names import Claim, Claims
from fnloop._language.plan import Alone, AnyPlan, active, reads_samples

Check: TypeAlias = Callable[[Sequence[AnyPlan], Callable[[], Iterable[AnyPlan]]], None]
"""Takes the new parts, and a function that gives those which are active already."""


@attrs.frozen(repr=False)
class Handle:
    """One attachment. Close it, or use it as a context manager; dropping it detaches nothing."""

    _attachments: weakref.ref[Attachments]
    _key: int

    @property
    def closed(self) -> bool:
        attachments = self._attachments()
        return attachments is None or self._key not in attachments

    def close(self) -> None:
        """Detach the plan: it never fires again, and its scopes close. Closing twice is fine."""
        attachments = self._attachments()
        if attachments is not None:
            attachments.remove(self._key)

    def remove(self) -> None:
        """The same as `close`, under the name that torch's hook handles use."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Handle, {'closed' if self.closed else 'open'}>"


class Attachments:
    """The attached plans, which are all that changes in a loop. Any thread may call any method."""

    # Keys are unique over all loops, so that handles still compare after their loop is gone.
    _keys = itertools.count()

    def __init__(self, own_plan: AnyPlan) -> None:
        self.unfinished: Result | None = None
        """What the latest run had measured, if it raised."""
        self._lock = threading.RLock()
        self._claims = Claims()
        self._claims.add(own_plan)
        self._open: dict[int, tuple[AnyPlan, list[tuple[Claim, AnyPlan]]]] = {}
        self._plans: ActivePlans | None = None
        self._reference = weakref.ref(self)
        hash(self._reference)  # A dead reference has a hash only if it had one while alive.

    def __contains__(self, key: int) -> bool:
        return key in self._open

    def plans(self) -> list[AnyPlan]:
        with self._lock:
            return [plan for plan, _ in self._open.values()]

    def add(self, plan: AnyPlan, check: Check) -> Handle:
        """If a run is under way, `check` may refuse the plan first."""
        with self._lock:
            if self._plans is not None:
                if any(isinstance(part, Alone) for part in plan.parts):
                    raise RuntimeError(
                        "A plan that runs alone, such as the learning-rate finder, cannot join a "
                        "run under way. Attach it before calling run()."
                    )
                if not self._plans.counts_samples and any(map(reads_samples, plan.parts)):
                    raise uncounted()
                check(plan.parts, self._plans.parts)
            key = next(self._keys)
            self._open[key] = (plan, self._claims.add(plan))
            if self._plans is not None:
                self._plans.admit(key, plan)
        return Handle(self._reference, key)

    def remove(self, key: int) -> None:
        with self._lock:
            if key not in self._open:
                return
            self._claims.release(self._open.pop(key)[1])
            close_now = self._plans.withdraw(key) if self._plans else None
        if close_now is not None:
            close_now.close()  # This is outside the lock, as a scope may wait for another thread.

    def serve(self, plans: ActivePlans, config: RunConfig) -> Callable[[], None]:
        """Pass each change on to one run's active plans, until the returned function is called."""
        with self._lock:
            if self._plans is not None:
                raise RuntimeError(
                    "This loop is already running, and a loop runs once at a time. For an inner "
                    "or parallel run, make another: loop.using(), or fl.Loop(loop.step)."
                )
            taken = self._claims.add(config.extra_plan)
            self._plans = plans
            # The loop's own plan comes first, and the run's last.
            keys = [-1, *self._open, sys.maxsize]
            kept = active([config.own_plan, *self.plans(), config.extra_plan])
            for key, plan in zip(keys, kept, strict=True):
                plans.admit(key, plan)

        # A @contextmanager would assign to the run's error, and so fail on a frozen one.
        def finish() -> None:
            with self._lock:
                self._plans = None
                self._claims.release(taken)

        return finish
