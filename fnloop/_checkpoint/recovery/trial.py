"""The test of a spike: the next batches' losses with the suspect, and then without it.

A batch is to blame only if the losses are usual without it, and clearly higher with it. A
curriculum's next stage fails the first condition, and a hard batch the second.
"""

import math
from typing import Final

import attrs

from fnloop._checkpoint.recovery.losses import Losses, mean

LENGTH: Final = 32
"""How many batches after the suspect the test covers."""
_FEWEST: Final = 4
_COMPARED: Final = 8
_MOST: Final = 0.75


@attrs.define
class Trial:
    """Batches are known by their numbers, which skipping does not change."""

    suspect: int
    iteration: int
    previous: int | None
    """The batch before it, whose update may be the cause, until that has been tried."""
    reason: str
    earlier_rollbacks: int
    is_extreme: bool
    is_harmful: bool
    """Whether the harm is known already, so that it need not be measured."""
    with_it: dict[int, float] = attrs.Factory(dict)
    without_it: dict[int, float] | None = None
    """It is `None` until the run has gone back."""
    skipped: list[int] = attrs.Factory(list)
    not_finite: list[int] = attrs.Factory(list)
    """Those that are skipped whatever the verdict."""

    def is_over(self, batch: int) -> bool:
        return batch >= self.suspect + LENGTH

    def was_harmless(self, losses: Losses, *, at_the_end: bool) -> bool:
        """Whether the first losses after the suspect show that there is no need to go back."""
        after = [*self.with_it.values()]
        if self.is_extreme:
            return False
        if len(after) == _FEWEST or (at_the_end and 0 < len(after) < _FEWEST):
            return losses.are_usual(after)
        return at_the_end and not after

    def is_to_blame(self, losses: Losses, *, at_the_end: bool) -> bool:
        without = self.without_it or {}
        if len(without) < _FEWEST and not at_the_end:
            return False
        if not without:  # The data has ended, so only the size of the spike can tell.
            return self.is_extreme and len(self.skipped) < _FEWEST
        if not losses.are_usual([*without.values()]):
            return False
        # A batch that is not finite either way says nothing of the suspect, and ends what is known.
        known_until = min((n for n in self.not_finite if n in self.with_it), default=math.inf)
        has_broken = math.inf in self.with_it.values()
        shared = [n for n in without if n < known_until and (has_broken or n in self.with_it)]
        gaps = [self.with_it.get(n, math.inf) - without[n] for n in shared]
        if self.is_harmful or not gaps or mean(gaps[:_COMPARED]) > losses.margin():
            return True
        # Early in a run, the harm may only be that the loss no longer falls.
        is_steady = sum(each > 0 for each in gaps) > _MOST * len(gaps)
        lasts = mean(gaps[-_COMPARED:]) > abs(mean([*without.values()])) / 10
        return self.is_extreme and is_steady and lasts
