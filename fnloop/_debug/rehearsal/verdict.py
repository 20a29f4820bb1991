"""The result of a rehearsal, in words: what differs, the likely cause and the remedy."""

import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Final, Literal

import attrs

from fnloop._debug.rehearsal.comparing import Mismatch
from fnloop._debug.rehearsal.records import Attempt, Place, Size, Variables
from fnloop._terminal import printable

_KEEP_IT: Final = (
    "Give it the same start in every process, and if it is in unsaved=, take it out. For state "
    "inside a library's native object, list an object with state_dict() and load_state_dict()."
)
_SEED_IT: Final = "Seed whatever is drawn before the run, and sort what comes from a set."
_CAUSES: Final = {
    "batch": (
        "The data gives another batch. It may be split or generated at random, depend on a "
        "variable, or read from an iterator that lasts between epochs.",
        "Seed the split, and sort what comes from a set. Make the data from the epoch, with "
        "set_epoch() or fl.epochwise; or give it state_dict() and load_state_dict().",
    ),
    "random": (
        "A global generator is in another state. Something seeds it or draws from it once in each "
        "process, or depending on a variable that is not saved.",
        f"Seed only before the run. {_KEEP_IT}",
    ),
    "output": (
        "With the same batch and objects, the step gives another output. It depends on "
        "something that is not saved.",
        _KEEP_IT,
    ),
    "metrics": (
        "The training is the same, but this measurement depends on something that is not saved.",
        _KEEP_IT,
    ),
    "variables": (
        "The training is the same so far, but this has another value after a restart.",
        _KEEP_IT,
    ),
    "course": ("A handler decides when to end from something that is not saved.", _KEEP_IT),
    "object": (
        "The step or a handler changes it by something that is not saved, or its "
        "load_state_dict() does not restore it.",
        _KEEP_IT,
    ),
}


@attrs.frozen
class Rehearsal:
    """The result of a rehearsal. Printing it gives the report."""

    status: Literal[0, 1, 3]
    """0 if the script resumes exactly; 1 if not, or if it failed; 3 if two unbroken runs differ."""
    iteration: int | None
    """The first that differs, if one does."""
    report: str = attrs.field(repr=False)

    def __str__(self) -> str:
        return self.report


def describe(place: Place, unbroken: Attempt) -> str:
    """Where a cut or a difference is."""
    own = f"iteration {place.iteration}"
    words = {
        "before the step": f"at the start of {own} (epoch {place.epoch})",
        "after the step": f"after {own} (epoch {place.epoch})",
        "epoch end": f"at the end of epoch {place.epoch} ({own})",
        "run end": f"at the end of the run ({own})",
    }
    return words[place.when] + (f" in run {place.run + 1}" if len(unbroken.runs) > 1 else "")


class Reporter:
    def __init__(self, name: str, size: Size, attempts: Sequence[Attempt]) -> None:
        """The first of the attempts is unbroken, and the last is the one to report on."""
        self._name, self._size, self._attempts = name, size, attempts
        self.ignored: Collection[str] = ()

    def exact(self, cuts: Sequence[Place]) -> Rehearsal:
        first = self._attempts[0]
        steps = sum(place.when == "after the step" for place in first.places())
        ranks = f" on {len(first.points)} ranks" if len(first.points) > 1 else ""
        rows = {
            "Cuts": "; ".join(describe(cut, first) for cut in cuts) + ".",
            "Compared": "Batches, random states, outputs, objects, variables, metrics and "
            f"history, in {steps} iterations{ranks}.",
            "Kernels": "The rehearsal turned on torch's deterministic mode. On a GPU, the real run "
            "needs torch.use_deterministic_algorithms(True) for the same bits.",
        }
        # Such a variable made no difference here, but a longer run may come to depend on it.
        lost = {
            text.partition(" ")[0]: text
            for index, cut in enumerate(cuts, 3)
            for text in self._suspects(0, cut.run, index)[0]
            if " at the cut, " in text and " of length " not in text
        }
        if lost:
            rows["Not restored"] = (
                f"{' '.join([*lost.values()][:4])} That changed nothing in these short runs, but "
                f"may later, as with a best score or a count for early stopping. {_KEEP_IT}"
            )
        return self._result(0, "resumes exactly.", rows)

    def nothing_to_resume(self) -> Rehearsal:
        runs = self._attempts[0].runs.values()
        if not runs:
            remedy = "Pass the arguments with which it trains, after the script's name."
            return self._result(1, "ended without any fnloop run.", {"Remedy": remedy})
        if any(run["saves"] for run in runs):
            remedy = "Pass arguments with which it takes at least two steps."
            return self._result(1, "is too short to be cut.", {"Remedy": remedy})
        remedy = "Add fl.checkpoint(folder, resume=True)."
        headline = "runs to its end, but has no checkpoint plan, so it cannot resume."
        return self._result(1, headline, {"Remedy": remedy})

    def failed(self, since: Place | None) -> Rehearsal:
        first, latest = self._attempts[0], self._attempts[-1]
        reached = [place for place in latest.places() if since is None or place.run >= since.run]
        rows = {"Cut": f"{describe(since, first)}."} if since else {}
        rows["Failed"] = "before its first step."
        if reached:
            iteration, epoch = reached[-1].iteration, reached[-1].epoch
            rows["Failed"] = {
                "before the step": f"in iteration {iteration} (epoch {epoch}).",
                "run end": f"after a run that was shortened to {iteration} iterations.",
            }.get(reached[-1].when, f"after iteration {iteration} (epoch {epoch}).")
        if reached and reached[-1].when == "run end":
            rows["Note"] = (
                "The rehearsal's checkpoints and logs are not where the script expects them. If it "
                "reads them itself, use fl.best_checkpoint, fl.latest_checkpoint or result.history."
            )
        if len(self._attempts) > 1 and not since:
            rows["Cause"] = "Its first run went well, and may have left files that are in the way."
        return self._result(1, "fails when it is resumed." if since else "failed.", rows)

    def not_repeatable(self, found: Mismatch) -> Rehearsal:
        key = (found.rank, found.place.run, "start")
        one, other = (self._attempts[n].variables.get(key, {}) for n in (0, -1))
        names = _differing(one, other)
        rows = {
            "Differs": self._difference(found),
            "Cause": "The script depends on something other than the global seeds: a generator "
            "without a seed, the time, a kernel that is not deterministic, or a file or a global "
            "variable that an earlier run left.",
            "Suspects": (names and f"{_listed(names)} began with other values.") or "",
            "Remedy": "Seed each generator, as in np.random.default_rng(0). Deterministic mode "
            "was on, so on a GPU look for torch's warnings of kernels that lack it, and turn "
            "torch.backends.cudnn.benchmark off.",
        }
        headline = "differs between two unbroken runs, so the rehearsal cannot tell if it resumes."
        return self._result(3, headline, rows, found.place.iteration)

    def inexact(self, found: Mismatch, since: Place) -> Rehearsal:
        kind = found.parts[0].partition("/")[0] if found.parts else "course"
        kind = {"history": "metrics", "status": "course"}.get(kind, kind)
        cause, remedy = _CAUSES.get(kind, _CAUSES["object"])
        lost, drawn = self._suspects(found.rank, since.run)
        if drawn and kind != "batch":
            remedy = f"{_SEED_IT} {remedy}" if lost else _SEED_IT
        rows = {
            "Cut": f"{describe(since, self._attempts[0])}.",
            "Differs": self._difference(found),
            "Cause": cause,
            "Suspects": " ".join([*lost, *drawn][:4]),
            "Remedy": remedy,
        }
        return self._result(1, "does not resume exactly.", rows, found.place.iteration)

    def _suspects(self, rank: int, run: int, index: int = -1) -> tuple[list[str], list[str]]:
        """The variables whose changes the cut lost, and those that a new process sets otherwise."""
        first, second, resumed = (
            self._attempts[n].variables.get((rank, run, "start"), {}) for n in (0, 1, index)
        )
        before = self._attempts[index - 1].variables
        at_the_cut, began = before.get((rank, run, "cut"), {}), before.get((rank, run, "start"), {})
        changed = _differing(began, at_the_cut)
        lost = [name for name in _differing(at_the_cut, resumed) if name in changed]
        # A list is most often only a log.
        lost.sort(key=lambda name: at_the_cut[name][0].startswith("of length"))
        texts = [(name, at_the_cut[name][0], resumed[name][0]) for name in lost]
        harmless = {*_differing(first, second), *changed}  # Such as the time at the start.
        drawn = [name for name in _differing(at_the_cut, resumed) if name not in harmless]
        return [
            f"{name} was {was} at the cut, and is {now} after it."
            if was and now and was != now
            else f"{name} had changed, and was not restored."
            for name, was, now in texts
        ], [f"{name} has a different value after a restart." for name in drawn]

    def _difference(self, found: Mismatch) -> str:
        first = self._attempts[0]
        rank = f" on rank {found.rank}" if len(first.points) > 1 else ""
        if found.parts:
            name, *others = found.parts
            name = f"the {name}" if name in ("batch", "output", "status") else name
            also = f" Then also in {_listed(others)}." if others else ""
            return f"{describe(found.place, first)}{rank}, first in {name}.{also}"
        one, other = (
            describe(each, first) if each else "over" for each in (found.expected, found.actual)
        )
        return f"in its course{rank}: where the first run was {one}, this one was {other}."

    def _result(
        self,
        status: Literal[0, 1, 3],
        headline: str,
        rows: dict[str, str],
        iteration: int | None = None,
    ) -> Rehearsal:
        lines = [f"{self._name} {headline}", ""]
        for label, text in [*rows.items(), *self._notes()]:
            start, rest = f"{label}:".ljust(14), " " * 14
            lines += textwrap.wrap(
                printable(text),
                100,
                initial_indent=start,
                subsequent_indent=rest,
                break_long_words=False,
            )
        failure = self._attempts[-1].failure
        return Rehearsal(
            status, iteration, "\n".join([*lines, *(["", failure] if failure else []), ""])
        )

    def _notes(self) -> Iterator[tuple[str, str]]:
        first = self._attempts[0]
        # Each attempt repeats a warning with its own numbers.
        said = {re.sub(r"\d+", "", w): w for attempt in self._attempts for w in attempt.warnings}
        # A finished run that a cut attempt meets again has only the rehearsal's own limit to show.
        yield from (("Warning", w) for w in said.values() if "has already reached" not in w)
        if not first.failure:
            yield from (("Never fired", name) for name, fired in first.fired.items() if not fired)
        if self.ignored:
            names = sorted({name.replace("history/", "metrics/", 1) for name in self.ignored})
            yield "Not compared", f"{_listed(names)}, which two unbroken runs gave otherwise."
        runs = first.runs.values()
        if any(run["saves"] and not run["resumes"] for run in runs):
            yield "Note", "The script passes resume=False. It was resumed as with resume=True."
        named = {str(run["places"]) for each in self._attempts for run in each.runs.values()}
        if len(named) > len(first.runs):
            yield (
                "Note",
                (
                    "The checkpoints' folder has another name at each start. A real restart "
                    "resumes only if it is given the same one."
                ),
            )
        unsaved = [str(run["run"] + 1) for run in runs if run["trains"] and not run["saves"]]
        if unsaved and any(run["saves"] for run in runs):
            yield "Note", f"A restart repeats run {', '.join(unsaved)}, for lack of a checkpoint."
        if first.ending == "too many runs":
            yield "Note", f"Only the script's first {self._size.runs} runs were rehearsed."


def _differing(one: Variables, other: Variables) -> list[str]:
    return [name for name in one if name in other and one[name][1] != other[name][1]]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
