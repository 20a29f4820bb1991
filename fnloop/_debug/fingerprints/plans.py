"""The plan that records fingerprints, and checks the iterations that a resumed run repeats."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import attrs

from fnloop import _arguments as arguments
from fnloop._debug.fingerprints import files
from fnloop._debug.fingerprints.comparing import Difference, differing
from fnloop._debug.fingerprints.parts import Fingerprinter
from fnloop._language.events import Events, Trigger, chosen_iterations
from fnloop._language.filters import Filter
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._process import scratch
from fnloop._state.objects import state_dicts
from fnloop._state.objects.stateful import Stateful


def fingerprint(
    folder: str | os.PathLike[str],
    state: Mapping[str, object],
    when: Filter | Trigger[AfterStep[object, object]] = Events.ITERATION_COMPLETED,
) -> Plan[object, object]:
    """Record digests of the batch, the random states, the output and each tensor of the objects.

    `first_difference` compares two such folders. A resumed run compares the iterations that it
    repeats with their record, and warns of the first that differs.

    Args:
        folder: A local folder, in which each rank appends to a file. It may be the checkpoints'.
        state: The objects by name, as for `checkpoint`.
        when: The iterations to record. The others cost nothing.

    Example:
        >>> result = fl.Loop(abs).run([1, 2], fl.fingerprint("runs/a", {"model": nn.Linear(2, 1)}))
    """
    example = 'fl.fingerprint("runs/a", {"model": model}, when=every(100))'
    path = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if "://" in arguments.text(path, "The folder for fingerprints", example):
        raise ValueError(f"Fingerprints need a local folder, got a URL. For example: {example}")
    objects = state_dicts.named(state, example)
    if taken := objects.keys() & {"batch", "output", "random"}:
        raise ValueError(f"The key {min(taken)!r} is reserved. Give that object another.")
    chosen = Events.ITERATION_COMPLETED(chosen_iterations(when, "fingerprint()", example))
    held = scope(_Settings(scratch.for_writing(Path(path)), objects).open, name="fingerprint")

    def record(moment: AfterStep[object, object]) -> None:
        moment.resource(held).record(moment)

    return plan(held, on(chosen, record, label="fingerprint", stage=Stage.REPORT, commands=False))


@attrs.frozen(eq=False)
class _Settings:
    folder: Path
    objects: Mapping[str, Stateful]

    def open(self, moment: Moment) -> AbstractContextManager[_Recorder]:
        return closing(_Recorder(self, moment))


class _Recorder:
    def __init__(self, settings: _Settings, moment: Moment) -> None:
        self._path = files.path_for(settings.folder, moment.rank)
        self._file = files.Appender(self._path)
        self._fingerprinter = Fingerprinter(settings.objects)
        self._run, self._ranks = secrets.token_hex(8), moment.world_size
        self._earlier: dict[int, files.Fingerprint] = {}
        """What the interrupted run had recorded after its checkpoint."""

    def record(self, moment: AfterStep[object, object]) -> None:
        parts = self._fingerprinter.parts({"batch": moment.batch}, {"output": moment.output})
        self._file.write(self._run, len(moment.rollbacks), moment.iteration, parts)
        earlier = self._earlier.pop(moment.iteration, None)
        comparable = earlier and earlier.rollbacks == len(moment.rollbacks)
        if earlier and comparable and (names := differing(parts, earlier.parts())):
            self._earlier.clear()
            arguments.warn(
                "This run has not resumed bit for bit: it differs from the interrupted run at "
                f"{Difference(moment.iteration, moment.rank, names)}. Unless the script was "
                "changed, find the cause with: fnloop rehearse script.py"
            )

    def state_dict(self) -> dict[str, object]:
        own = {"run": self._run, "ranks": self._ranks, "offset": self._file.mark()}
        return own | self._fingerprinter.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._fingerprinter.load_state_dict(state)
        if state["ranks"] == self._ranks:  # Other ranks have other batches, and say so.
            self._run = state["run"]
            found = files.read(self._path, state["offset"])
            self._earlier = {each.iteration: each for each in found if each.run == self._run}

    def close(self) -> None:
        self._file.close()
