"""What decides the last bits of a step, beside the state that a checkpoint restores."""

from collections.abc import Mapping
from typing import Any

import torch

from fnloop import _arguments as arguments
from fnloop._torch import compat, ranks


def now() -> dict[str, object]:
    return {"threads": torch.get_num_threads(), "recompiled": compat.has_recompiled_for_shapes()}


def warn_of_others(saved: Mapping[str, Any], *, on_the_cpu: bool) -> None:
    causes = []
    if on_the_cpu and (threads := saved.get("threads")) not in (None, torch.get_num_threads()):
        causes.append(
            f"it had {threads} thread(s) and now has {torch.get_num_threads()}, which sum in "
            f"another order; for the same bits, call torch.set_num_threads({threads})"
        )
    if saved.get("recompiled") and not compat.has_recompiled_for_shapes():
        causes.append(
            "torch.compile had switched to kernels for any shape, as after a short last batch, "
            "and begins again with others; for the same bits, pass dynamic=False"
        )
    if causes and ranks.world()[0] == 0:
        arguments.warn(f"This run may round otherwise than before: {'. Also, '.join(causes)}.")
