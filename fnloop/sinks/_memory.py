"""The sink for tests."""

import secrets
from collections.abc import Sequence

import attrs

from fnloop._logging.records import Record, Scalar
from fnloop._logging.sink import Context, Entry, InMemory, Outcome, Writer


@attrs.frozen(eq=False)
class Memory(InMemory):
    """Keeps all that its runs log, at once. Unlike other sinks, each is equal only to itself."""

    records: list[tuple[int, Record]] = attrs.field(init=False, factory=list, repr=False)
    """Steps and records, oldest first."""
    outcomes: list[Outcome] = attrs.field(init=False, factory=list, repr=False)
    """How each run ended."""
    _by_run: dict[str, dict[int, tuple[int, Record]]] = attrs.field(
        init=False, factory=dict, repr=False
    )

    def curve(self, tag: str) -> list[tuple[int, float]]:
        """The steps and values of one scalar."""
        scalars = [(step, record) for step, record in self.records if isinstance(record, Scalar)]
        points = [(step, record.value) for step, record in scalars if record.tag == tag]
        if not points:
            known = [*dict.fromkeys(record.tag for _, record in scalars)]
            raise KeyError(f"No scalar {tag!r} was logged. These were: {known}.")
        return points

    def open(self, context: Context, /) -> Writer["Memory"]:
        return _Keeper(self, context)


class _Keeper:
    direct = True

    def __init__(self, memory: Memory, context: Context) -> None:
        self.client = memory
        self._notes = context.notes
        run = self._notes.setdefault("run", secrets.token_hex(8))
        self._own = memory._by_run.setdefault(run, {})
        """This run's items, by their number in it."""
        self._size = int(self._notes.get("size", 0))
        if again := {id(self._own.pop(n)) for n in [*self._own] if n >= self._size}:
            memory.records[:] = [item for item in memory.records if id(item) not in again]

    def write(self, entries: Sequence[Entry], /) -> None:
        items = [(entry.step, record) for entry in entries for record in entry.records]
        self.client.records.extend(items)
        self._own.update(enumerate(items, self._size))
        self._size += len(items)
        self._notes["size"] = str(self._size)

    def close(self, outcome: Outcome, /) -> None:
        self.client.outcomes.append(outcome)
