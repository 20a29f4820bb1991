"""The trainer's default sink."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from fnloop._logging.sink import Context, Writer
from fnloop.sinks import _tensorboard

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoard(_tensorboard.TensorBoard):
    """Each new run gets a numbered folder inside the directory, and a resumed one keeps its own.

    It has its base's name, by which it finds the state of a run that wrote to the directory itself.
    """

    def open(self, context: Context, /) -> Writer[SummaryWriter]:
        if not context.resumed:
            context.notes["folder"] = self._new_folder()
        folder = os.path.join(self.directory, context.notes.get("folder", ""))
        return _tensorboard.TensorBoard(folder).open(context)

    def stored(self) -> Iterator[tuple[str, int, float]]:
        """It cannot tell which of the folders is this run's."""
        return iter(())

    def _new_folder(self) -> str:
        os.makedirs(self.directory, exist_ok=True)
        found = (re.fullmatch(r"run-(\d+)", name) for name in os.listdir(self.directory))
        numbers = itertools.count(max((int(each[1]) for each in found if each), default=0) + 1)
        while True:
            with suppress(FileExistsError):  # Another run has begun at the same time.
                os.mkdir(os.path.join(self.directory, name := f"run-{next(numbers)}"))
                return name
