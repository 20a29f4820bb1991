"""A file that says which run a place belongs to."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

import psutil

from fnloop._process import background

HEARTBEAT_SECONDS = 5.0


class Lease:
    """Where there are no locks, a live run also keeps changing the file."""

    _live: ClassVar[set[str]] = set()
    """The runs of this process, which need no watching."""

    def __init__(
        self,
        read: Callable[[], bytes],
        write: Callable[[bytes], object],
        remove: Callable[[], object],
    ) -> None:
        self._read, self._write, self._remove = read, write, remove
        self._run = uuid.uuid4().hex

    def is_held(self) -> bool:
        """Whether a live run has it. Finding that a run elsewhere is dead takes a while."""
        if (first := self._holder()) is None:
            return False
        if first.get("run") in self._live:
            return True
        pid, is_here = first.get("pid"), first.get("host") == socket.gethostname()
        if is_here and isinstance(pid, int) and not psutil.pid_exists(pid):
            return False
        for _ in range(12):
            time.sleep(HEARTBEAT_SECONDS / 4)
            if (latest := self._holder()) != first:
                return latest is not None
        return False

    def require_own(self, place: object) -> None:
        holder = self._holder()
        if holder is None:
            raise FileNotFoundError(
                f"{place} was deleted, emptied or moved while this run was saving to it, so the "
                "run ends. To go on, put the files back and start it again."
            )
        if holder.get("run", self._run) != self._run:
            raise RuntimeError(
                f"Another run has taken over {place}: it was deleted and used again, both runs "
                "began at once, or this one was out of reach for a while. Let that run go on, or "
                "give each a folder of its own."
            )

    @contextmanager
    def kept(self, *, renewed: bool) -> Iterator[None]:
        done, process = threading.Event(), os.getpid()

        def beat() -> None:
            with suppress(Exception):  # An outage or a loss shows in the next write.
                self.require_own(None)
                self._renew()

        self._renew()
        heart = renewed and background.repeat("fnloop-lease", HEARTBEAT_SECONDS, beat, done)
        self._live.add(self._run)
        try:
            yield
        finally:
            self._live.discard(self._run)
            done.set()
            if heart:
                heart.join()
            with suppress(Exception):  # A lease that stays behind only costs the next run a wait.
                self.require_own(None)
                if os.getpid() == process:
                    self._remove()

    def _renew(self) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "run": self._run}
        self._write(json.dumps({**holder, "beat": uuid.uuid4().hex}).encode())

    def _holder(self) -> dict[str, object] | None:
        try:
            holder = json.loads(self._read())
        except FileNotFoundError:
            return None
        except ValueError:  # It is being written.
            return {}
        return holder if isinstance(holder, dict) else {}
