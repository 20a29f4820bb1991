"""What only transformers and peft know about their own weights' names."""

import importlib
import json
from collections.abc import Mapping
from typing import Any, Final

from torch import nn

from fnloop._checkpoint.format.files import File
from fnloop._interop.foreign import ADAPTER
from fnloop._state.objects.state_dicts import bare_modules, state_of
from fnloop._torch.randomness import kept_random_state

_CHANGE_THE_OUTPUT: Final = (
    *("peft_type", "r", "lora_alpha", "alpha", "use_rslora", "use_dora"),
    *("rank_pattern", "alpha_pattern", "alora_invocation_tokens"),
)


def as_from_pretrained(file: File, held: object, state: Any) -> object:
    """A published model's weights may have old names and buffers, which only it can sort out."""
    if not isinstance(held, nn.Module) or not isinstance(state, Mapping):
        return state
    model: Any = bare_modules(held)[0][1]
    folder = file.path if file.path.is_dir() else file.path.parent
    is_the_folders = file.path.is_dir() or file.path.stem in ("model", "pytorch_model")
    if not (
        is_the_folders and (folder / "config.json").is_file() and hasattr(model, "from_pretrained")
    ):
        return state
    live: Any = state_of(model)
    if state.keys() <= live.keys():
        return state
    with kept_random_state():
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    return {k: v for k, v in loaded.state_dict().items() if k not in report["missing_keys"]}


def load_adapter(file: File, model: nn.Module) -> None:
    """Refuse an adapter that would give other outputs in this model, before changing anything."""
    adapted: list[Any] = [each for _, each in bare_modules(model) if hasattr(each, "peft_config")]
    remedy = "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))"
    if not adapted:
        raise ValueError(
            f"{file.path} holds a peft adapter, and the model has none. Wrap it first, as in "
            f"{remedy}."
        )
    peft, configs, weights = (
        importlib.import_module("peft"),
        adapted[0].peft_config,
        file.contents[ADAPTER],
    )
    fitting = [name for name in (file.path.name, "default") if name in configs] or [*configs]
    if fitting[0] not in (file.path.name, "default") and len(fitting) > 1:
        raise ValueError(
            f"The model has the adapters {fitting}. Name the folder after the one to load."
        )
    name, path = fitting[0], file.path / "adapter_config.json"
    saved, own = json.loads(path.read_bytes()) if path.is_file() else {}, configs[name].to_dict()
    differences = [
        f"{key} is {saved[key]!r} there and {own[key]!r} here"
        for key in _CHANGE_THE_OUTPUT
        if key in saved and key in own and (saved[key] or None) != (own[key] or None)
    ]
    live = peft.get_peft_model_state_dict(
        adapted[0], adapter_name=name, save_embedding_layers=False
    )
    theirs, ours = ({k.removeprefix("base_model.model.") for k in each} for each in (weights, live))
    # A file may also have the base model's embeddings.
    others = [*(ours - theirs), *(key for key in theirs - ours if "lora_" in key)]
    differences += (
        [f"its target_modules or modules_to_save differ, as in {min(others)}"] if others else []
    )
    if not differences and (
        left := peft.set_peft_model_state_dict(adapted[0], weights, name).unexpected_keys
    ):
        differences.append(f"the model has no place for {left[:3]}")
    if differences:
        raise ValueError(
            f"The adapter in {file.path} is not the model's: {'; '.join(differences)}. Give the "
            f"model the adapter's own config: {remedy}."
        )
