"""Keeping a rehearsed script away from the user's files and trackers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from fnloop._debug.rehearsal.file_functions import FileFunctions
from fnloop._debug.rehearsal.overlay import Overlay
from fnloop._debug.rehearsal.patching import Patches, patched
from fnloop._debug.rehearsal.records import Instructions

_until_the_exit = ExitStack()
"""It is never closed, as the script's exit handlers may write too."""


def protect_this_process(attempt: str) -> None:
    is_a_replay = Instructions.read(Path(attempt)).replay is not None
    _until_the_exit.enter_context(protected(Path(attempt).parent, same_kernels=is_a_replay))


@contextmanager
def protected(lineage: Path, *, same_kernels: bool = False) -> Iterator[None]:
    """Attempts that resume one another share the folder `lineage`, and so see the same files."""
    database = f"sqlite:///{lineage / 'mlflow.db'}"
    switches = {
        "WANDB_MODE": "disabled",
        "CLEARML_OFFLINE_MODE": "1",
        "POLYAXON_NO_OP": "true",
        "MLFLOW_TRACKING_URI": database,
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
    }
    if not same_kernels:
        switches["CUBLAS_WORKSPACE_CONFIG"] = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def start_wandb(original: Any, /, *args: Any, **options: Any) -> object:
        return original(*args, **options | {"mode": "disabled"})

    # A script's own arguments would win over the switches.
    clients: Patches = {
        "wandb": {"init": start_wandb},
        "mlflow": {"set_tracking_uri": lambda original, uri: original(database)},
    }
    with (
        mock.patch.dict(os.environ, switches),
        nullcontext() if same_kernels else _deterministic(),
        patched(FileFunctions(Overlay(lineage)).patches() | clients),
    ):
        os.environ.pop("MLFLOW_RUN_ID", None)
        os.environ.pop("MLFLOW_EXPERIMENT_ID", None)
        yield


@contextmanager
def _deterministic() -> Iterator[None]:
    """Otherwise a GPU's two unbroken runs differ, which would hide any lost state."""
    import torch
    from torch.utils import deterministic

    mode = torch.get_deterministic_debug_mode()
    with ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, mode)
        if not mode:  # A kernel without a deterministic form only warns, and memory is not filled.
            torch.set_deterministic_debug_mode("warn")
            fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]  # torch makes it a property
            stack.callback(setattr, deterministic, "fill_uninitialized_memory", fills)
            deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # as above
        yield
