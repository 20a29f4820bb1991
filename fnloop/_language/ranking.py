"""What "better" means, for everything that compares a metric's values."""

import math
import re
from typing import Final

from fnloop._arguments import Mode

_BY_NAME: Final[dict[Mode, str]] = {
    "min": r"loss|error|perplexity|\b(ppl|nll|r?mse|mae|wer|cer|fid)\b",
    "max": r"accuracy|precision|recall|reward|\b(acc|f1|auc|auroc|m?iou|bleu|rouge)",
}


def is_better(value: float, best: float, mode: Mode, margin: float = 0.0) -> bool:
    """NaN is never better, and any other value is better than NaN, which stands for "none yet"."""
    if math.isnan(best):
        return not math.isnan(value)
    return value < best - margin if mode == "min" else value > best + margin


def mode_by_name(metric: str) -> Mode | None:
    """Which way is better, for the names that say so."""
    words = metric.rpartition("/")[2].lower().replace("_", " ")
    return next((mode for mode, pattern in _BY_NAME.items() if re.search(pattern, words)), None)
