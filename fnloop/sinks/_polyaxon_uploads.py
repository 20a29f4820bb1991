"""Sending a Polyaxon run's folder to its server."""

from __future__ import annotations

import os
import shlex
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Final

from fnloop._process import background
from fnloop.sinks import _polyaxon_compat as compat

if TYPE_CHECKING:
    from traceml.tracking import Run

SECONDS_BETWEEN_UPLOADS: Final = 10.0


def take_over(run: Run, warn: Callable[[str], None]) -> Uploader | None:
    """Replace the client's uploading thread, if it has one.

    That thread takes a file for sent after a connection error, and dies of any other error.
    """
    theirs = compat.sidecar(run)
    if theirs is None:
        return None
    if isinstance(theirs, Uploader):
        theirs.warn = warn
        return theirs
    if theirs.is_alive():
        theirs.close()
    ours = Uploader(run, warn)
    compat.replace_sidecar(run, ours)
    return ours


class Uploader:
    """Keeps the server's copy up to date until the client, as it ends its run, calls `close`."""

    def __init__(self, run: Run, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.closed = threading.Event()
        self.files_sent = 0
        self._run = run
        self._folder = Path(run.get_artifacts_path() or "").absolute()
        # Each file that the server may have, with the last version that it confirmed, if any.
        self._sent: dict[Path, tuple[int, int] | None] = {}
        self._reported = False
        self._thread = background.repeat(
            "fnloop uploads", SECONDS_BETWEEN_UPLOADS, self._update_or_warn, self.closed
        )

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._thread.join()
        if self._update() and (errors := self._update()):
            run = self._run
            where = ["--project", f"{run.owner}/{run.project}", "--uid", str(run.run_uuid)]
            command = shlex.join([*where, "--path-from", str(self._folder), "--path-to", "/"])
            self.warn(
                f"Polyaxon's last upload failed: {errors[0]!r:.200}. "
                f"Send the run's files with: polyaxon ops upload {command}"
            )

    def _update_or_warn(self) -> None:
        if (errors := self._update()) and not self._reported:
            self._reported = True
            self.warn(
                f"Polyaxon failed to upload: {errors[0]!r:.200}. Training goes on, and it "
                "tries again. Check that its server can be reached."
            )

    def _update(self) -> list[Exception]:
        """The curves go first, and one file's error does not hold up the others."""
        errors, curves = [], self._folder / "events"
        paths = {*self._files(), *self._sent}
        for path in sorted(paths, key=lambda path: (not path.is_relative_to(curves), path)):
            try:
                self._update_file(path)
            except Exception as error:
                errors.append(error)
        try:
            self._run.sync_artifacts_and_summaries()
        except Exception as error:
            errors.append(error)
        return errors

    def _files(self) -> list[Path]:
        found = []
        for folder, folders, names in os.walk(self._folder):
            folders[:] = [name for name in folders if name != ".git"]
            found += [Path(folder, name) for name in names]
        return found

    def _update_file(self, path: Path) -> None:
        name = path.relative_to(self._folder).as_posix()
        with suppress(FileNotFoundError):
            status = path.stat()
            version = status.st_mtime_ns, status.st_size
            # The path is noted first, as the server may store the file and fail to reply.
            if self._sent.setdefault(path, None) != version:
                folder = name.rpartition("/")[0]
                reply = self._run.upload_artifact(str(path), folder, show_progress=False)
                if reply is not None:
                    reply.raise_for_status()
                self.files_sent += self._sent[path] is None
                self._sent[path] = version
            return
        if path in self._sent:
            self._delete(name)
            del self._sent[path]

    def _delete(self, name: str) -> None:
        """The server gives the same error for a file that is gone and for a failure."""
        try:
            self._run.delete_artifact(name)
        except Exception:
            folder, _, file = name.rpartition("/")
            listing = self._run.get_artifacts_tree
            # While the server's store is down, it lists every folder as empty.
            if not listing("").dirs or file in (listing(folder).files or ()):
                raise
