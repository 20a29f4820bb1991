"""Other libraries' files, and the folders of Hugging Face's libraries and `torch.distributed`."""

import importlib
import json
import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, Final

from fnloop._checkpoint.format import files
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.stores.remote import local_file
from fnloop._interop import distributed, pickles

SUFFIXES: Final = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar"}
"""At a URL, a name with one of these is a file's."""
ADAPTER: Final = "adapter"
"""The key under which a folder's `peft` weights are, whose names only `peft` can place."""
_WEIGHTS: Final = re.compile(
    r"(?P<kind>(diffusion_)?(pytorch_)?model|adapter_model)(?P<number>_\d+)?(?P<variant>\.\w+)??"
    r"\.(?P<format>safetensors|bin)(\.index(?P<of_an_index>\.\w+)?\.json)?"
)
_OTHERS: Final = re.compile(r"(optimizer|scheduler|scaler)(_\d+)?\.(pt|bin)")
_PIPELINE: Final = "model_index.json"


def has_weights(folder: Path) -> bool:
    """Whether it is a folder that `read` takes, or has a clear error for."""
    marks = (_PIPELINE, distributed.INDEX, "checkpoint-*", "*/adapter_config.json")
    return bool(_weights_in(folder)) or any(any(folder.glob(each)) for each in marks)


def _weights_in(folder: Path) -> dict[str, Path]:
    """Of each model's files, full precision wins over a variant, and safetensors over a pickle."""
    found = [*filter(None, (_WEIGHTS.fullmatch(each.name) for each in folder.glob("*")))]
    found.sort(key=lambda f: (not (f["variant"] or f["of_an_index"]), f["format"], f[0]))
    return {
        ADAPTER if each["kind"] == "adapter_model" else f"model{each['number'] or ''}": folder
        / each[0]
        for each in found
    }


def read(place: str | os.PathLike[str], *, weights: bool = True, only_models: bool = False) -> File:
    """Any file or folder that holds weights. Its tensors may be mapped from the disk."""
    folder = Path(place).expanduser()
    is_an_index = folder.suffix == ".json"
    if _WEIGHTS.fullmatch(folder.name) and folder.is_file():
        if folder.name.startswith("adapter") and folder.with_name("adapter_config.json").is_file():
            return File(folder.parent, {ADAPTER: _weights(folder)}, {})
        if is_an_index:
            return File(folder, _weights(folder), {})
    if not folder.is_dir():
        return _read_file(local_file(place), weights=weights)
    if (folder / distributed.INDEX).is_file():
        return File(folder, distributed.contents_of(folder), {})
    if (folder / _PIPELINE).is_file():
        parts = {each.name: _weights_in(each).get("model") for each in sorted(folder.iterdir())}
        return File(folder, {name: _weights(path) for name, path in parts.items() if path}, {})
    if not (paths := _weights_in(folder)):
        return read(_only_folder_in(folder), only_models=only_models)
    contents: dict[str, Any] = {key: _weights(paths[key]) for key in sorted(paths)}
    for path in () if only_models else sorted(folder.iterdir()):
        if _OTHERS.fullmatch(path.name):
            contents[path.stem] = _read_file(path).contents
    return File(folder, contents, {})


def _only_folder_in(folder: Path) -> Path:
    """`peft` saves an adapter that has a name of its own in a folder of that name."""
    adapters = sorted(each.parent for each in folder.glob("*/adapter_config.json"))
    steps = sorted(each for each in folder.glob("checkpoint-*") if each.is_dir())
    if len(adapters) == 1 and not steps:
        return adapters[0]
    names = [each.name for each in steps or adapters]
    raise IsADirectoryError(f"{folder} holds several checkpoints. Name one of {names}.")


def _weights(path: Path) -> dict[str, Any]:
    names = {path.name}
    if path.suffix == ".json":
        names = {Path(each).name for each in json.loads(path.read_bytes())["weight_map"].values()}
    parts = (_read_file(local_file(path.parent / name)).contents for name in sorted(names))
    return {key: value for part in parts for key, value in part.items()}


def _read_file(path: Path, *, weights: bool = True) -> File:
    with path.open("rb") as file:
        head = file.read(9)
    # The format begins with the length of a JSON header, in eight bytes.
    if head[5:] != b"\0\0\0{":
        return _read_torchs(path, weights=weights)
    library = safetensors()
    try:
        return File(path, library.load_file(path), {})
    except importlib.import_module("safetensors").SafetensorError as error:
        raise files.DamagedError(
            f"{path} is damaged or cut short ({error}). Replace it with a sound copy."
        ) from error


def _read_torchs(path: Path, *, weights: bool) -> File:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return files.read(path, weights=weights)
    except ValueError as error:
        if not isinstance(error.__cause__, pickle.UnpicklingError):
            raise
        try:
            loaded = pickles.load(path)
        except Exception:
            raise error from error.__cause__
        is_one_object = isinstance(loaded, pickles.Unread) and not loaded
        if is_one_object or (isinstance(loaded, dict) and files.RESERVED in loaded):
            raise
    return File(path, files.as_a_dict(loaded, path), {})


def safetensors() -> Any:
    try:
        return importlib.import_module("safetensors.torch")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            'This file format needs safetensors. Install it with: pip install "fnloop[safetensors]"'
        ) from None
