"""One object's weights, as a safetensors file or as a folder for `from_pretrained`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._checkpoint.format.files import File
from fnloop._checkpoint.saving.live import while_it_writes
from fnloop._checkpoint.stores.remote import Place
from fnloop._interop import foreign, inspecting, matching, places, reading
from fnloop._state.objects.state_dicts import bare_key
from fnloop._state.objects.trainable import frozen_digests


@while_it_writes
def export_checkpoint(
    path: Place,
    out: str | os.PathLike[str],
    key: str | None = None,
    *,
    force: bool = False,
    best: bool = False,
) -> None:
    """Write one object's weights without the training script, from a sharded checkpoint too.

    Args:
        path: Anything that `load_checkpoint` reads. A run's folder stands for its newest file.
        out: A name that ends in `.safetensors`; or else a folder, which gets what `from_pretrained`
            needs for a Hugging Face model or a `peft` adapter. The tokenizer is not included.
        key: The object's key. The default is the file's only model, or else `"model"`. With
            `best`, one of several models must be named.
        force: Whether to replace files that exist.
        best: Take the folder's best file, in place of its newest.

    Raises:
        FileExistsError: A file exists already.
        ValueError: There are no weights under that key, or no folder can be made of them.

    Example:
        >>> saving = fl.checkpoint("runs/a", {"model": nn.Linear(2, 1)}, resume=True)
        >>> result = fl.Loop(abs).run([1], saving)
        >>> fl.export_checkpoint("runs/a", "model.safetensors")
    """
    target = Path(out).expanduser()
    is_a_file = target.suffix == ".safetensors"
    if not is_a_file and (target.suffix in foreign.SUFFIXES or target.is_file()):
        raise ValueError(f"{out} would be a safetensors file. End its name with .safetensors.")
    file = reading.best_file(path, None) if best else places.read(path, only_models=True)
    key, state = _chosen(file, key, best=best)
    texts: Mapping[str, str] = {}
    if not is_a_file:
        layout = _layout_of(file, key, state)
        names, texts, target = layout["names"], layout["files"], target / layout["weights"]
        kept = (name for name in state if names.get(name, not layout["only_these"]))
        state = {names.get(name, name): state[name] for name in kept}
    for each in (target, *(target.with_name(Path(name).name) for name in texts)):
        if each.exists() and not force:
            raise FileExistsError(
                f"{each} exists already. Name another, or replace it with force=True (--force)."
            )
    values = {str(name): inspecting.whole(value, file) for name, value in state.items()}
    if others := [name for name, value in values.items() if not isinstance(value, Tensor)]:
        arguments.warn(f"safetensors holds only tensors, so {others[:4]} of {key!r} are left out.")
    _write({name: value for name, value in values.items() if isinstance(value, Tensor)}, target)
    for name, text in texts.items():
        target.with_name(Path(name).name).write_text(text, "utf-8")


def _chosen(file: File, key: str | None, *, best: bool) -> tuple[str, Mapping[str, Any]]:
    entries = {
        name: (entry, sum(map(inspecting.is_a_weight, entry.values())))
        for name, entry in matching.entries_in(file.contents)
    }
    # An optimizer's entries are numbered, and a callback has a few scores among its settings.
    models = [
        name
        for name, (entry, weights) in entries.items()
        if weights > len(entry) / 2 and not name.rpartition(".")[2].isdigit()
    ] or [name for name, (_, weights) in entries.items() if weights]
    if len(models) > 1 and "" in models:  # A score beside the weights may be a tensor too.
        models.remove("")
    if best and not key and len(models) > 1:
        raise ValueError(
            f"{file.path} has the models {models}. Name the one that earned the score, with key= "
            "(--key)."
        )
    key = key or (models[0] if len(models) == 1 else "model")
    if key not in entries or not entries[key][1]:
        raise ValueError(
            f"{file.path} has no weights under {key!r}. Choose a model among {models}, with key= "
            "(--key)."
        )
    state = entries[key][0]
    if not file.ours:  # Another library may have saved a wrapper's names.
        state = {bare_key(str(name), set()): value for name, value in state.items()}
        if all(name.startswith("module.") for name in state):
            state = {name.removeprefix("module."): value for name, value in state.items()}
    return key, state


def _layout_of(file: File, key: str, state: Mapping[str, Any]) -> Mapping[str, Any]:
    layout: Mapping[str, Any] | None = file.ours.get("pretrained", {}).get(key)
    if layout is None and any(file.path.glob("*config.json")):
        raise ValueError(
            f"{file.path} is such a folder already, so copy it. For its weights alone, name a file "
            "that ends in .safetensors."
        )
    if layout is None:
        raise ValueError(
            f"{file.path} does not describe {key!r} as a Hugging Face model or a peft adapter, so "
            "no folder can be made of it. For its weights alone, name a file that ends in "
            ".safetensors. Or load it with fl.load_checkpoint, and call save_pretrained."
        )
    if left_out := layout.get("left_out"):
        raise ValueError(
            f"The run also trained {left_out[0]}, for which an adapter's folder has no place. Load "
            "the file with fl.load_checkpoint, and save the model from merge_and_unload()."
        )
    wanted = layout["names"] if layout["only_these"] else frozen_digests(state) or ()
    if missing := [name for name in wanted if name not in state]:
        raise ValueError(
            f"{file.path} has only the weights that were trained, and lacks {missing[0]}. Load it "
            "into the pretrained model with fl.load_checkpoint, and call save_pretrained."
        )
    return layout


def _write(tensors: Mapping[str, Tensor], target: Path) -> None:
    # The format refuses tensors that share memory, as tied weights do.
    own = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    library, partial = foreign.safetensors(), target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.touch()
        by_the_umask = partial.stat().st_mode  # safetensors makes its file private.
        library.save_file(own, partial, metadata={"format": "pt"})
        partial.chmod(by_the_umask)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
