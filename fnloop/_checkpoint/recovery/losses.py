"""What a run's healthy losses look like, and which ones stand out from those."""

import math
from collections.abc import Sequence
from typing import Final

import attrs

FEWEST: Final = 16
"""With fewer losses to compare with, nothing counts as a spike."""
_DEVIATIONS_OF_A_SPIKE: Final = 6
_USUAL_DEVIATIONS: Final = 3
_RECENT: Final = 32
_EXTREME: Final = 10
_DIVERGED: Final = 1e4


@attrs.define
class Losses:
    latest: list[float] = attrs.Factory(list)
    first: list[float] = attrs.Factory(list)
    """The sizes of the first ones that were not zero."""
    healthy_at: int = 0
    """The latest iteration whose loss was at most twice those."""

    def add(self, value: float, iteration: int, window: int) -> None:
        self.latest = [*self.latest, value][-window:]
        if value and len(self.first) < min(window, FEWEST):
            self.first = [*self.first, abs(value)]
        if abs(value) <= 2 * self.level() or not self.first:
            self.healthy_at = iteration

    def level(self) -> float:
        """The size of the untrained model's loss. A run may diverge within its first few steps."""
        return max(self.first[:3], default=0)

    def is_a_spike(self, value: float, factor: float) -> bool:
        highest = max(self.latest)
        # The range serves for losses that can be negative, and is the smaller for all others.
        if value <= highest + (factor - 1) * max(abs(highest), highest - min(self.latest)):
            return False
        # Near a loss of zero, one hard sample gives many times the usual loss.
        floor = min(self.first, default=0) / 2
        bar = mean(self.latest) + _DEVIATIONS_OF_A_SPIKE * _deviation(self.latest)
        return value > bar and abs(value) > floor

    def is_extreme(self, value: float) -> bool:
        """Whether it is far above even the untrained model's losses."""
        return value > _EXTREME * max(map(abs, [*self.latest, *self.first]))

    def margin(self) -> float:
        """By how much a healthy loss may lie above the recent mean."""
        return _USUAL_DEVIATIONS * _deviation(self.latest[-_RECENT:])

    def are_usual(self, values: Sequence[float]) -> bool:
        return mean(values) <= max(self.latest[-_RECENT:]) + self.margin()

    def has_diverged(self) -> bool:
        """A loss may begin near zero and rise by right, so it must also be large in itself."""
        bar = _DIVERGED * max(self.level(), 1)
        return abs(self.latest[-1]) > bar and all(abs(each) > bar for each in self.latest[-FEWEST:])


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _deviation(values: Sequence[float]) -> float:
    centre = mean(values)
    return math.hypot(*(each - centre for each in values)) / math.sqrt(len(values))
