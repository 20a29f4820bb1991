"""Finding the first place at which two attempts differ."""

from collections.abc import Collection, Iterator
from itertools import dropwhile, zip_longest
from typing import NamedTuple

from fnloop._debug.rehearsal.records import Attempt, Place

_MEASURED = ("metrics/", "history/", "variables/")
_CAUSES = ("batch", "random/", "output")
_NOT_OBJECTS = (*_CAUSES, "status", *_MEASURED)


class Mismatch(NamedTuple):
    rank: int
    expected: Place | None
    actual: Place | None
    """It is not the expected place if the attempt took another course."""
    parts: list[str]

    @property
    def place(self) -> Place:
        return min(each for each in (self.expected, self.actual) if each)


def first_mismatch(
    reference: Attempt,
    attempt: Attempt,
    ignored: Collection[str] = (),
    since: Place | None = None,
    until: Place | None = None,
) -> Mismatch | None:
    """Compare what the attempt did after resuming from `since`, up to its own cut."""
    firsts = []
    for rank in reference.points:
        for index, found in _mismatches(reference, attempt, rank, since, until):
            parts = [name for name in found.parts if name not in ignored]
            if parts or found.expected != found.actual:
                # The rank with the cause comes first, as the others' weights only follow it.
                causes = [not any(name.startswith(each) for name in parts) for each in _CAUSES]
                firsts.append(((index, *causes, rank), found._replace(parts=parts)))
                break
    return min(firsts)[1] if firsts else None


def varying_measurements(one: Attempt, other: Attempt) -> set[str]:
    """The metrics, and perhaps the output, that differ although all that is trained agrees.

    Such a value is most likely a time. Without objects, the output is all there is to compare.
    """
    found = {
        name
        for rank in one.points
        for _, mismatch in _mismatches(one, other, rank, None, None)
        for name in mismatch.parts
    }
    names = {name for points in one.points.values() for parts in points.values() for name in parts}
    has_objects = any(not name.startswith(_NOT_OBJECTS) for name in names)
    harmless = {n for n in found if n.startswith(_MEASURED) or (n == "output" and has_objects)}
    return harmless if harmless == found else set()


def _mismatches(
    reference: Attempt, attempt: Attempt, rank: int, since: Place | None, until: Place | None
) -> Iterator[tuple[int, Mismatch]]:
    expected, actual = reference.points[rank], attempt.points.get(rank, {})
    ahead = [*dropwhile(lambda place: place != since, expected)][1:] if since else [*expected]
    ahead = ahead[: ahead.index(until) + 1] if until in ahead else ahead
    # A restarted script repeats the earlier runs that have no checkpoint, which may well differ.
    taken = [place for place in actual if since is None or place.run >= since.run]
    for index, (wanted, got) in enumerate(zip_longest(ahead, taken)):
        if wanted != got:
            yield index, Mismatch(rank, wanted, got, [])
            return
        one, other = expected[wanted], actual[got]
        if parts := [name for name in one | other if one.get(name) != other.get(name)]:
            yield index, Mismatch(rank, wanted, got, parts)
