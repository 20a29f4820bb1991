"""Where a run's time goes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Final

from fnloop._language.plan import Resource
from fnloop._language.primitives import Span, observe
from fnloop._tables import Table, Tabular

_OWN_ROWS: Final = ("data", "step", "saving", "other")


class Profile(Tabular):
    """A run's time: waiting for data, the step, each handler by name, saving and the rest."""

    def __init__(self, began: float) -> None:
        self._seconds: dict[str, float] = {"data": 0.0, "step": 0.0}
        self._calls: Counter[str] = Counter()
        self._began = self._ended = began

    def __call__(self, span: Span, /) -> None:
        is_ours = span.kind == span.name or span.name not in _OWN_ROWS
        name = span.name if is_ours else f"{span.name} (handler)"
        self._seconds[name] = self._seconds.get(name, 0.0) + span.seconds
        self._calls[name] += 1
        self._ended = span.clock.seconds + span.seconds

    @property
    def seconds(self) -> Mapping[str, float]:
        """By part, the longest first. With `"other"`, they add up to the run's time."""
        rest = max(self._ended - self._began - sum(self._seconds.values()), 0.0)
        return dict(sorted((self._seconds | {"other": rest}).items(), key=lambda item: -item[1]))

    def _table(self) -> Table:
        total = sum(self.seconds.values()) or 1
        rows = [
            (name, f"{seconds:.3f}", f"{seconds / total:.1%}", str(self._calls[name] or ""))
            for name, seconds in self.seconds.items()
        ]
        return Table(("part", "seconds", "share", "calls"), rows)


def profile() -> Resource[Profile, object]:
    """Time each part of a run. `result.resource` gives the `Profile`, which prints as a table.

    It is the host's time: an accelerator's work counts for whichever part waits for it.

    Returns:
        A plan, which is also the key for `result.resource`.

    Example:
        >>> timing = fl.profile()
        >>> sorted(fl.Loop(abs).run([1], timing).resource(timing).seconds)
        ['data', 'other', 'step']
    """

    return observe(lambda moment: nullcontext(Profile(moment.seconds)), label="profile")
