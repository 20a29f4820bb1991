"""What a Hugging Face model's folder needs beside the weights, for an export without the script."""

import importlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from fnloop import _secrets as secrets
from fnloop._state.libraries import by_class
from fnloop._state.objects.state_dicts import bare_modules


def of(objects: Mapping[str, object]) -> dict[str, object]:
    """For each such model: its folder's JSON files, and its weights' names there."""
    found: dict[str, object] = {}
    for key, held in objects.items():
        model = bare_modules(held)[0][1] if isinstance(held, nn.Module) else None
        if hasattr(model, "save_pretrained"):
            with suppress(Exception):  # The export then says that it cannot be done.
                found[key] = (
                    _adapter(model) if getattr(model, "peft_config", None) else _whole(model)
                )
    return found


def _whole(model: Any) -> dict[str, object]:
    names = {*dict(model.named_parameters(remove_duplicate=False))} - {
        *dict(model.named_parameters())
    }
    kind = type(model).__name__.removeprefix("FSDP")
    if not hasattr(model.config, "to_json_string"):  # It is one of diffusers'.
        files = {"config.json": json.loads(model.to_json_string())}
        return _described("diffusion_pytorch_model", files, dict.fromkeys(names))
    dtype = str(model.dtype).removeprefix("torch.")
    own = {"architectures": [kind], "dtype": dtype}
    files = {"config.json": json.loads(model.config.to_json_string()) | own}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    return _described("model", files, dict.fromkeys(names))


def _adapter(model: Any) -> dict[str, object]:
    active = model.active_adapters
    name, state = (active() if callable(active) else active)[0], model.state_dict()
    peft, config = importlib.import_module("peft"), model.peft_config[name]
    base = getattr(model, "config", None)
    published = _published_vocabulary(type(base), config.base_model_name_or_path)
    is_resized = published not in (None, getattr(base, "vocab_size", None))
    own = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=is_resized)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    by_id = {id(value): prefix + key for key, value in own.items()}
    names = {key: by_id.pop(id(value)) for key, value in state.items() if id(value) in by_id}
    if by_id:
        raise NotImplementedError("peft computes these weights as it saves.")
    settings = json.loads(json.dumps(config.to_dict(), default=sorted)) | {"inference_mode": True}
    layout = _described("adapter_model", {"adapter_config.json": settings}, names, only_these=True)
    trained = (key for key, each in model.named_parameters() if each.requires_grad)
    return layout | {"left_out": [key for key in trained if key in state and key not in names]}


@by_class
def _published_vocabulary(kind: Any, name: str | None) -> int | None:
    """peft would ask the hub for it at every save. The model's own download has left a copy."""
    with suppress(OSError, AttributeError):
        return int(kind.from_pretrained(name, local_files_only=True).vocab_size) if name else None
    return None


def _described(
    stem: str,
    files: Mapping[str, object],
    names: Mapping[str, str | None],
    *,
    only_these: bool = False,
) -> dict[str, object]:
    """`names` has each weight's other name, or `None` for one that is tied and so left out."""
    texts = {name: json.dumps(secrets.hidden(each), indent=2) for name, each in files.items()}
    return {
        "weights": f"{stem}.safetensors",
        "files": texts,
        "names": dict(names),
        "only_these": only_these,
    }
