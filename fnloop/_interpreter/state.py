"""All that a run's handlers have folded, opened and published."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice, takewhile
from typing import Any, Final, NamedTuple

from fnloop._language.readings import Flatten, NonNumber, Number
from fnloop._language.state_view import Journal, StateView

_SMALL: Final = 64


class HistoryEntry(NamedTuple):
    """A final value in the history."""

    value: Number
    iteration: int
    epoch: int


class Prefix(Sequence[HistoryEntry]):
    """A history as it is now. The list only grows, so a snapshot need not copy it."""

    def __init__(self, entries: list[HistoryEntry]) -> None:
        self._entries, self._length = entries, len(entries)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[HistoryEntry]:
        return islice(self._entries, self._length)

    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        return self._entries[places] if type(places) is int else [self._entries[n] for n in places]


class RunState:
    """The run's changing state, with an immutable `view` of it for moments to keep."""

    def __init__(
        self,
        finals: Mapping[str, object],
        history: Mapping[str, Iterable[HistoryEntry]],
        flatten: Flatten,
    ) -> None:
        self._flatten = flatten
        self.live: dict[object, object] = dict(finals.items())
        """The keys are folds, scopes, and the names of final values."""
        self.view: StateView = self.live.copy()
        self.history = {name: list(entries) for name, entries in history.items()}

    def put(self, key: object, value: object) -> None:
        self.live[key] = value
        # Copying a small dict is cheaper than a journal, and quicker to read.
        if len(self.live) < _SMALL:
            self.view = self.live.copy()
            return
        # A view is then a shared journal of changes, and how many of them it includes.
        journal = Journal(self.view, {}, []) if isinstance(self.view, dict) else self.view[0]
        _, places, values = journal
        if key in places:
            self.view = self.live.copy()
        else:
            places[key] = len(values)
            values.append(value)
            self.view = (journal, len(values))

    def drop(self, keys: Iterable[object]) -> None:
        for key in keys:
            self.live.pop(key, None)
        self.view = self.live.copy()

    def finals(self) -> dict[str, object]:
        return {key: value for key, value in self.live.items() if isinstance(key, str)}

    def publish(
        self, name: str, value: object, iteration: int, epoch: int
    ) -> list[tuple[str, Number]]:
        """Record a final value, and return the numbers that it flattens to."""
        numbers = []
        for flat_name, leaf in self._flatten(name, value):
            self.put(flat_name, leaf)
            if isinstance(leaf, NonNumber) and type(leaf.value) in (list, tuple):
                items = (f"{flat_name}/{index}" for index in count())
                self.drop([*takewhile(self.live.__contains__, items)])  # It may have been longer.
            if not isinstance(leaf, NonNumber):
                self.history.setdefault(flat_name, []).append(HistoryEntry(leaf, iteration, epoch))
                numbers.append((flat_name, leaf))
        return numbers
