"""The part of a model that a run changes, for checkpoints as small as an adapter."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Final

from torch import Tensor, nn

from fnloop import _arguments as arguments
from fnloop._state.objects import state_dicts
from fnloop._torch import compat, ranks
from fnloop._torch.digests import digests_of_tensors
from fnloop._torch.models import Model, module_of

_FROZEN: Final = "frozen"
"""The key, in the state's metadata, of the digests of the parameters that it leaves out."""


def trainable(model: Model) -> nn.Module:
    """The model without its frozen parameters, to list in a checkpoint's state.

    A parameter that is unfrozen or changed during the run is saved from then on. For the others
    the file has digests, and loading it into other frozen weights is refused.

    Returns:
        A view of the model, whose `state_dict` has the parameters that train and the buffers.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
        >>> [*fl.trainable(model).state_dict()]
        ['1.weight', '1.bias']
    """
    example = 'fl.checkpoint("runs/a", {"model": fl.trainable(model)}, resume=True)'
    model = module_of(model, "The model", example)
    return model if isinstance(model, Trainable) else Trainable(model)


def frozen_digests(state: object) -> Mapping[str, int] | None:
    """Those that a `Trainable` has saved, or `None` for any other state."""
    metadata = compat.module_versions(state) if isinstance(state, Mapping) else None
    digests: Mapping[str, int] | None = (metadata or {}).get("", {}).get(_FROZEN)
    return digests


class Trainable(nn.Module):
    """It is a module, so that a checkpoint follows its modes and buffers as it does any model's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._fnloop_model = model
        self._frozen: dict[str, tuple[int, int]] | None = None
        """The version and digest of each parameter that is left out, from the first use on."""

    def _left_out(self) -> dict[str, int]:
        wrappers = state_dicts.wrappers_in(self._fnloop_model)
        frozen = {
            state_dicts.bare_key(key, wrappers): each
            for key, each in self._fnloop_model.state_dict(keep_vars=True).items()
            if isinstance(each, nn.Parameter) and not each.requires_grad
        }
        if self._frozen is None:
            # A shard's digest would hold for one layout only.
            digests = (digests_of_tensors([ranks.whole(each)])[0] for each in frozen.values())
            self._frozen = {
                key: (compat.version_of(each), digest)
                for (key, each), digest in zip(frozen.items(), digests, strict=True)
            }
        self._frozen = {
            key: (version, digest)
            for key, (version, digest) in self._frozen.items()
            if key in frozen and compat.version_of(frozen[key]) == version
        }
        return {key: digest for key, (_, digest) in self._frozen.items()}

    def state_dict(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:  # type: ignore[override]  # torch has overloads
        whole: Any = state_dicts.state_of(self._fnloop_model)
        left_out = self._left_out()
        state = OrderedDict((key, value) for key, value in whole.items() if key not in left_out)
        versions = dict(compat.module_versions(whole) or {})
        compat.set_module_versions(
            state, versions | {"": versions.get("", {}) | {_FROZEN: left_out}}
        )
        return state

    def expect(self, saved: Mapping[str, object], where: str, *, strict: bool = True) -> None:
        """Check the frozen weights against a saved state, and count all its keys as trainable."""
        left_out = self._left_out()
        if self._frozen is not None:
            self._frozen = {key: each for key, each in self._frozen.items() if key not in saved}
        whole: Any = state_dicts.state_of(self._fnloop_model)
        for key, before in (frozen_digests(saved) or {}).items():
            live = whole.get(key)
            if key not in left_out and isinstance(live, Tensor):
                left_out[key] = digests_of_tensors([ranks.whole(live)])[0]
            if left_out.get(key) != before:
                message = (
                    f"{where} has only the weights that were trained, and the frozen {key} is not "
                    "what it was. Load the same pretrained weights first, in the same dtype; or "
                    "seed them, if they are random."
                )
                if strict:
                    raise ValueError(message)
                return arguments.warn(message)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self.expect(state_dict, "The state", strict=strict)
        known = {*state_dict, *(frozen_digests(state_dict) or ())}
        if strict and (misfits := sorted(self.state_dict().keys() - known)):
            raise ValueError(f"The state lacks {misfits[:4]}. Build the model as it was saved.")
        return self.load_checked(state_dict)

    def load_checked(self, state: Mapping[str, Any]) -> object:
        model, wrappers = self._fnloop_model, state_dicts.wrappers_in(self._fnloop_model)
        live = model.state_dict()
        keys = {state_dicts.bare_key(key, wrappers): key for key in live}
        own = OrderedDict((keys.get(key, key), value) for key, value in state.items())
        compat.set_module_versions(own, compat.module_versions(live) or {})
        return model.load_state_dict(own, strict=False)
