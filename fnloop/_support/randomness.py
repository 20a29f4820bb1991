"""Capturing and restoring every random generator that a run may draw from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor


@attrs.frozen(eq=False)
class RandomState:
    python: tuple[Any, ...]
    numpy: dict[str, Any]
    cpu: Tensor
    accelerators: dict[str, list[Tensor]]
    private: list[Tensor]

    @classmethod
    def capture(cls, generators: Sequence[torch.Generator] = ()) -> Self:
        return cls(
            random.getstate(),
            np.random.get_state(legacy=False),  # noqa: NPY002 - users draw from the global one
            torch.get_rng_state(),
            _accelerator_states(),
            [generator.get_state() for generator in generators],
        )

    def restore(self, generators: Sequence[torch.Generator] = ()) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002 - as above
        torch.set_rng_state(self.cpu)
        for kind, states in self.accelerators.items():
            module = getattr(torch, kind)
            for index, state in enumerate(states[: module.device_count()]):
                module.set_rng_state(state, index)
        for generator, state in zip(generators, self.private, strict=False):
            generator.set_state(state)


def _accelerator_states() -> dict[str, list[Tensor]]:
    # Asking an unused device for its state would start it up.
    states = {
        kind: module.get_rng_state_all()
        for kind in ("cuda", "xpu")
        if (module := getattr(torch, kind)).is_initialized()
    }
    if torch.backends.mps.is_available():
        states["mps"] = [torch.mps.get_rng_state()]
    return states


@contextmanager
def kept_random_state(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    state = RandomState.capture(generators)
    try:
        yield
    finally:
        state.restore(generators)
