"""Names key saved state and metrics, so each may have only one owner in a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from fnloop._language.plan import AnyPlan

Claim: TypeAlias = tuple[str, str]
"""What is claimed (a name or a metric), and its spelling."""


class Claims:
    """The names in use, with the parts that use them."""

    def __init__(self) -> None:
        self._owners: dict[Claim, list[AnyPlan]] = {}

    def add(self, plan: AnyPlan) -> list[tuple[Claim, AnyPlan]]:
        """Claim all of a plan's names or none. The result is what `release` takes."""
        taken: list[tuple[Claim, AnyPlan]] = []
        for part in plan.parts:
            for claim in _claims_of(part):
                owners = self._owners.setdefault(claim, [])
                if owners and not _share_a_key(owners[0], part):
                    rival = owners[0]
                    self.release(taken)
                    raise ValueError(
                        f"The {claim[0]} {claim[1]!r} is used by both {rival!r} and {part!r}. "
                        "Rename one, or drop it if it was added twice."
                    )
                owners.append(part)
                taken.append((claim, part))
        return taken

    def release(self, taken: list[tuple[Claim, AnyPlan]]) -> None:
        for claim, part in taken:
            self._owners[claim].remove(part)
            if not self._owners[claim]:
                del self._owners[claim]


def _claims_of(part: AnyPlan) -> list[Claim]:
    name = getattr(part, "name", None)
    named = [] if name is None else [("name", name)]
    return named + [("metric", metric) for metric in dict.fromkeys(part.publishes)]


def _share_a_key(one: AnyPlan, other: AnyPlan) -> bool:
    key = getattr(one, "key", None)
    return key is not None and key == getattr(other, "key", None)


def is_under(name: str, stem: str) -> bool:
    """Whether a metric is `stem` itself, or one that it flattens to, as `val/loss` is of `val`."""
    return name == stem or name.startswith(f"{stem}/")
