"""All that a run's handlers have folded, opened and published."""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from fnloop._language.state_view import Journal, StateView
from fnloop._torch.scalars import Number, Whole, leaves

_SMALL: Final = 64


class Entry(NamedTuple):
    """A final value in the history."""

    value: Number
    iteration: int
    epoch: int


class RunState:
    """The run's changing state, with an immutable `ledger` of it for moments to keep."""

    def __init__(
        self, finals: Mapping[str, object], history: Mapping[str, Iterable[Entry]]
    ) -> None:
        self.live: dict[object, object] = dict(finals.items())
        self.ledger: StateView = self.live.copy()
        self.history = {name: list(entries) for name, entries in history.items()}

    def put(self, key: object, value: object) -> None:
        self.live[key] = value
        # Copying a small dict is cheaper than a journal, and quicker to read.
        if len(self.live) < _SMALL:
            self.ledger = self.live.copy()
            return
        journal = Journal(self.ledger, {}, []) if isinstance(self.ledger, dict) else self.ledger[0]
        _, places, values = journal
        if key in places:
            self.ledger = self.live.copy()
        else:
            places[key] = len(values)
            values.append(value)
            self.ledger = (journal, len(values))

    def drop(self, keys: Iterable[object]) -> None:
        for key in keys:
            self.live.pop(key, None)
        self.ledger = self.live.copy()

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
