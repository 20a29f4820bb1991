"""Whether a copy of a model's state is worth keeping."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from fnloop._torch import ranks, state_dicts


def parameter_names(objects: Mapping[str, object]) -> dict[str, set[str]]:
    """For each listed model, the keys of its state that are parameters."""
    return {
        key: {
            f"{path}.{name}".lstrip(".")
            for path, module in state_dicts.bare_modules(model)
            for name, _ in module.named_parameters(recurse=False)
        }
        for key, model in objects.items()
        if isinstance(model, nn.Module)
    }


def first_not_finite(
    states: Mapping[str, object], parameters: Mapping[str, set[str]]
) -> str | None:
    """A parameter that is not finite, or a buffer with a NaN. A mask may well hold infinities."""
    for key, names in parameters.items():
        state = states[key]
        items: Iterable[tuple[str, object]] = state.items() if isinstance(state, Mapping) else ()
        for name, value in items:
            if isinstance(value, Tensor) and value.is_floating_point():
                with suppress(RuntimeError):  # It may be empty, sparse, or of eight bits.
                    extremes = torch.stack(ranks.local_part(value).aminmax())
                    if extremes.isnan().any() or (name in names and extremes.isinf().any()):
                        return f"{key}/{name}"
    return None
