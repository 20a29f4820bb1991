"""Sharded tensors, in a `torch.distributed.checkpoint` folder beside the file that names it."""

import pickle
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Final, TypeAlias, TypedDict, cast

import torch
from torch import Tensor

from fnloop._checkpoint.stores.folder import sync_folder
from fnloop._checkpoint.stores.protocol import VanishedError
from fnloop._distributed import collectives
from fnloop._torch import compat

SUFFIX: Final = ".shards-"

Check: TypeAlias = Callable[[Mapping[str, Tensor]], str | None]
"""Names a tensor that is not finite, if there is one."""


class Manifest(TypedDict):
    folder: str
    checksums: dict[str, int]
    not_finite: str | None


def begin_saving(tensors: dict[str, Tensor], folder: Path, check: Check) -> Callable[[], Manifest]:
    """Copy this rank's shards. The result writes them, and waits until every rank has."""
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    group = collectives.group("writing")
    copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    rank = torch.distributed.get_rank()

    def finish() -> Manifest:
        try:
            writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
            save(copies, storage_writer=writer, process_group=group)
        except Exception:
            raise
        except BaseException as error:  # torch's CheckpointException is not an Exception.
            raise OSError(
                f"The shards could not be written to {folder}. Check that every rank can write "
                f"there, and that it has room. torch says: {error}"
            ) from error
        sync_folder(folder)
        mine = [*folder.glob(f"__{rank}_*"), *([folder / ".metadata"] if rank == 0 else [])]
        found = check(copies)
        rows = collectives.gather_on(group, ({path.name: _checksum(path) for path in mine}, found))
        return {
            "folder": folder.name,
            "checksums": {name: each for sums, _ in rows for name, each in sums.items()},
            "not_finite": next((each for _, each in rows if each), None),
        }

    return finish


def first_damaged(file: Path, manifest: Manifest) -> Path | None:
    for name, expected in manifest["checksums"].items():
        path = _folder(file, manifest) / Path(name).name
        if not path.is_file() or _checksum(path) != expected:
            return path
    return None


def load(file: Path, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    """Fill the tensors, however they are sharded now."""
    try:
        fill(_folder(file, manifest), tensors)
    except BaseException as error:  # torch's CheckpointException is not an Exception.
        if file.exists():
            raise
        raise VanishedError(f"{file} was deleted while it was being read. Try again.") from error


def index_in(folder: Path) -> object:
    with (folder / ".metadata").open("rb") as index:
        return _IndexUnpickler(index).load()


def fill(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import Metadata

    metadata = cast("Metadata", index_in(folder))

    class Reader(FileSystemReader):
        def read_metadata(self, *arguments: object, **keywords: object) -> Metadata:
            return metadata

    # Each rank reads just what it needs, so none has to wait for another.
    compat.load_shards_alone(dict(tensors), Reader(folder))


def remove(folder: Path, prefix: str, *, but: Iterable[str] = ()) -> None:
    """Delete the folders of shards whose names begin so, unless they begin with one of `but`."""
    spared = tuple(but)
    for path in folder.iterdir():
        stem, _, token = path.name.rpartition(SUFFIX)
        ours = stem.endswith(".pt") and len(token) == 8 and path.name.startswith(prefix)
        if ours and not path.name.startswith(spared):
            shutil.rmtree(path)


def _folder(file: Path, manifest: Manifest) -> Path:
    return file.parent / Path(manifest["folder"]).name


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


class _IndexUnpickler(pickle.Unpickler):
    """torch unpickles its index without limits. This admits only what an index consists of."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name in _INDEX_PARTS.get(module, ()):
            return super().find_class(module, name)
        raise ValueError(
            f"The shards' index names {module}.{name}, which is unsafe. Use another checkpoint."
        )


_INDEX_PARTS: Final = {
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    **compat.SHARD_INDEX_NAMES,
}
