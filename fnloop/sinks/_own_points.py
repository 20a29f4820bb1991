"""Following what users write through a `SummaryWriter`, which a restart marker must spare."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any


class OwnPoints:
    """Stays on its writer, as points come between runs too, and `close()` renews its file."""

    def __init__(self, client: Any) -> None:
        self._idle = {"theirs": "-1"}
        self._notes = self._idle
        self._file_writer: Callable[[], Any] = client._get_file_writer
        client._get_file_writer, client._fnloop_points = self._watched, self

    @staticmethod
    def of(client: object) -> OwnPoints:
        return getattr(client, "_fnloop_points", None) or OwnPoints(client)

    def begin(self, notes: dict[str, str]) -> None:
        """Keep their highest step in a run's notes, as `"theirs"`."""
        self._notes = notes
        self._note(int(self._idle["theirs"]))
        self._idle["theirs"] = "-1"

    def end(self) -> None:
        self._notes = self._idle

    def _note(self, step: int) -> None:
        self._notes["theirs"] = str(max(int(self._notes.get("theirs", -1)), step))

    def _watched(self) -> object:
        file = self._file_writer()
        if "add_summary" not in vars(file):
            file.add_summary = partial(self._add, file.add_summary)
        return file

    def _add(
        self,
        add: Callable[..., None],
        summary: object,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        add(summary, global_step, walltime)
        self._note(int(global_step or 0))
