"""All that a run's handlers have folded, opened and published."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Final, NamedTuple, cast

from fnloop._language.ledger import Ledger, flattened
from fnloop._language.moments import Readings
from fnloop._language.plan import Fold
from fnloop._support.scalars import Leaf, Number, Numbers, Whole, leaves

_SMALL: Final = 64


class Entry(NamedTuple):
    """A final value in the history."""

    value: Number
    iteration: int
    epoch: int


class Board:
    """The run's changing state, with an immutable `ledger` of it for moments to keep."""

    def __init__(
        self, finals: Mapping[str, object], history: Mapping[str, Iterable[Entry]]
    ) -> None:
        self.live: dict[object, object] = dict(finals.items())
        self.ledger: Ledger = self.live.copy()
        self.history = {name: list(entries) for name, entries in history.items()}
        self._chained: set[object] = set()

    def put(self, key: object, value: object) -> None:
        self.live[key] = value
        # Copying a small dict is cheaper than a chain, and quicker to read.
        if len(self.live) < _SMALL:
            self.ledger = self.live.copy()
        elif key in self._chained:
            self.flatten()
        else:
            self._chained.add(key)
            self.ledger = (key, value, self.ledger)

    def drop(self, key: object) -> None:
        self.live.pop(key, None)
        self.flatten()

    def flatten(self) -> None:
        self.ledger = self.live.copy()
        self._chained.clear()

    def finals(self) -> dict[str, object]:
        return {key: value for key, value in self.live.items() if isinstance(key, str)}

    def publish(
        self, name: str, value: object, iteration: int, epoch: int
    ) -> list[tuple[str, Number]]:
        """Record a final value, and return the numbers that it flattens to."""
        numbers = []
        for flat_name, leaf in leaves(name, value):
            self.put(flat_name, leaf)
            if not isinstance(leaf, Whole):
                self.history.setdefault(flat_name, []).append(Entry(leaf, iteration, epoch))
                numbers.append((flat_name, leaf))
        return numbers


class Reader:
    """Works out a ledger's metrics when they are first asked for, and remembers the latest."""

    __slots__ = ("_all", "_all_of", "_running", "_running_of")

    def __init__(self) -> None:
        self._running_of: Ledger | None = None
        self._all_of: Ledger | None = None

    def running(self, ledger: Ledger) -> Mapping[str, float]:
        """Kept apart from `readings`, as a log may ask on every iteration."""
        if ledger is not self._running_of:
            self._running_of, self._running = ledger, _running(ledger)
        return self._running[0]

    def readings(self, ledger: Ledger) -> Readings:
        if ledger is not self._all_of:
            self.running(ledger)
            self._all_of, self._all = ledger, _readings(ledger, self._running[1])
        return self._all


def readings_of(ledger: dict[object, object]) -> Readings:
    return _readings(ledger, running_in(ledger))


def running_in(ledger: dict[object, object]) -> dict[str, Leaf]:
    return _running(ledger)[1]


def _running(ledger: Ledger) -> tuple[Mapping[str, float], dict[str, Leaf]]:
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


def _readings(ledger: Ledger, running: dict[str, Leaf]) -> Readings:
    final = {key: value for key, value in flattened(ledger).items() if isinstance(key, str)}
    latest = cast("dict[str, Leaf]", final) | running
    whole = {name: leaf.value for name, leaf in latest.items() if isinstance(leaf, Whole)}
    return Readings(_numbers(latest), MappingProxyType(whole))


def _numbers(values: dict[str, Leaf]) -> Numbers:
    return Numbers({name: leaf for name, leaf in values.items() if not isinstance(leaf, Whole)})
