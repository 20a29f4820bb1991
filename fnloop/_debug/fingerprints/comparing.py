"""Where two runs part."""

import os
from pathlib import Path

import attrs

from fnloop._debug.fingerprints import files
from fnloop._debug.fingerprints.parts import Parts


@attrs.frozen
class Difference:
    """The first recorded iteration in which two runs differ."""

    iteration: int
    rank: int
    parts: tuple[str, ...]
    """What differs, such as `"batch"` or `"model/fc.weight"`. Causes come before their effects."""

    def __str__(self) -> str:
        more = f" and {len(self.parts) - 3} more" if len(self.parts) > 3 else ""
        rank = f" on rank {self.rank}" if self.rank else ""
        return f"iteration {self.iteration}{rank}, in {', '.join(self.parts[:3])}{more}"


def first_difference(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Difference | None:
    """Compare the latest runs in two folders of `fingerprint`. It gives `None` if they agree.

    Only the iterations, ranks and objects that both recorded are compared.

    Returns:
        A `Difference`, or `None`.

    Raises:
        FileNotFoundError: A folder has no fingerprints.
        ValueError: The two have no iteration in common.

    Example:
        >>> for name, data in {"a": [1, 2], "b": [1, -2]}.items():
        ...     result = fl.Loop(abs).run(data, fl.fingerprint(name, {}))
        >>> print(fl.first_difference("a", "b"))
        iteration 2, in batch
    """
    folders = [Path(each).expanduser() for each in (a, b)]
    for folder in folders:
        if not files.ranks_in(folder):
            raise FileNotFoundError(
                f"{folder} holds no fingerprints. Record them with fl.fingerprint(folder, state)."
            )
    found, compared = [], False
    for rank in sorted({*files.ranks_in(folders[0])} & {*files.ranks_in(folders[1])}):
        one, other = (_latest_run(files.path_for(folder, rank)) for folder in folders)
        for iteration in sorted(one.keys() & other.keys()):
            compared = True
            if parts := differing(one[iteration].parts(), other[iteration].parts()):
                found.append(Difference(iteration, rank, parts))
                break
    if not compared:
        raise ValueError(
            f"{folders[0]} and {folders[1]} have no recorded iteration in common. Give both runs' "
            "fl.fingerprint the same when=."
        )
    return min(found, key=_precedence, default=None)


def _precedence(found: Difference) -> tuple[int, ...]:
    """A rank whose own batch or output differs is the cause, and the others only follow it."""
    return found.iteration, "batch" not in found.parts, "output" not in found.parts, found.rank


def differing(one: Parts, other: Parts) -> tuple[str, ...]:
    """The names of the parts that differ, among the objects that both have."""
    keys = [{name.partition("/")[0] for name in each} for each in (one, other)]
    shared = keys[0] & keys[1]
    return tuple(
        name
        for name in one | other
        if one.get(name, 0) != other.get(name, 0) and name.partition("/")[0] in shared
    )


def _latest_run(path: Path) -> dict[int, files.Fingerprint]:
    run, rollbacks, found = None, 0, dict[int, files.Fingerprint]()
    for each in files.read(path):
        if each.run != run:
            run, found = each.run, {}
        if each.rollbacks != rollbacks:
            rollbacks, found = (
                each.rollbacks,
                {n: f for n, f in found.items() if n < each.iteration},
            )
        found[each.iteration] = each  # A resumed run's replaces the killed one's.
    return found
