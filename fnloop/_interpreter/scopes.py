"""The context managers that a run holds open."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from types import TracebackType

import attrs

from fnloop._interpreter.errors import Guarded, note
from fnloop._language.clock import Status
from fnloop._language.moments import Moment
from fnloop._language.plan import Scope


@attrs.define
class _Held:
    guard: Guarded[object]
    value: object
    spec: Scope[object]


class Scopes:
    """Opens each scope for its first user, restores its state, and closes it after its last."""

    def __init__(self, parent: Moment | None, saved: Mapping[str, object]) -> None:
        outer = parent._epoch.run.scopes if parent else None
        self._outermost: Scopes = self
        if isinstance(outer, Scopes) and not outer._outermost._closed:
            self._outermost = outer._outermost
        self._held: dict[Hashable, _Held] = {}
        self._users: Counter[Scope[object]] = Counter()
        self._saved = dict(saved)
        self._closed: bool = False

    def acquire(self, spec: Scope[object], moment: Moment) -> object:
        """The scope's value, opened if this is its first user."""
        owner, key = (self, spec) if spec.key is None else (self._outermost, ("key", spec.key))
        held = owner._held.get(key)
        if held is None:
            try:
                guard = Guarded(spec.factory(moment), spec.label)
                held = owner._held[key] = _Held(guard, guard.__enter__(), spec)
                owner._restore(held)
            except BaseException as error:
                note(error, f"raised while opening {spec.label}, at iteration {moment.iteration}")
                raise
        self._users[spec] += 1
        return held.value

    def _restore(self, held: _Held) -> None:
        load = getattr(held.value, "load_state_dict", None)
        if held.spec.name in self._saved and load:
            # It gets a copy, so that one result can start several runs.
            load(copy.deepcopy(self._saved.pop(held.spec.name)))

    def is_last_user(self, spec: Scope[object]) -> bool:
        return self._users[spec] == 1

    def release(self, spec: Scope[object]) -> None:
        """Close the scope if this was its last user. A keyed one stays until the end."""
        self._users[spec] -= 1
        if not self._users[spec]:
            del self._users[spec]
            self._close(spec, None, None, None)

    def call_on_end(self, status: Status, reason: str) -> None:
        """Call `on_end` of the scopes that close with this run."""
        for held in [*self._held.values()]:
            if held.spec.on_end is not None:
                held.spec.on_end(held.value, status, *[reason] * held.spec.with_reason)

    def states(self) -> dict[str, object]:
        return self._saved | {
            held.spec.name: save()
            for held in self._held.values()
            if held.spec.name and (save := getattr(held.value, "state_dict", None))
        }

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        # The stack is built only now, as it could not forget scopes that closed during the run.
        stack = ExitStack()
        for key in self._held:
            stack.push(partial(self._close, key))
        self._closed = True
        stack.__exit__(kind, error, trace)

    def _close(
        self,
        key: Hashable,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        held = self._held.pop(key, None)
        if held is not None:
            held.guard.__exit__(kind, error, trace)
