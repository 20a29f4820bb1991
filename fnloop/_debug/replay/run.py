"""One run inside a replay: it begins near the step, and the process ends after that step."""

from __future__ import annotations

import bdb
import json
import math
import multiprocessing
import os
import pdb
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FunctionType
from typing import Any, Final, NoReturn, cast

import attrs
import torch

from fnloop._checkpoint.contents import configs
from fnloop._checkpoint.manager import CheckpointManager
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.specs import Rollback, Save, specs_in
from fnloop._checkpoint.stores.remote import Place, store_at
from fnloop._data.cursor import DataCursor
from fnloop._debug.fingerprints.comparing import first_difference
from fnloop._debug.rehearsal import launch
from fnloop._debug.rehearsal.records import Replay
from fnloop._debug.replay import blame
from fnloop._debug.replay.command import OUTCOME
from fnloop._debug.replay.original import copy_the_nearest, original_in
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.run import Run
from fnloop._interpreter.scopes import Scopes
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, BeforeStep
from fnloop._language.plan import AnyPlan, Stage, joined_unchecked
from fnloop._language.primitives import during, on
from fnloop._language.schedules import at
from fnloop._process.scratch import Scratch
from fnloop._state.libraries import Role, role_of
from fnloop._state.traversal import reached
from fnloop._torch import ranks
from fnloop._torch.outputs import amount, loss_of

_OWN: Final = "replay"
_AROUND_THE_STEP: Final = [
    "contextlib",
    *(f"fnloop.{name}.*" for name in ("_debug", "_distributed", "_interpreter", "_language")),
]
_SAME_LOSS: Final = 1e-5
"""The relative difference that a tracker's float32 may make."""


class ReplayedRun(Service):
    def __init__(self, attempt: Scratch, target: Replay, parts: Sequence[AnyPlan]) -> None:
        self._attempt, self._target = attempt, target
        real = {str(attempt.places[str(each)]): each for each in attempt.originals}
        folders = [str(spec.store) for spec in specs_in(parts)]
        stores = {
            Path(each): store_at(cast("Place", real[each])) for each in folders if each in real
        }
        self._folder = next(iter(stores), None)
        if target.out and self._folder is None:
            raise ValueError("--out needs the script to have an fl.checkpoint plan. Add one.")
        is_first = ranks.world()[0] == 0
        store = next(iter(stores.values()), None) if is_first else None
        self._original = original = collectives.gather(original_in(store, target))[0]
        is_unseeded = torch.initial_seed() >= launch.FIRST_SEED and not target.seeds
        if collectives.gather(is_unseeded)[0] and original.seeds:
            self._end({"seeds": [*original.seeds]})
        for folder, store in stores.items() if is_first else ():
            copy_the_nearest(store, folder, original)
        self._found: dict[str, Any] = {"lines": [], "has_failed": False}
        self._has_begun = False
        self._config = next(filter(None, (spec.config for spec in specs_in(parts))), None)
        if store is not None and not (original.reached or original.seeds):
            self._found["lines"].append(f"{store} holds no run. Check the script's arguments.")
            self._found["has_failed"] = True

    def adjusted(self, config: RunConfig, checkpoints: CheckpointManager) -> RunConfig:
        self._checkpoints, last = checkpoints, self._original.iteration
        if not self._has_begun:
            self._has_begun, begun = True, config.start.clock.iteration
            where = f"the checkpoint of iteration {begun}" if begun else "the start"
            self._found["lines"].append(f"Replayed from {where} to iteration {last}.")
            config = attrs.evolve(
                config, start=attrs.evolve(config.start, rollbacks=self._original.rollbacks)
            )
        added: list[AnyPlan] = [
            during(at(last), self._around, label=_OWN),
            on(Events.ITERATION_COMPLETED(at(last)), self._after, label=_OWN, stage=Stage.REPORT),
        ]
        if self._target.out:
            before = Events.ITERATION_COMPLETED(at(last - 1)) if last > 1 else Events.STARTED
            added.append(on(before, lambda moment: Save(), label=_OWN, stage=Stage.REPORT))
        return attrs.evolve(config, extra_plan=joined_unchecked([config.extra_plan, *added]))

    def open(self, run: Run) -> None:
        self._run = run

    def request(self) -> int:
        """What the real run decided up to its newest checkpoint is known, and stands."""
        if self._run.clock.iteration <= self._original.reached:
            self._run.requests[:] = [e for e in self._run.requests if not isinstance(e, Rollback)]
        return 0

    def end_the_script_if_cut(self) -> None:
        """This run has ended before the step, which a later one may have."""

    @contextmanager
    def _around(self, moment: BeforeStep[object]) -> Iterator[None]:
        original, lines = self._original, self._found["lines"]
        if self._target.out and self._folder:
            self._checkpoints.wait_for_the_writes()
            name = retention.name_for(retention.LATEST, original.iteration - 1, 0)
            self._found["file"] = str(self._folder / name)
        if original.skipped_for:
            lines.append(
                f"It took batch {original.batch}, which the run skipped as {original.skipped_for}."
            )
        if self._target.blame:
            self._blame(moment)
        verdict = self._verdict()
        try:
            with _debugging(self._run.config.step) if self._target.pdb else nullcontext():
                yield
        except bdb.BdbQuit:
            self._end(self._with(verdict))
        except Exception as error:
            print(launch.traceback_of(error), file=sys.stderr)
            if self._target.pdb:
                pdb.post_mortem(error.__traceback__)
            lines.append(f"The step raised {type(error).__name__}: {error}")
            self._end(self._with(verdict), together=False)
        self._verdict_before = verdict

    def _blame(self, moment: BeforeStep[object]) -> None:
        config, cursor = self._run.config, cast("DataCursor", moment._epoch.run.cursor())
        names = cursor.rows.of([self._run.clock.batches], own=True)
        call = config.step_with(self._run.clock.now)
        self._found["rows_are"] = "row of the dataset" if names else "row of the batch"
        try:
            self._found["rows"] = blame.losses_by_row(config.step, call, moment.batch, names)
        except Exception as error:
            self._found["has_failed"] = True
            self._found["lines"].append(
                "--blame needs a step that takes one row of its batch and gives a loss, but this "
                f"one raised {type(error).__name__}: {error}"
            )

    def _after(self, moment: AfterStep[object, object]) -> NoReturn:
        with suppress(TypeError):  # Not every output has a loss.
            loss = float(amount(loss_of(moment.output), "the step"))
            self._found["lines"].append(f"The step's loss is {loss:.6g}.")
        self._end(
            self._with(self._verdict_before if self._original.skipped_for else self._verdict())
        )

    def _with(self, verdict: tuple[bool, str]) -> dict[str, Any]:
        return self._found | {
            "has_failed": verdict[0] or self._found["has_failed"],
            "lines": [*self._found["lines"], verdict[1]],
        }

    def _verdict(self) -> tuple[bool, str]:
        """Whether the replay has gone another way than the real run, and the evidence."""
        cast("Scopes", self._run.clock.epoch.run.scopes).states()  # This flushes the sinks.
        begun, agreeing = self._run.config.start.clock.iteration, []
        points = [*self._attempt.logged]
        for name, entries in self._run.state.history.items():
            real = {
                each.iteration: [float(each.value)] for each in self._original.history.get(name, ())
            }
            later = (each for each in entries if each.iteration > begun and each.iteration in real)
            points += [
                (each.iteration, name, float(each.value), real[each.iteration]) for each in later
            ]
        losses = sorted(point for point in points if "loss" in point[1].lower())
        for real_place, stand_in in self._attempt.places.items():
            with suppress(FileNotFoundError, ValueError):  # It has no fingerprints to compare.
                if difference := first_difference(real_place, stand_in):
                    return True, _went_another_way(f"its fingerprints differ at {difference}")
                agreeing.append("fingerprints")
        for step, tag, value, values in losses:
            if not any(
                math.isclose(value, v, rel_tol=_SAME_LOSS) or repr(v) == repr(value) for v in values
            ):
                found = f"at step {step}, {tag} is {value:.6g} and was {values[-1]:.6g}"
                return True, _went_another_way(found)
        agreeing += ["logged losses"] * bool(losses)
        if agreeing:
            return False, f"Its {' and '.join(agreeing)} agree with the run's."
        saved = self._original.config
        if saved and self._config and (others := configs.differences(saved, self._config, ())):
            return True, _went_another_way(f"in its config, {'; '.join(others[:3])}")
        return False, "The run has no fingerprint or logged loss of these steps to compare with."

    def _end(self, found: dict[str, Any], *, together: bool = True) -> NoReturn:
        """The process ends at once, as a kill would, so that no handler takes it for an end."""
        if ranks.world()[0] == 0 or not together:
            (self._attempt.folder / OUTCOME).write_text(json.dumps(found, default=str))
        if together:
            collectives.gather(None)
        if sys.platform != "win32":  # torch would raise an error for each worker that is killed.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():  # They would outlive the replay's folder.
            worker.kill()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(not together))


def _went_another_way(evidence: str) -> str:
    return (
        f"The replay went another way than the run: {evidence}. Use the same code, arguments, data "
        "and hardware. fnloop rehearse finds what a script does not repeat."
    )


@contextmanager
def _debugging(step: object) -> Iterator[None]:
    """Stop in the first of the user's functions that the step calls, or else in the step itself."""
    functions = [
        each for each in reached(FunctionType, step) if role_of(str(each.__module__)) is Role.USER
    ]
    libraries = ["fnloop.*", "torch", "torch.*", *sys.stdlib_module_names] if functions else []
    debugger = pdb.Pdb(skip=[*_AROUND_THE_STEP, *libraries])
    debugger.reset()
    sys.settrace(debugger.trace_dispatch)
    try:
        yield
    finally:
        sys.settrace(None)
