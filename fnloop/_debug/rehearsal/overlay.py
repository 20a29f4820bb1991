"""A copy-on-write view of the file system, in which a script cannot harm the files that it finds.

New files are made where the script asks, so that other programs and native libraries find them.
All of the view's state is on the disk, as the processes of one lineage share it.
"""

import hashlib
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Final

_SYSTEM: Final = ("/dev/", "/proc/", "/sys/")
_MOST_LINKS: Final = 40


class Overlay:
    """Its methods take absolute paths, and must run while the file functions are not redirected."""

    def __init__(self, lineage: Path) -> None:
        self._free = (f"{os.path.realpath(lineage.parent)}{os.sep}", *_SYSTEM)
        self._copies, self._removed, self._created = (
            os.path.join(lineage, name) for name in ("copies", "removed", "created")
        )
        for folder in (self._copies, self._removed, self._created):
            os.makedirs(folder, exist_ok=True)

    def resolved(self, path: str, *, follow: bool) -> str:
        """The path without links in its folders, and with `follow` also in its last part."""
        for _ in range(_MOST_LINKS):
            folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
            path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
            if not (follow and os.path.islink(link := self.to_read(path))):
                break
            path = os.path.join(os.path.dirname(path), os.readlink(link))
        return path

    def to_read(self, path: str) -> str:
        """Where the file is. A removed one's place does not exist."""
        copy = _entry(self._copies, path)
        hidden = os.path.lexists(copy) or os.path.exists(_entry(self._removed, path))
        return copy if hidden else path

    def to_write(self, path: str, *, keeps_content: bool) -> str:
        """Where the file may be changed or created."""
        if not self.is_original(path):
            if not os.path.lexists(path):
                self.note_as_created(path)
            return path
        copy = _entry(self._copies, path)
        if self.to_read(path) == path:
            if os.path.isdir(path) and not os.path.islink(path):
                return path
            partial = f"{copy}.{os.getpid()}"
            if keeps_content:
                shutil.copy2(path, partial, follow_symlinks=False)
            else:
                Path(partial).touch()
            os.replace(partial, copy)
        return copy

    def note_as_created(self, path: str) -> None:
        if not path.startswith(self._free):
            Path(_entry(self._created, path)).write_bytes(os.fsencode(path))

    def is_original(self, path: str) -> bool:
        """Whether it was there before the script. Devices and pipes need no protection."""
        if path.startswith(self._free) or not os.path.lexists(path):
            return False
        if stat.S_IFMT(os.lstat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False
        # What a native library has put into a folder of the script's is the script's too.
        places = (path, *map(str, Path(path).parents))
        return not any(os.path.exists(_entry(self._created, each)) for each in places)

    def remove(self, path: str) -> None:
        """Hide an original."""
        Path(_entry(self._removed, path)).touch()
        Path(_entry(self._copies, path)).unlink(missing_ok=True)

    def show_again(self, path: str) -> None:
        """Undo the removal of a folder. What was in it stays hidden."""
        os.unlink(_entry(self._removed, path))

    def discard_new_files(self, since: float) -> None:
        """Delete what the script has created and written after this time, and its empty folders."""
        created = (os.fsdecode(entry.read_bytes()) for entry in Path(self._created).iterdir())
        for path in sorted(created, reverse=True):
            with suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                elif os.lstat(path).st_ctime >= since:
                    os.unlink(path)


def _entry(folder: str, path: str) -> str:
    """The suffix stays, as some writers go by it."""
    suffix = os.path.splitext(path)[1][:16]
    return os.path.join(folder, hashlib.sha256(os.fsencode(path)).hexdigest() + suffix)
