"""Where a run's time goes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fnloop._language.moments import Moment
from fnloop._language.plan import Resource
from fnloop._language.primitives import Span, observe
from fnloop._tables import Table, Tabular


class Profile(Tabular):
    """The time of one run, split into waiting for data, the step and each handler by name."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {"data": 0.0, "step": 0.0}
        self._calls: Counter[str] = Counter()

    def __call__(self, span: Span, /) -> None:
        ours = span.kind in ("data", "step") or span.name not in ("data", "step")
        name = span.name if ours else f"{span.name} (handler)"
        self._seconds[name] = self._seconds.get(name, 0.0) + span.seconds
        self._calls[name] += 1

    @property
    def seconds(self) -> Mapping[str, float]:
        """By `"data"`, `"step"` and each handler's name, the longest first."""
        return dict(sorted(self._seconds.items(), key=lambda item: -item[1]))

    def _table(self) -> Table:
        total = sum(self._seconds.values()) or 1
        rows = [
            (name, f"{seconds:.3f}", f"{seconds / total:.1%}", str(self._calls[name]))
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
        ['data', 'step']
    """

    @contextmanager
    def opened(moment: Moment) -> Iterator[Profile]:
        yield Profile()

    return observe(opened, label="profile")
