"""All that fnloop uses of the W&B client beyond its documented interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wandb import Run


def step_reader(run: Run) -> Callable[[], int]:
    """Reads `run.step` without asking W&B's service process each time, as newer clients do."""
    fields = vars(run)
    if "_local_step" not in fields:
        return lambda: run.step
    fields["_local_step"] = run.step  # The client's own copy starts at 0 even in a resumed run.
    return lambda: int(fields["_local_step"])
