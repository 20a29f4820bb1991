"""The service that puts the random generators' states into snapshots, and restores them."""

import torch

from fnloop._checkpoint.contents.unlisted import functions_of
from fnloop._checkpoint.specs import saving_specs_in, specs_in
from fnloop._data.generators import around, generators_in
from fnloop._interpreter.protocols import Service
from fnloop._interpreter.run import Run
from fnloop._language.plan import AnyPlan
from fnloop._state.searches import Search
from fnloop._state.traversal import Traversal
from fnloop._torch.randomness import Generators, RandomState


class GeneratorService(Service):
    def open(self, run: Run) -> None:
        self._run, self._search = run, Search[Generators]()
        self._parts: list[AnyPlan] = []
        saved = run.config.start.services.get("random")
        if isinstance(saved, RandomState):
            saved.restore(self._find())

    def state(self) -> dict[str, object]:
        inner = self._run.config.parent is not None
        if inner and not torch.is_grad_enabled() and not saving_specs_in(self._run.plans.specs):
            return {}  # An evaluation's draws are undone anyway.
        return {"random": RandomState.capture(self._find())}

    def _find(self) -> Generators:
        if (parts := self._run.plans.parts()) != self._parts:
            self._parts, self._search = parts, Search()
        # Without checkpoints, a run takes no second snapshot that could use the search.
        if not self._run.plans.specs:
            return generators_in(self._traversal().nodes.values())
        return self._search.found(self._traversal, generators_in)

    def _traversal(self) -> Traversal:
        config, specs = self._run.config, saving_specs_in(self._run.plans.specs)
        listed = [item for spec in specs for item in spec.objects.items()]
        roots = [*listed, *functions_of(config, self._run.plans.parts())]
        return around(config.data, roots, [each for s in specs_in(specs) for each in s.unsaved])
