"""One object's weights, as a safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._checkpoint.stores.remote import Place
from fnloop._interop import foreign, inspecting


def export_checkpoint(
    path: Place, out: str | os.PathLike[str], key: str | None = None, *, force: bool = False
) -> None:
    """Write one object's weights as a safetensors file, from a sharded checkpoint too.

    Args:
        path: A checkpoint file. A folder stands for its newest.
        out: The file to write. Its name ends in `.safetensors`.
        key: The object's key. The default is the file's only one, or else `"model"`.
        force: Whether to replace `out` if it exists.

    Raises:
        FileExistsError: `out` exists already.
        ValueError: The file has no weights under that key.

    Example:
        >>> saving = fl.checkpoint("runs/a", {"model": nn.Linear(2, 1)}, resume=True)
        >>> result = fl.Loop(abs).run([1], saving)
        >>> fl.export_checkpoint("runs/a", "model.safetensors")
    """
    target, library = Path(out).expanduser(), foreign.safetensors()
    if target.suffix != ".safetensors":
        raise ValueError(f"{out} would be a safetensors file. End its name with .safetensors.")
    if target.exists() and not force:
        raise FileExistsError(
            f"{out} exists already. Name another file, or replace it with force=True (--force)."
        )
    file = inspecting.newest_file(path)
    keys = [*file.contents]
    key = key or (keys[0] if len(keys) == 1 else "model")
    state = file.contents.get(key)
    items = state.items() if isinstance(state, Mapping) else ()
    values = {str(name): inspecting.whole(value, file) for name, value in items}
    # The format refuses tensors that share memory, as tied weights do.
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    if not tensors:
        raise ValueError(f"{file.path} has no weights under {key!r}. Choose a model among {keys}.")
    if others := [name for name in values if name not in tensors]:
        arguments.warn(f"safetensors holds only tensors, so {others[:4]} of {key!r} are left out.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.touch()
        by_the_umask = partial.stat().st_mode  # safetensors makes its file private.
        library.save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(by_the_umask)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
