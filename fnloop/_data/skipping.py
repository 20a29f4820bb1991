"""Leaving batches out. They are numbered from 1 over the whole run, as the data yields them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Final, TypeVar, overload

import attrs

from fnloop import _arguments as arguments
from fnloop._interpreter.clock import RunClock
from fnloop._interpreter.protocols import Coordinator
from fnloop._language.groups import Group
from fnloop._language.plan import Plan, ServiceSpec

B = TypeVar("B")

_END: Final = object()
_MOST_IN_A_ROW: Final = 10_000


@attrs.frozen(eq=False, repr=False)
class SkipSpec(ServiceSpec):
    numbers: frozenset[int]
    ranges: tuple[range, ...] = ()
    where: Callable[[Any], object] | None = None

    def names(self, number: int) -> bool:
        return number in self.numbers or any(number in each for each in self.ranges)

    def holds_for(self, batch: object) -> bool:
        return bool(self.where and any(map(self.where, batch if type(batch) is Group else [batch])))

    def __repr__(self) -> str:
        where = [f"where={arguments.label_of(self.where)}"] if self.where else []
        return (
            f"skip_batches({', '.join([*map(str, [*sorted(self.numbers), *self.ranges]), *where])})"
        )


@overload
def skip_batches(*numbers: int | range) -> Plan[object, object]: ...
@overload
def skip_batches(*numbers: int | range, where: Callable[[B], object]) -> Plan[B, object]: ...
def skip_batches(
    *numbers: int | range, where: Callable[[Any], object] | None = None
) -> Plan[Any, object]:
    """Leave out these batches, and those for which `where(batch)` holds.

    A skipped batch is loaded, but is no iteration: no event fires for it, and no clock, limit or
    metric counts it. All ranks skip together.

    Args:
        numbers: They count from 1 over the whole run, as the data yields its batches, skipped ones
            included. A group is one batch.
        where: For a group, it is asked about each batch, and one is enough.

    Raises:
        ValueError: In the run, if `where` holds for 10,000 batches in a row.

    Example:
        >>> skipping = fl.skip_batches(1, where=lambda batch: batch is None)
        >>> fl.Loop(print).run(["a", "b", None], skipping).skipped
        b
        (1, 3)
    """
    example = "fl.skip_batches(17, range(100, 120), where=lambda batch: batch is None)"
    if where is not None:
        arguments.function(where, "where", ("batch",), example)
    single = [each for each in numbers if not isinstance(each, range)]
    return SkipSpec(
        frozenset(arguments.whole(each, "A batch's number", example) for each in single),
        tuple(each for each in numbers if isinstance(each, range)),
        where,
    )


def without_skipped(
    batches: Iterator[object],
    specs: Sequence[SkipSpec],
    clock: RunClock,
    ranks: Coordinator,
    *,
    in_the_length: bool,
) -> Iterator[object]:
    """`in_the_length` says that the epoch's length counts the batches that are skipped."""
    asks = any(spec.where for spec in specs)

    def is_named(number: int) -> bool:
        return any(spec.names(number) for spec in specs)

    while True:
        batch, number = next(batches, _END), clock.batches + 1
        found, skips = batch is not _END, is_named(number)
        if skips or asks:
            skips = skips or (found and any(spec.holds_for(batch) for spec in specs))
            found, skips = ranks.agree_on_batch(found, skips)
        if not found:
            return
        if not skips:
            yield batch
            continue
        clock.skipped.append(number)
        clock.epoch_skips += in_the_length
        first = number - _MOST_IN_A_ROW + 1
        in_a_row = len(clock.skipped) >= _MOST_IN_A_ROW and clock.skipped[-_MOST_IN_A_ROW] == first
        if in_a_row and not (is_named(first) or is_named(number)):
            raise ValueError(
                f"skip_batches has left out {_MOST_IN_A_ROW:,} batches in a row. Check that where= "
                "is true for the batches to skip, not for those to keep."
            )


def refuse_those_passed(specs: Sequence[SkipSpec], taken: int, skipped: Collection[int]) -> None:
    """A resumed run cannot skip what it has trained on already."""
    named = [each for spec in specs for each in (sorted(spec.numbers), *spec.ranges)]
    passed = (n for each in named for n in each[:taken] if 0 < n <= taken and n not in skipped)
    if (number := next(passed, None)) is not None:
        raise ValueError(
            f"Batch {number} is to be skipped, but the run resumes after it, at batch {taken}. "
            "Leave out that number. Or pass start= an earlier checkpoint, and name a new folder."
        )
