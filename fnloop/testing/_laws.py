"""Checking that a user's filter can be trusted like a built-in one."""

import copy
import operator
import pickle
import random
from collections.abc import Callable, Sequence

import fnloop as fl
from fnloop import _arguments as arguments
from fnloop._language.filters import AllOf, AnyOf, Not
from fnloop.testing._strategies import filters, require_hypothesis, tick_at, ticks


def check_filter(candidate: fl.Filter, /, *, examples: int = 100) -> None:
    """Raise `AssertionError`, naming a tick that shows it, unless the filter obeys the laws.

    It must be pure (the same answer for the same tick, in any order), be a value (equal to its
    copies, with the same hash), and combine under `&`, `|` and `~` as sets do.

    Raises:
        AssertionError: A law does not hold.

    Example:
        >>> testing.check_filter(fl.where(lambda tick: tick.count % 7 == 3), examples=10)
    """
    arguments.instance(candidate, fl.Filter, "What is checked", "a filter", "fl.where(predicate)")
    require_hypothesis()
    from hypothesis import HealthCheck, given, settings

    for atom in _atoms(candidate):
        _check_value(atom)
    _check_purity(candidate, [tick_at(count, 50, 8, count, 1) for count in range(1, 1_001)])

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(filters(), ticks())
    def check(other: fl.Filter, tick: fl.Tick) -> None:
        _check_purity(candidate, [tick])
        _check_algebra(candidate, other, tick)

    check()


def _require(holds: bool, message: str) -> None:
    if not holds:  # Not `assert`, which python -O would remove.
        raise AssertionError(message)


def _atoms(candidate: fl.Filter) -> list[fl.Filter]:
    if isinstance(candidate, AllOf | AnyOf):
        return [atom for member in candidate.members for atom in _atoms(member)]
    return _atoms(candidate.inner) if isinstance(candidate, Not) else [candidate]


def _check_value(candidate: fl.Filter) -> None:
    remedy = "Make its class frozen, with @attrs.frozen, and its fields hashable."
    try:
        expected = hash(candidate)
    except TypeError:
        raise AssertionError(f"{candidate!r} is not hashable. {remedy}") from None
    copies = [copy.copy(candidate)]
    # A lambda or local class cannot be pickled, but that does not make a filter unlawful.
    try:
        copies.append(pickle.loads(pickle.dumps(candidate)))
    except (pickle.PicklingError, AttributeError):
        copies.append(copy.deepcopy(candidate))
    if hasattr(candidate, "predicate"):
        del copies[1:]  # Partials and bound methods compare by identity, and may.
    for duplicate in copies:
        same = duplicate == candidate and hash(duplicate) == expected
        _require(same, f"{candidate!r} does not equal its own copy. {remedy}")


def _check_purity(candidate: fl.Filter, sample: Sequence[fl.Tick]) -> None:
    answers = {tick: candidate(tick) for tick in sample}
    for tick in [*reversed(sample), *random.Random(0).sample(sample, len(sample))]:
        answer: object = candidate(tick)
        _require(
            isinstance(answer, bool),
            f"{candidate!r} gave {answer!r}, not a bool, for {tick}. Wrap it in bool().",
        )
        _require(
            answer == answers[tick],
            f"{candidate!r} is not pure: it gave both answers for {tick}. A filter may read only "
            "its tick; keep state in a fold, and read the time from tick.now.",
        )


def _check_algebra(candidate: fl.Filter, other: fl.Filter, tick: fl.Tick) -> None:
    mine, theirs = candidate(tick), other(tick)
    _require(
        (~candidate)(tick) is not mine,
        f"~{candidate!r} is not its opposite at {tick}. Leave the operators of Filter as they are.",
    )
    _require(
        (~~candidate)(tick) is mine,
        f"~~{candidate!r} differs from it at {tick}. Leave the operators of Filter as they are.",
    )
    on_filters: dict[str, Callable[[fl.Filter, fl.Filter], fl.Filter]] = {
        "&": operator.and_,
        "|": operator.or_,
    }
    for symbol, expected in (("&", mine and theirs), ("|", mine or theirs)):
        for left, right in ((candidate, other), (other, candidate)):
            _require(
                on_filters[symbol](left, right)(tick) is expected,
                f"({left!r}) {symbol} ({right!r}) is not {expected} at {tick}. "
                "Leave the operators of Filter as they are.",
            )
