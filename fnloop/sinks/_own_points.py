"""Following what users write through a `SummaryWriter`, which a restart marker must spare."""

from __future__ import annotations

from typing import Any, Final
from weakref import WeakKeyDictionary

from fnloop.sinks._tensorboard_compat import watch_summaries

_by_client: Final[WeakKeyDictionary[object, OwnPoints]] = WeakKeyDictionary()


class OwnPoints:
    """The highest step that users wrote. It outlasts a run, for points between runs."""

    def __init__(self, client: Any) -> None:
        self._idle = {"theirs": "-1"}
        self._notes = self._idle
        watch_summaries(client, self._note)
        _by_client[client] = self

    @staticmethod
    def of(client: object) -> OwnPoints:
        return _by_client.get(client) or OwnPoints(client)

    def begin(self, notes: dict[str, str]) -> None:
        """Keep their highest step in a run's notes, as `"theirs"`."""
        self._notes = notes
        self._note(int(self._idle["theirs"]))
        self._idle["theirs"] = "-1"

    def end(self) -> None:
        self._notes = self._idle

    def _note(self, step: int) -> None:
        self._notes["theirs"] = str(max(int(self._notes.get("theirs", -1)), step))
