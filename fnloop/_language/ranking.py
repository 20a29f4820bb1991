"""What "better" means, for everything that compares a metric's values."""

import math

from fnloop._arguments import Mode


def is_better(value: float, best: float, mode: Mode, margin: float = 0.0) -> bool:
    """NaN is never better, and any other value is better than NaN, which stands for "none yet"."""
    if math.isnan(best):
        return not math.isnan(value)
    return value < best - margin if mode == "min" else value > best + margin
