"""The metrics and results that a moment shows, worked out only when they are read."""

from collections import defaultdict
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, cast

from fnloop._language.moments import Readings
from fnloop._language.plan import Fold
from fnloop._language.state_view import StateView, flattened


class Pending:
    """A number that stays on its device until somebody reads it."""

    __slots__ = ("held", "to_host")

    def __init__(self, tensor: Any, to_host: Callable[[list[Any]], list[float]]) -> None:
        self.held = tensor
        self.to_host: Callable[[list[Any]], list[float]] | None = to_host
        """Reads several tensors of one device. It is `None` once `held` is a float."""

    def __float__(self) -> float:
        if self.to_host:
            fetch([self])
        return float(self.held)


class NonNumber(NamedTuple):
    """A published value that is not a number, such as a confusion matrix."""

    value: object


Number: TypeAlias = float | Pending
Leaf: TypeAlias = Number | NonNumber
Flatten: TypeAlias = Callable[[str, object], list[tuple[str, Leaf]]]
"""Splits a published value, such as a dict or a tensor, into named leaves."""


def fetch(values: Iterable[object]) -> None:
    """Bring the pending numbers among `values` to the host, in one transfer for each device."""
    groups: defaultdict[tuple[Any, object], list[Pending]] = defaultdict(list)
    for value in values:
        if isinstance(value, Pending) and value.to_host:
            groups[value.to_host, value.held.device].append(value)
    for (to_host, _), waiting in groups.items():
        for value, number in zip(waiting, to_host([each.held for each in waiting]), strict=True):
            value.held, value.to_host = number, None


class Numbers(Mapping[str, float]):
    """Named numbers. Reading one that is on a device fetches all of them together."""

    __slots__ = ("_on_the_host", "_values")

    def __init__(self, values: dict[str, Number], *, on_the_host: bool = False) -> None:
        self._values = values
        self._on_the_host = on_the_host

    def items(self) -> ItemsView[str, float]:
        """Direct where it can be, as a log may ask on every iteration."""
        plain: Mapping[str, Any] = self._values
        return plain.items() if self._on_the_host else super().items()

    def __getitem__(self, name: str) -> float:
        value = self._values.get(name)
        if value is None:
            raise KeyError(f"There is no metric {name!r} at this point. There are: {[*self]}.")
        if isinstance(value, Pending) and value.to_host:
            fetch(self._values.values())
        return float(value)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))


class Reader:
    """Works out a state view's metrics when they are first asked for, and remembers the latest."""

    __slots__ = ("_all", "_all_of", "_flatten", "_running", "_running_of")

    def __init__(self, flatten: Flatten) -> None:
        self._flatten = flatten
        self._running_of: StateView | None = None
        self._all_of: StateView | None = None

    def running(self, view: StateView) -> Mapping[str, float]:
        """The running numbers alone, as a log may ask for them on every iteration."""
        if view is not self._running_of:
            self._running_of, self._running = view, self._published_by_folds(view)
        return self._running[0]

    def readings(self, view: StateView) -> Readings:
        if view is not self._all_of:
            self.running(view)
            final = {key: value for key, value in flattened(view).items() if isinstance(key, str)}
            latest = cast("dict[str, Leaf]", final) | self._running[1]
            others = {k: leaf.value for k, leaf in latest.items() if isinstance(leaf, NonNumber)}
            self._all_of, self._all = view, Readings(_numbers(latest), MappingProxyType(others))
        return self._all

    def _published_by_folds(self, view: StateView) -> tuple[Mapping[str, float], dict[str, Leaf]]:
        """The running numbers, and all running values."""
        values: dict[str, Any] = {}
        states: dict[object, Any] = flattened(view)
        plain = True
        for fold, folded in states.items():
            if type(fold) is Fold and folded[1] and fold.publish is not None:
                value = fold.publish(folded[0])
                if type(value) is float:
                    values[fold.name] = value
                else:
                    plain = False
                    values.update(self._flatten(fold.name, value))
        return Numbers(values, on_the_host=True) if plain else _numbers(values), values


def _numbers(values: dict[str, Leaf]) -> Numbers:
    return Numbers({name: leaf for name, leaf in values.items() if not isinstance(leaf, NonNumber)})
