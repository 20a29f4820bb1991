"""What a run was started with."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Final

from fnloop import _secrets as secrets

_SECONDS_FOR_GIT: Final = 5


def command() -> list[str]:
    return secrets.hidden([*map(str, sys.argv)])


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
