"""Replacements for the functions that read and write files, which go through an `Overlay`."""

import errno
import functools
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Self

from fnloop._debug.rehearsal.overlay import Overlay
from fnloop._debug.rehearsal.patching import Patches, Replacement

_CHANGES: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class FileFunctions:
    """Each method gets the function that it replaces, and then that function's arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._thread = threading.local()
        self._folders: dict[int, str] = {}
        """The paths of open folders, for the calls that take `dir_fd`."""

    def patches(self) -> Patches:
        read, change = self._reading(0, "path"), self._changing(0, "path", keeps_content=True)
        methods: Patches = {
            "io": {"open": self._open},
            "os": {
                "open": self._open_descriptor,
                **dict.fromkeys(("stat", "access"), read),
                **dict.fromkeys(("lstat", "readlink"), self._reading(0, "path", follow=False)),
                **dict.fromkeys(("chmod", "utime", "truncate"), change),
                **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
                **dict.fromkeys(("rename", "replace"), self._rename),
                **dict.fromkeys(("link", "symlink"), self._link),
                **dict.fromkeys(("listdir", "scandir"), self._list),
                "mkdir": self._make_folder,
            },
            # These open their files natively.
            "sqlite3": {"connect": self._changing(0, "database", keeps_content=True)},
            "torch.serialization": {"save": self._changing(1, "f"), "load": self._reading(0, "f")},
            "torch.jit": {
                "ScriptModule.save": self._changing(1, "f"),
                "RecursiveScriptModule.save": self._changing(1, "f"),
                "load": self._reading(0, "f"),
            },
            "torch.export": {"save": self._changing(1, "f"), "load": self._reading(0, "f")},
            "torch.profiler": {"profile.export_chrome_trace": self._changing(1, "path")},
            "safetensors": {
                "serialize_file": self._changing(1, "filename"),
                "safe_open": self._reading(0, "filename"),
            },
        }
        return {
            module: {name: functools.partial(self._call, each) for name, each in named.items()}
            for module, named in methods.items()
        }

    def _call(self, method: Replacement, original: Any, /, *args: Any, **options: Any) -> Any:
        """A method and the overlay see the real files."""
        if getattr(self._thread, "is_inside", False):
            return original(*args, **options)
        with self._inside(True):
            return method(original, *args, **options)

    @contextmanager
    def _inside(self, is_inside: bool) -> Iterator[None]:
        self._thread.is_inside = is_inside
        try:
            yield
        finally:
            self._thread.is_inside = not is_inside

    def _path(self, given: Any, folder: int | None = None, *, follow: bool = True) -> str | None:
        """It is `None` for a descriptor, a stream or a name that is no file's."""
        if not isinstance(given, str | bytes | os.PathLike) or given in ("", b"", ":memory:"):
            return None
        base = "" if folder is None else self._folders.get(folder)
        name = os.fsdecode(given)
        if base is None or name.startswith(("file:", "/dev/", "/proc/")):
            return None
        base = base or ("" if os.path.isabs(name) else os.getcwd())
        return self._overlay.resolved(os.path.join(base, name), follow=follow)

    def _reading(self, index: int, keyword: str, *, follow: bool = True) -> Replacement:
        return self._redirecting(index, keyword, self._overlay.to_read, follow)

    def _changing(self, index: int, keyword: str, *, keeps_content: bool = False) -> Replacement:
        place = functools.partial(self._overlay.to_write, keeps_content=keeps_content)
        return self._redirecting(index, keyword, place, True)

    def _redirecting(
        self, index: int, keyword: str, place: Callable[[str], str], follow: bool
    ) -> Replacement:
        def call(original: Any, /, *args: Any, **options: Any) -> Any:
            given: Any = args[index] if index < len(args) else options.get(keyword)
            follows = options.get("follow_symlinks", follow)
            path = self._path(given, options.get("dir_fd"), follow=follows)
            if path and ((actual := place(path)) != path or os.path.realpath(given) != path):
                if index < len(args):
                    args = (*args[:index], actual, *args[index + 1 :])
                else:
                    options[keyword] = actual
            return original(*args, **options)

        return call

    def _open(
        self, original: Any, /, file: Any, mode: str = "r", *args: Any, **options: Any
    ) -> Any:
        """An opener keeps the file's `name`. One of the caller's own goes through `os.open`."""
        if self._path(file) and len(args) < 6 and options.get("opener") is None:
            options["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        with self._inside(False):
            return original(file, mode, *args, **options)

    def _open_descriptor(
        self, original: Any, /, path: Any, flags: int, *args: Any, **options: Any
    ) -> int:
        actual = resolved = self._path(path, options.get("dir_fd"))
        if resolved:
            actual = self._overlay.to_read(resolved)
            is_there = os.path.exists(actual)
            if flags & _CHANGES and (not flags & os.O_EXCL if is_there else flags & os.O_CREAT):
                actual = self._overlay.to_write(resolved, keeps_content=not flags & os.O_TRUNC)
        with _naming(path):
            descriptor: int = original(actual or path, flags, *args, **options)
        self._folders.pop(descriptor, None)
        if resolved and os.path.isdir(resolved):
            self._folders[descriptor] = resolved
        return descriptor

    def _remove(self, original: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        resolved = self._path(path, dir_fd, follow=False)
        if not (resolved and self._overlay.is_original(resolved)):
            original(path, dir_fd=dir_fd)
            return
        actual = self._require(resolved)
        is_a_folder = os.path.isdir(actual) and not os.path.islink(actual)
        if is_a_folder != (original.__name__ == "rmdir"):
            raise _error(errno.EISDIR if is_a_folder else errno.ENOTDIR, path)
        if is_a_folder and self._list(os.listdir, resolved):
            raise _error(errno.ENOTEMPTY, path)
        self._overlay.remove(resolved)

    def _rename(self, original: Any, /, src: Any, dst: Any, **options: Any) -> None:
        overlay = self._overlay
        old = self._path(src, options.get("src_dir_fd"), follow=False)
        new = self._path(dst, options.get("dst_dir_fd"), follow=False)
        if not (old and new) or old == new:
            original(src, dst, **options)
            return
        actual = self._require(old)
        if not (overlay.is_original(old) or overlay.is_original(new)):
            original(old, overlay.to_write(new, keeps_content=False))
            for inner in () if os.path.islink(new) else Path(new).rglob("*"):
                overlay.note_as_created(str(inner))
        elif os.path.isdir(actual) and not os.path.islink(actual):
            with self._inside(False):
                if os.path.exists(new):
                    os.rmdir(new)
                shutil.copytree(old, new, symlinks=True)
                shutil.rmtree(old)
        else:
            target = overlay.to_write(new, keeps_content=False)
            if os.path.lexists(target):
                os.unlink(target)
            shutil.copy2(actual, target, follow_symlinks=False)
            self._remove(os.unlink, old)

    def _link(self, original: Any, /, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        if new := self._path(dst, options.get("dir_fd", options.get("dst_dir_fd")), follow=False):
            if os.path.lexists(self._overlay.to_read(new)):
                raise _error(errno.EEXIST, dst)
            dst = self._overlay.to_write(new, keeps_content=False)
        old = self._path(src, options.get("src_dir_fd")) if original.__name__ == "link" else None
        if old and self._overlay.is_original(old):  # A hard link would let the original be changed.
            shutil.copy2(self._require(old), dst)
        else:
            original(src, dst, *args, **options)

    def _make_folder(self, original: Any, /, path: Any, *args: Any, **options: Any) -> None:
        resolved = self._path(path, options.get("dir_fd"), follow=False)
        if resolved and self._overlay.to_read(resolved) != resolved and os.path.isdir(resolved):
            self._overlay.show_again(resolved)
            return
        if resolved and not os.path.lexists(resolved):
            self._overlay.to_write(resolved, keeps_content=False)
        original(path, *args, **options)

    def _list(self, original: Any, /, path: Any = ".") -> Any:
        folder = self._folders.get(path) if isinstance(path, int) else self._path(path or ".")
        if not folder:
            return original(path)
        self._require(folder)

        def is_there(entry: Any) -> bool:
            name = os.fsdecode(getattr(entry, "name", entry))
            return os.path.lexists(self._overlay.to_read(os.path.join(folder, name)))

        found = [*filter(is_there, original(path))]
        return found if original.__name__ == "listdir" else _Entries(found)

    def _require(self, path: str) -> str:
        if not os.path.lexists(actual := self._overlay.to_read(path)):
            raise _error(errno.ENOENT, path)
        return actual


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter([])


def _error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), path)


@contextmanager
def _naming(path: object) -> Iterator[None]:
    """An error names the file as the script did."""
    try:
        yield
    except OSError as error:
        error.filename = path
        raise
