"""The service that puts the random generators' states into snapshots, and restores them."""

import torch

from fnloop import _arguments as arguments
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._checkpoint.unlisted import functions_of
from fnloop._data.generators import IN_DATA, generators_of
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.run import Run
from fnloop._torch.find_state import MOST_OBJECTS
from fnloop._torch.randomness import Generators, RandomState


class GeneratorService(Service):
    _warned = False

    def open(self, run: Run) -> None:
        self._run = run
        saved = run.config.start.services.get("random")
        if isinstance(saved, RandomState):
            missing = [key for key in saved.restore(self._find()) if not key.endswith(IN_DATA)]
            if missing and self._specs():
                arguments.warn(
                    f"This run may not resume bit for bit: the saved run had the random generator "
                    f"{missing[0].rpartition(' #')[0]}, which this one does not have yet. Create "
                    "it before the run, or in fl.since."
                )

    def state(self) -> dict[str, object]:
        inner = self._run.config.parent is not None
        if inner and not torch.is_grad_enabled() and not self._specs():
            return {}  # An evaluation's draws are undone anyway.
        # The search is made each time, as a handler may have replaced a generator.
        return {"random": RandomState.capture(self._find())}

    def _specs(self) -> list[CheckpointSpec]:
        return [spec for spec in self._run.plans.specs if isinstance(spec, CheckpointSpec)]

    def _find(self) -> Generators:
        config, specs = self._run.config, self._specs()
        listed = [item for spec in specs for item in spec.objects.items()]
        found = generators_of(
            config.data, [*listed, *functions_of(config, self._run.plans.parts())]
        )
        if specs and not found.complete and not self._warned:
            self._warned = True
            arguments.warn(
                f"The search for state to save gave up after {MOST_OBJECTS:,} objects, so this run "
                "may not resume bit for bit. List each random generator and stateful object in "
                'the checkpoint\'s state, as in {"rng": rng}.'
            )
        return found
