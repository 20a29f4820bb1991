"""What a run was started with."""

import functools
import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Final

import torch

from fnloop import _secrets as secrets

_SECONDS_FOR_GIT: Final = 5


def command() -> list[str]:
    return secrets.hidden([*map(str, sys.argv)])


@functools.cache
def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__), "python": platform.python_version()}
    with suppress(PackageNotFoundError):  # A checkout that is not installed has none.
        found["fnloop"] = version("fnloop")
    return found


def git() -> dict[str, object] | None:
    """The commit of the script's repository, and whether tracked files differ from it."""
    script = Path(sys.argv[0] if sys.argv else "")
    return _git_in(script.resolve().parent if script.is_file() else Path.cwd())


@functools.cache
def _git_in(folder: Path) -> dict[str, object] | None:
    """The answer is kept, as the process goes on with the code that it has imported."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.check_output(
            status, cwd=folder, stderr=subprocess.DEVNULL, timeout=_SECONDS_FOR_GIT
        ).splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    has_changes = any(not line.startswith(b"#") for line in lines)
    return {"commit": lines[0].split()[-1].decode(), "changed": has_changes}


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.processor() or platform.machine()})"
    ask = getattr(getattr(torch, device.type, None), "get_device_name", str)
    return str(ask(device))
