"""The course of a rehearsal: two unbroken attempts, then a chain of cut and resumed ones."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from fnloop._debug.rehearsal import comparing
from fnloop._debug.rehearsal.overlay import Overlay
from fnloop._debug.rehearsal.records import Attempt, Instructions, Place, Size
from fnloop._debug.rehearsal.verdict import Rehearsal, Reporter, describe
from fnloop._process.scratch import TRAINING_BEGAN


def rehearse(
    name: str,
    start: Callable[[Path], Attempt],
    size: Size,
    show: Callable[[str], None],
    expect: Callable[[Sequence[int]], None] = lambda seeds: None,
) -> Rehearsal:
    """`start(folder)` makes one attempt, by the instructions in that folder.

    `expect` is told the seeds of the later attempts, as soon as they are known.
    """
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fnloop-")))
        lineages = stack.enter_context(ExitStack())
        attempts: list[Attempt] = []
        report = Reporter(name, size, attempts)

        def attempt(lineage: str, title: str, instructions: Instructions) -> Attempt:
            show(title)
            folder = root / lineage / str(len(attempts))
            is_new = not folder.parent.exists()
            instructions.write(folder)
            if is_new:
                lineages.close()
                lineages.callback(discard_results, root / lineage)
            attempts.append(start(folder))
            return attempts[-1]

        expect([0, 0])
        first = attempt("first", "Running it unbroken", Instructions(size))
        if first.failure:
            return report.failed(None)
        if not (cuts := [*_cuts(first)]):
            return report.nothing_to_resume()
        starts = {str(number): run["start"] for number, run in first.runs.items()}
        total = len(cuts) + 3
        expect(range(1, len(cuts) + 1))
        second = attempt("second", f"[2/{total}] Again, seeded alike", Instructions(size))
        if second.failure:
            return report.failed(None)
        report.ignored = comparing.varying_measurements(first, second)
        if found := comparing.first_mismatch(first, second, report.ignored):
            return report.not_repeatable(found)

        for number, (since, until) in enumerate(zip([None, *cuts], [*cuts, None], strict=True)):
            course = f"cut {describe(until, first)}" if until else "to the end"
            title = f"[{number + 3}/{total}] {'Resumed, and ' if since else 'Anew, '}{course}"
            instructions = Instructions(size, number, until, starts)
            latest = attempt("cut", title, instructions)
            found = comparing.first_mismatch(first, latest, report.ignored, since, until)
            if latest.failure and (found is None or found.actual is None):
                return report.failed(since)
            if found:
                return report.inexact(found, since) if since else report.not_repeatable(found)
        return report.exact(cuts)


def discard_results(lineage: Path) -> None:
    """What the script wrote before it trained, such as a download, is what a real start writes."""
    began = lineage / TRAINING_BEGAN
    Overlay(lineage).discard_new_files(began.stat().st_ctime if began.exists() else math.inf)


def _cuts(unbroken: Attempt) -> Iterator[Place]:
    """Four in the first run that has a checkpoint plan, and one in each later run that has."""
    runs = [number for number, run in unbroken.runs.items() if run["saves"]]
    runs = [number for number in runs if len(_steps(unbroken, number)) > 1]
    for number in runs:
        places, steps = unbroken.places(number), _steps(unbroken, number)
        first = [place for place in steps if place.epoch == steps[0].epoch]
        later = steps[len(first) :]
        second = [place for place in later if place.epoch == later[0].epoch]
        ends = [place for place in places if place.when == "epoch end"][: bool(later)]
        # The last step of an epoch is avoided, as a cut there would leave none of it.
        pair = (second or first[len(first) // 3 :])[:-1][:3][-2:] or second[:1]
        chosen = {(first[:-1] or first)[:2][-1], *ends, *pair} - {steps[-1]}
        cuts = [place for place in places if place in chosen]
        yield from cuts if number == runs[0] else cuts[-1:]


def _steps(unbroken: Attempt, run: int) -> list[Place]:
    return [place for place in unbroken.places(run) if place.when == "after the step"]
