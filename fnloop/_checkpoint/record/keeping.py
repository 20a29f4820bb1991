"""Keeping a run's record up to date. A failure to write it never ends the run."""

import itertools
import json
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, Final

import torch

from fnloop import _arguments as arguments
from fnloop import _secrets as secrets
from fnloop._checkpoint.contents import devices
from fnloop._checkpoint.format.files import FORMAT
from fnloop._checkpoint.format.snapshots import HistoryRows
from fnloop._checkpoint.record import contents, facts
from fnloop._checkpoint.stores.protocol import Store
from fnloop._checkpoint.stores.remote import store_for_any_file
from fnloop._checkpoint.targets import CheckpointTarget
from fnloop._distributed import collectives
from fnloop._interpreter.run import Run
from fnloop._language.clock import Clock
from fnloop._process import background, deadlines
from fnloop._torch import environment, ranks

_SECONDS_TO_WAIT: Final = 10.0
_LONGEST_REASON: Final = 2000


class RecordKeeper:
    """It lasts for one call of `run`, across its rollbacks. Only rank 0's has a record."""

    def __init__(self) -> None:
        self.record: dict[str, Any] = {}
        """It is replaced and never changed, as other threads read it."""
        self._stores: list[Store] = []
        self._has_begun = False
        self._done = threading.Event()
        self._problem: str | None = None

    def begin(
        self, run: Run, targets: Sequence[CheckpointTarget], saved: Mapping[str, Any] | None
    ) -> None:
        """`saved` is the record in the file that the run resumes from. All ranks call this."""
        self._now: Callable[[], Clock] = run.clock.now
        self._done = threading.Event()
        seeds = [] if self._has_begun else collectives.gather(torch.initial_seed())
        self._has_begun = True
        if ranks.world()[0]:
            return
        stores = (store_for_any_file(target.spec.store) for target in targets)
        self._stores, self._worker = [*filter(None, stores)], background.Worker("fnloop-record")
        found = self._wait_for(self._worker.submit(self._earlier_record))
        self.record = self.record or _first(run, targets, found or saved or {}, seeds)
        self._rows = HistoryRows()
        self.note(run)
        self.write()
        if self._stores:
            background.repeat(
                "fnloop-record", contents.SECONDS_BETWEEN_WRITES, self.write, self._done
            )

    def _earlier_record(self) -> dict[str, Any] | None:
        """A file of that name that the script has written is left alone."""
        found = {store: contents.read(store) for store in self._stores}
        self._stores = [s for s, own in found.items() if own or contents.NAME not in s.names()]
        return next(filter(None, found.values()), None)

    def note(self, run: Run) -> None:
        if self.record:
            history = run.state.history.items()
            metrics = {k: contents.extremes(self._rows.of(k, v)) for k, v in history if v}
            self.record = self.record | {"metrics": metrics, "progress": run.clock.now()._asdict()}

    def end(self, status: str, reason: object) -> None:
        if self.record:
            text = secrets.hidden(str(reason))[:_LONGEST_REASON]
            end = {"time": contents.now(), "iteration": self._now().iteration}
            *earlier, own = self.record["starts"]
            own = own | {"end": end | {"status": status, "reason": text}}
            self.record = self.record | {"starts": [*earlier, own]}
            self.write()

    def write(self) -> None:
        self._wait_for(self._worker.submit(self._write) if self._stores else None)

    def _write(self) -> None:
        record = self.record | {"updated": contents.now(), "progress": self._now()._asdict()}
        data = json.dumps(contents.for_json(record), indent=1).encode()
        for store in [*self._stores]:
            try:
                store.save(contents.NAME, lambda file: file.writelines([data]), {})
                self._problem = None
            except Exception as error:
                self._problem = f"{contents.NAME} could not be written to {store} ({error})."

    def close(self, *, has_failed: bool) -> None:
        """The stores are about to be released, for good or for a rollback."""
        self._done.set()
        self._wait_for(self._worker.submit(int) if self._stores else None)
        # A thread may outlive the run by a moment, and must not keep its model in memory.
        self._stores, self._now = [], itertools.repeat(self._now()).__next__
        if self._problem and not has_failed:
            arguments.warn(f"{self._problem} The checkpoints are not affected.")

    def _wait_for(self, work: futures.Future[Any] | None) -> Any:
        if work is None or any(str(store) in deadlines.given_up for store in self._stores):
            return None
        seconds = min(_SECONDS_TO_WAIT, deadlines.timeout())
        if background.wait(lambda tick: futures.wait([work], tick).done, seconds):
            with suppress(Exception):  # The next write reports what is wrong with the store.
                return work.result()
        return None


def _first(
    run: Run, targets: Sequence[CheckpointTarget], earlier: Mapping[str, Any], seeds: list[int]
) -> dict[str, Any]:
    identity, code = run.config.start.identity, {"command": facts.command(), "git": facts.git()}
    last_seen = {
        "time": earlier.get("updated"),
        "iteration": earlier.get("progress", {}).get("iteration"),
    }
    killed = {"end": last_seen | {"status": "killed", "reason": "it left no word of its end"}}
    start = {"time": contents.now(), "iteration": run.clock.iteration, "end": None}
    start |= code | {"host": socket.gethostname(), "pid": os.getpid()}
    seeds = earlier["seeds"] if earlier.get("identity") == identity else seeds
    used = {
        name for t in targets for names in devices.of(t.spec.objects).values() for name in names
    }
    return {
        contents.MARK: FORMAT,
        "identity": identity,
        **code,
        "config": next(filter(None, (target.config for target in targets)), None),
        "seed": seeds[0],
        "seeds": seeds,
        "versions": environment.versions(),
        "devices": sorted(
            {environment.device_name(torch.device(name)) for name in used or ["cpu"]}
        ),
        "threads": torch.get_num_threads(),
        "limits": {
            name: getattr(run.config.limits, name) for name in ("epochs", "iterations", "samples")
        },
        "starts": [*(e if e["end"] else e | killed for e in earlier.get("starts", ())), start],
        "updated": contents.now(),
    }
