"""The service that puts the random generators' states into snapshots, and restores them."""

import torch

from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._data import sources
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.run import Run
from fnloop._torch.randomness import RandomState


class GeneratorService(Service):
    def open(self, run: Run) -> None:
        self._run = run
        saved = run.config.start.services.get("random")
        if isinstance(saved, RandomState):
            saved.restore(sources.generators_of(run.config.data))

    def state(self) -> dict[str, object]:
        run = self._run
        saves = any(isinstance(spec, CheckpointSpec) for spec in run.plans.specs)
        if run.config.parent is not None and not saves and not torch.is_grad_enabled():
            return {}  # An evaluation's draws are undone anyway.
        return {"random": RandomState.capture(sources.generators_of(run.config.data))}
