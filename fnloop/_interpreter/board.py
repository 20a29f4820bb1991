"""All that a run's handlers have folded, opened and published."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, cast

from fnloop._language.ledger import Folded, Ledger, flattened
from fnloop._language.moments import Readings
from fnloop._language.plan import Fold
from fnloop._support.scalars import Leaf, Number, Numbers, Whole, leaves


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
        if key in self._chained:
            self._flatten()
        else:
            self._chained.add(key)
            self.ledger = (key, value, self.ledger)

    def drop(self, key: object) -> None:
        self.live.pop(key, None)
        self._flatten()

    def _flatten(self) -> None:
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

    def __init__(self) -> None:
        self._latest: tuple[Ledger, Readings] | None = None

    def __call__(self, ledger: Ledger) -> Readings:
        latest = self._latest
        if latest is None or latest[0] is not ledger:
            self._latest = latest = (ledger, readings_of(ledger))
        return latest[1]


def readings_of(ledger: Ledger) -> Readings:
    final: dict[str, Leaf] = {}
    running: dict[str, Leaf] = {}
    for key, value in flattened(ledger).items():
        if isinstance(key, str):
            final[key] = cast("Leaf", value)
        elif isinstance(key, Fold) and key.publish is not None:
            state, is_running = cast("Folded", value)
            if is_running:
                running.update(leaves(key.name, key.publish(state)))
    latest = final | running
    whole = {name: leaf.value for name, leaf in latest.items() if isinstance(leaf, Whole)}
    return Readings(_numbers(latest), _numbers(running), MappingProxyType(whole))


def _numbers(values: dict[str, Leaf]) -> Numbers:
    return Numbers({name: leaf for name, leaf in values.items() if not isinstance(leaf, Whole)})
