"""The contract that every sink keeps, checked by logging to it and reading back."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Final, TypeAlias, TypeVar

import numpy as np
import torch

import fnloop as fl
from fnloop import _arguments as arguments
from fnloop.probes import Histogram, Image, Parameter, Record, Scalar, Text
from fnloop.sinks import Outcome, Sink
from fnloop.testing._laws import _require

S = TypeVar("S", bound=Sink)
Stored: TypeAlias = Sequence[tuple[int, Record]]

_AWKWARD: Final = (
    *("x.y", "x-y", "x y", "x_y", "x/y", "x__y", "x//y", "/x/y", "x/y/", "../x", "x", "x/x"),
    *("lr/0", "lr/group_0", "step", "_step", "global_step", "timestamp", "self", "*", "a@5"),
    *("a%5", "<b>x</b>", "a|b", "a\nb", "損失", "精度", "n" * 300, "n" * 301),
)
_OTHERS: Final[tuple[Record, ...]] = (
    Histogram("spread", (0.0, 1.0, 2.0, 3.0), (3, 1, 4), 1.5, 1.0),
    Text("note", 'A <b>bold</b> *claim*, a | bar and\n"another" line: é'),
    Image("picture", np.full((16, 24, 3), (200, 100, 50), np.uint8)),
    Parameter("depth", 3),
)


def check_sink(
    make: Callable[[str], S],
    read: Callable[[S], Iterable[tuple[int, Record]]],
    *,
    outcome: Callable[[S], Outcome] | None = None,
    kinds: Collection[type[Record]] = (Scalar, Histogram, Text, Image, Parameter),
    repeats: bool = False,
) -> None:
    """Raise `AssertionError` unless the sink stores what is logged, however its run ends.

    Args:
        make: From a name to a sink for an empty place. Each name is used once.
        read: The steps and records that the tracker holds for a sink, under the tracker's tags.
        outcome: How the tracker says that a sink's run ended, if it keeps that.
        kinds: The records that the tracker has a place for. Others must merely do no harm.
        repeats: Allow a second value for a step that is done again after resumption.

    Raises:
        AssertionError: A record is lost, altered or repeated.

    Example:
        >>> kept = {}
        >>> def make(name):
        ...     return kept.setdefault(name, sinks.Memory())
        >>> testing.check_sink(make, lambda sink: sink.records)
    """
    example = "check_sink(lambda name: Csv(tmp_path / name), read_csv)"
    arguments.function(make, "make", ("name",), example)
    arguments.function(read, "read", ("sink",), example)

    def stored(sink: S, ending: Outcome) -> Stored:
        found = ending if outcome is None else outcome(sink)
        _require(found == ending, f"A run that was {ending} is shown as {found}.")
        return list(read(sink))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.LoopWarning)  # A sink may warn of what it lacks.
        sink = make("records")
        _log_everything(sink)
        _check_everything(stored(sink, "finished"), kinds)

        sink = make("failure")
        _run(sink, crash_after=3)
        _check_curve(_curves(stored(sink, "failed"))["loss"], 3, "after an error")

        sink = make("resumption")
        saved = _run(sink, fl.on(fl.Events.ITERATION_COMPLETED(fl.at(4)), lambda _: fl.Suspend()))
        _check_curve(_curves(stored(sink, "interrupted"))["loss"], 4, "after Suspend")
        _run(sink, start=saved, crash_after=6)
        _run(sink, start=saved)
        curve = _curves(stored(sink, "finished"))["loss"]
        _check_curve(sorted(set(curve)) if repeats else curve, 8, "after resumption from step 4")


class _Crash(Exception):
    pass


def _run(
    sink: Sink,
    *plans: fl.Plan[object, object],
    start: fl.Result | None = None,
    crash_after: int | None = None,
) -> fl.Result | None:
    # One tensor, changed in place: a sink must not read it later.
    live = torch.zeros(())

    def step(batch: int) -> None:
        if batch - 1 == crash_after:
            raise _Crash
        live.fill_(batch / 4)

    def loss(moment: fl.Moment) -> list[Record]:
        return [Scalar._make(("loss", live))]

    log: fl.Plan[object, object] = fl.log(fl.Events.ITERATION_COMPLETED, sink, loss)
    with suppress(_Crash):
        return fl.Loop(step).run(range(1, 9), log, *plans, start=start)
    return None


def _log_everything(sink: Sink) -> None:
    def awkward(moment: fl.Moment) -> list[Record]:
        step = moment.iteration
        odd = {1: 0.5, 2: math.nan, 3: math.inf, 4: -math.inf}.get(step, 0.5)
        named = [Scalar(tag, 1000.0 + index) for index, tag in enumerate(_AWKWARD) if step < 3]
        return [Scalar("odd", odd), *named, *(_OTHERS if step == 2 else ())]

    _run(sink, fl.log(fl.Events.ITERATION_COMPLETED, sink, awkward))


def _check_everything(stored: Stored, kinds: Collection[type[Record]]) -> None:
    curves = _curves(stored)
    _check_curve(curves["loss"], 8, "after a whole run")
    for index, tag in enumerate(_AWKWARD):
        own = [(1, 1000.0 + index), (2, 1000.0 + index)]
        _require(own in curves.values(), f"The tag {tag!r:.40} was lost or merged with another.")
    finite = [point for point in curves["odd"] if math.isfinite(point[1])]
    _require(
        finite == [(step, 0.5) for step in (1, 5, 6, 7, 8)],
        f"NaN, inf and -inf at steps 2 to 4 became numbers, or spoilt others: {curves['odd']}.",
    )
    for expected in _OTHERS:
        if type(expected) in kinds:
            found = [(step, record) for step, record in stored if type(record) is type(expected)]
            _require(
                len(found) == 1 and _is_same(expected, *found[0]),
                f"Expected {expected!r:.200} at step 2, but read {found!r:.400}.",
            )


def _is_same(expected: Record, step: int, found: Record) -> bool:
    """As far as trackers keep them: parameters as strings, counts alone, and images as JPEG."""
    match expected, found:
        case Parameter(tag, value), Parameter():
            return (tag, str(value)) == (found.tag, str(found[1]))
        case Histogram(counts=wanted), Histogram(counts=counts):
            return step == 2 and tuple(counts) == wanted
        case Image(_, ours), Image(_, theirs):
            return step == 2 and ours.shape == theirs.shape and np.allclose(ours, theirs, atol=4)
    return step == 2 and expected == found


def _curves(stored: Stored) -> defaultdict[str, list[tuple[int, float]]]:
    curves: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for step, record in stored:
        if isinstance(record, Scalar):
            curves[record.tag].append((step, record.value))
    return curves


def _check_curve(curve: list[tuple[int, float]], last: int, when: str) -> None:
    expected = [(step, step / 4) for step in range(1, last + 1)]
    _require(curve == expected, f"The curve 'loss' {when} should be {expected}, but is {curve}.")
