"""Summaries of the variables that a run can reach, to name the one that a resumption lost."""

from collections.abc import Iterable
from typing import Final

from fnloop._debug.rehearsal.records import Variables
from fnloop._state import kinds
from fnloop._state.baseline import Baseline
from fnloop._state.kinds import ATOMS, Keyed, Ordered
from fnloop._state.rows import ROWS
from fnloop._torch.digests import digest

_ITEMS: Final = 50
_VARIABLES: Final = 20_000


def summaries(roots: Iterable[tuple[str, object]], data: object) -> Variables:
    """They include what `unsaved=` leaves out."""
    found: dict[str, tuple[str, int]] = {}
    for start in [*Baseline(roots, data=[("", data)]).starts.values()][:_VARIABLES]:
        name, kind, held = start.node.name, start.kind, start.held
        if isinstance(kind, Keyed):
            for key, value in [*held.items()][:_ITEMS]:
                step = f"[{key!r}]" if kind is kinds.ITEMS else f".{key}" * bool(key)
                if type(value) in ATOMS and type(key) in ATOMS:
                    text = repr(value)
                    found.setdefault(name + step, (text * (len(text) <= 40), digest(text)))
        elif isinstance(kind, Ordered):
            plain = [each for each in held[:_ITEMS] if type(each) in ATOMS]
            summary = (f"of length {len(held)}", digest([len(held), sorted(map(repr, plain))]))
            found.setdefault(name, summary)
        elif kind not in (kinds.RUNNING, kinds.FRAME, ROWS) and start.node.step != ".grad":
            mark = (
                start.mark[1:]
                if kind is kinds.TENSOR and isinstance(start.mark, tuple)
                else start.mark
            )
            found.setdefault(name, (str(mark) * (kind is kinds.COUNT), digest(mark)))
    return found
