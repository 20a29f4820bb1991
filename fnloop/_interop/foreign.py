"""Other libraries' files: safetensors, and the folders of Hugging Face's models and Trainer."""

import importlib
import json
import os
from pathlib import Path
from typing import Any, Final

from torch import nn

from fnloop._checkpoint.format import files
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.stores.remote import local_file
from fnloop._state.objects.state_dicts import bare_modules

ADAPTER: Final = "adapter"
"""The key under which a folder's `peft` weights are, whose names only `peft` can place."""
_WEIGHTS: Final = {
    "model.safetensors": "model",
    "model.safetensors.index.json": "model",
    "pytorch_model.bin": "model",
    "pytorch_model.bin.index.json": "model",
    "adapter_model.safetensors": ADAPTER,
    "adapter_model.bin": ADAPTER,
}
_OTHERS: Final = ("optimizer", "scheduler", "scaler")


def read(place: str | os.PathLike[str], *, only_models: bool) -> File:
    """Any file or folder that holds weights. Its tensors may be mapped from the disk."""
    folder = Path(place).expanduser()
    if _WEIGHTS.get(folder.name) == ADAPTER and folder.with_name("adapter_config.json").is_file():
        folder = folder.parent
    names = [name for name in _WEIGHTS if (folder / name).is_file()]
    if not names:
        if inner := sorted(each.name for each in folder.glob("checkpoint-*") if each.is_dir()):
            raise IsADirectoryError(f"{place} holds several checkpoints. Name one of {inner}.")
        return _read_file(local_file(place))
    contents: dict[str, Any] = {_WEIGHTS[names[0]]: _weights(folder / names[0])}
    for key in () if only_models else _OTHERS:
        for path in (folder / f"{key}.pt", folder / f"{key}.bin"):
            if path.is_file():
                contents[key] = files.read(path).contents
    return File(folder, contents, {})


def renamed(folder: File, model: Any, state: Any) -> object:
    """transformers saves some models' weights under other names, which only it can turn back."""
    model = bare_modules(model)[0][1] if isinstance(model, nn.Module) else model
    if not ((folder.path / "config.json").is_file() and hasattr(model, "from_pretrained")):
        return state
    live = model.state_dict().keys()
    if not (live - state.keys() and state.keys() - live):
        return state
    loaded, report = type(model).from_pretrained(folder.path, output_loading_info=True)
    return {k: v for k, v in loaded.state_dict().items() if k not in report["missing_keys"]}


def _weights(path: Path) -> dict[str, Any]:
    names = {path.name}
    if path.suffix == ".json":
        names = {Path(each).name for each in json.loads(path.read_bytes())["weight_map"].values()}
    parts = (_read_file(path.parent / name).contents for name in sorted(names))
    return {key: value for part in parts for key, value in part.items()}


def _read_file(path: Path) -> File:
    with path.open("rb") as file:
        head = file.read(9)
    # The format begins with the length of a JSON header, in eight bytes.
    if head[5:] != b"\0\0\0{":
        return files.read(path)
    library = safetensors()
    try:
        return File(path, library.load_file(path), {})
    except importlib.import_module("safetensors").SafetensorError as error:
        raise files.DamagedError(
            f"{path} is damaged or cut short ({error}). Replace it with a sound copy."
        ) from error


def safetensors() -> Any:
    try:
        return importlib.import_module("safetensors.torch")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            'This file format needs safetensors. Install it with: pip install "fnloop[safetensors]"'
        ) from None
