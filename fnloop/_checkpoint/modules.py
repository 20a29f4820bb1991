"""What a model's `state_dict` leaves out: modes, `requires_grad` and non-persistent buffers.

Only what the run changed is restored, so a script that unfreezes a layer before it resumes keeps
its choice. For that, a checkpoint has each flag as it was at the original start and at the save.
"""

from collections.abc import Mapping
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor, nn

from fnloop._torch import compat, state_dicts
from fnloop._torch.find_state import Trainer, search

Flags: TypeAlias = set[str]
"""The submodules in eval mode, as `eval:<path>`, and the frozen parameters, as `frozen:<path>`."""

_LEFT_BY_A_RUN: Final = "_fnloop_flags"
"""The model's attribute for the flags with which a run in this process began and ended."""
_COMPARED: Final = 2**16
"""A buffer up to this size is compared by value, as not every update shows in its version."""


def models_in(objects: Mapping[str, object]) -> dict[str, nn.Module]:
    """The listed models, and those inside a user's own listed object, such as a trainer."""
    models = {key: each for key, each in objects.items() if isinstance(each, nn.Module)}
    own = [item for item in objects.items() if not isinstance(item[1], nn.Module | Trainer)]
    known = (
        {id(module) for model in models.values() for module in model.modules()} if own else set()
    )
    for name, model, in_data in search(own, lambda kind: issubclass(kind, nn.Module)).found:
        if id(model) not in known and not in_data:
            known.update(map(id, model.modules()))
            models.setdefault(name, model)
    return models


class ModuleState:
    """Follows one listed model through one run."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._first = self._by_the_script = self._flags()
        self._to_set: dict[str, bool] = {}
        """Whether each flag that the saved run had changed is to hold."""
        self._begun = False
        self._final: Flags | None = None
        self._buffers: dict[str, tuple[Tensor, int, Tensor | None] | None] = {}
        """How each non-persistent buffer began, or `None` once it counts as changed."""
        self._restored: set[str] = set()

    def load(self, saved: Mapping[str, Any]) -> None:
        first, last, script = {*saved["first"]}, {*saved["last"]}, self._by_the_script
        if left := vars(self.model).get(_LEFT_BY_A_RUN):  # An earlier run's work is no choice.
            script = script ^ ((left[0] ^ left[1]) - (script ^ left[1]))
        by_the_run = first ^ last
        self._first = (first & by_the_run) | (script - by_the_run)
        self._to_set = {flag: flag in script for flag in script ^ self._by_the_script}
        self._to_set |= {flag: flag in last for flag in by_the_run}
        device = next(self.model.parameters(), torch.empty(0)).device
        for key, (module, name, live) in self._non_persistent().items():
            if key in saved["buffers"]:
                value = saved["buffers"][key]
                self._restored.add(key)
                if value is not None and live is not None and live.shape == value.shape:
                    live.detach().copy_(value)
                else:
                    place = device if live is None else live.device
                    setattr(module, name, value if value is None else value.to(place))

    def begin(self) -> None:
        """The objects are loaded, and the scopes are open."""
        self._begun, now = True, self._flags()
        for flag, holder in self._holders().items() if self._to_set else ():
            on = not self._to_set.get(flag, flag in now)
            if isinstance(holder, Tensor) and holder.requires_grad != on:
                holder.requires_grad = on
            elif isinstance(holder, nn.Module) and holder.training != on:
                holder.train(on)  # Parents come first, and a module may override `train`.
                holder.training = on
        for key, (_, _, live) in self._non_persistent().items():
            if live is not None and key not in self._restored:
                copy = live.detach().clone() if live.numel() <= _COMPARED else None
                self._buffers[key] = (live, compat.version_of(live), copy)

    def end_of_training(self) -> None:
        """A longer run would not have what handlers do on `COMPLETED`, such as `model.eval()`."""
        self._final = self._flags()

    def state(self) -> dict[str, object]:
        buffers = {
            key: live if live is None else live.detach().to("cpu", copy=True)
            for key, (_, _, live) in self._non_persistent().items()
            if self._has_changed(key, live)
        }
        last = self._flags() if self._final is None else self._final
        return {"first": sorted(self._first), "last": sorted(last), "buffers": buffers}

    def undo_buffers(self) -> None:
        """Put them back as they began. A file has only those that had changed by its time."""
        for key, (module, name, _) in self._non_persistent().items():
            if key not in self._restored:
                tensor, _, copy = self._buffers.get(key) or (None, 0, None)
                setattr(module, name, tensor)
                if tensor is not None and copy is not None:
                    tensor.data = copy

    def close(self) -> None:
        last = self._flags() if self._begun else None
        if last is not None and (last != self._first or _LEFT_BY_A_RUN in vars(self.model)):
            vars(self.model)[_LEFT_BY_A_RUN] = (self._first, last)

    def _has_changed(self, key: str, live: Tensor | None) -> bool:
        if (began := self._buffers.get(key)) is None:
            return live is not None or key in self._restored
        tensor, version, copy = began
        if live is None or live.shape != tensor.shape or live.device != tensor.device:
            return True
        if copy is not None and live.shape == copy.shape:
            return not torch.equal(live, copy)
        return live is not tensor or compat.version_of(live) != version

    def _flags(self) -> Flags:
        holders = self._holders().items()
        return {
            f for f, h in holders if not (h.requires_grad if isinstance(h, Tensor) else h.training)
        }

    def _holders(self) -> dict[str, nn.Module | Tensor]:
        holders: dict[str, nn.Module | Tensor] = {}
        for path, module in state_dicts.bare_modules(self.model):
            holders[f"eval:{path}"] = module
            for name, parameter in module.named_parameters(recurse=False):
                holders[f"frozen:{path}.{name}"] = parameter
        return holders

    def _non_persistent(self) -> dict[str, tuple[nn.Module, str, Tensor | None]]:
        return {
            f"{path}.{name}": (module, name, buffer)
            for path, module in state_dicts.bare_modules(self.model)
            for name in sorted(compat.non_persistent_buffers(module))
            if name in (own := compat.buffers_of(module))
            and (type(buffer := own[name]) is Tensor or buffer is None)
        }
