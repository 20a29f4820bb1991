"""The metrics and results in one version of the ledger."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, cast

from fnloop._language.moments import Readings
from fnloop._language.plan import Fold
from fnloop._language.state_view import StateView, flattened
from fnloop._torch.scalars import Leaf, Numbers, Whole, leaves


class Reader:
    """Works out a ledger's metrics when they are first asked for, and remembers the latest."""

    __slots__ = ("_all", "_all_of", "_running", "_running_of")

    def __init__(self) -> None:
        self._running_of: StateView | None = None
        self._all_of: StateView | None = None

    def running(self, ledger: StateView) -> Mapping[str, float]:
        """Kept apart from `readings`, as a log may ask on every iteration."""
        if ledger is not self._running_of:
            self._running_of, self._running = ledger, _running(ledger)
        return self._running[0]

    def readings(self, ledger: StateView) -> Readings:
        if ledger is not self._all_of:
            self.running(ledger)
            self._all_of, self._all = ledger, _readings(ledger, self._running[1])
        return self._all


def readings_of(ledger: dict[object, object]) -> Readings:
    return _readings(ledger, running_in(ledger))


def running_in(ledger: dict[object, object]) -> dict[str, Leaf]:
    return _running(ledger)[1]


def _running(ledger: StateView) -> tuple[Mapping[str, float], dict[str, Leaf]]:
    """The running numbers, and all running values."""
    values: dict[str, Any] = {}
    states: dict[object, Any] = flattened(ledger)
    plain = True
    for fold, folded in states.items():
        if type(fold) is Fold and folded[1] and fold.publish is not None:
            value = fold.publish(folded[0])
            if type(value) is float:
                values[fold.name] = value
            else:
                plain = False
                values.update(leaves(fold.name, value))
    return Numbers(values, on_the_host=True) if plain else _numbers(values), values


def _readings(ledger: StateView, running: dict[str, Leaf]) -> Readings:
    final = {key: value for key, value in flattened(ledger).items() if isinstance(key, str)}
    latest = cast("dict[str, Leaf]", final) | running
    whole = {name: leaf.value for name, leaf in latest.items() if isinstance(leaf, Whole)}
    return Readings(_numbers(latest), MappingProxyType(whole))


def _numbers(values: dict[str, Leaf]) -> Numbers:
    return Numbers({name: leaf for name, leaf in values.items() if not isinstance(leaf, Whole)})
