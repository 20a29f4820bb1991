"""Choosing the device for each tensor that a checkpoint gives back."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch
from torch import nn


def of(objects: Mapping[str, object]) -> dict[str, list[str]]:
    """The devices of each model among the objects, in the order of its tensors."""
    return {
        key: [*map(str, dict.fromkeys(t.device for t in chain(m.parameters(), m.buffers())))]
        for key, m in objects.items()
        if isinstance(m, nn.Module)
    }


class Moves:
    """State follows the models: what was saved beside one goes to where that model is now."""

    def __init__(self, saved: Mapping[str, Sequence[str]], objects: Mapping[str, object]) -> None:
        self.known: dict[str, torch.device] = {}
        """For each device that held a model, the one that holds it now."""
        for key, names in of(objects).items():
            now = [torch.device(name) for name in names if name != "meta"]
            for index, before in enumerate(saved.get(key, ()) if now else ()):
                self.known.setdefault(before, now[min(index, len(now) - 1)])

    def target(self, saved: str) -> torch.device:
        """The device for a tensor that was saved from this one."""
        if saved in self.known:
            return self.known[saved]
        kind, _, index = saved.partition(":")
        module = getattr(torch, kind, None)
        count = module.device_count() if module and module.is_available() else 0
        return torch.device(saved if int(index or 0) < count else "cpu")
