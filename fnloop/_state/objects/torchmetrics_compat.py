"""All uses of torchmetrics' private names. `test_compat.py` fails when one of them goes away."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def is_metric(value: object) -> bool:
    return isinstance(getattr(value, "__dict__", {}).get("_reductions"), Mapping)


def reductions_of(metric: Any) -> Mapping[str, Any]:
    """For each state, the function that joins the ranks' values, or `None`."""
    reductions: Mapping[str, Any] = metric._reductions
    return reductions


def turn_off_syncing(metric: Any) -> None:
    metric.sync_on_compute = metric._to_sync = False


def fields_of(metric: Any) -> Iterator[tuple[str, object]]:
    """The declared states, the counts of updates, and any other tensor but the cached result."""
    for name, value in vars(metric).items():
        counts = type(value) is int and name.startswith("_")
        if name != "_computed" and (name in metric._reductions or counts or type(value) is Tensor):
            yield name, value


def forget_result(metric: Any) -> None:
    metric._computed = None
