"""The stores that a run has reserved, and the file in them that it starts from."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypeAlias

import attrs
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._checkpoint import gradients, restore, retention, settings
from fnloop._checkpoint.format import files
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._checkpoint.stores.remote import local_file
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._language.clock import Limits
from fnloop._language.plan import AnyPlan
from fnloop._torch import compat, ranks

Start: TypeAlias = Result | str | os.PathLike[str] | None


class CheckpointTarget:
    """The reserved store and the pending save of one checkpoint plan."""

    def __init__(self, spec: CheckpointSpec) -> None:
        self.spec = spec
        self.prefix = retention.prefix_for(*spec.ranking) if spec.ranking else retention.LATEST
        held = spec.objects.items()
        self._optimizers = {key: each for key, each in held if isinstance(each, Optimizer)}
        self.settings = {key: settings.of(o.param_groups) for key, o in self._optimizers.items()}
        """Each optimizer's settings at the start of the original run, to detect changes."""
        self._at_the_start: dict[str, settings.Settings] = {}
        self.pending_score: float | None = None
        """The score of a save that is waiting for the boundary."""
        self.retention: retention.Retention | None = None
        """Only rank 0 writes files, so this is `None` on other ranks."""
        with ExitStack() as stack:
            if ranks.world()[0] == 0:
                stack.enter_context(spec.store.reserve(self.prefix))
                self.retention = retention.Retention(spec.store, self.prefix, spec.keep)
            self.unused_gradients = {
                key: gradients.Unused(each)
                for key, each in self._optimizers.items()
                if not spec.ranking and compat.takes_step_hooks(each)
            }
            for each in self.unused_gradients.values():
                stack.callback(each.close)
            self._reservation = stack.pop_all()

    def is_due(self) -> bool:
        """Whether a save is pending. A score that would not be kept is dropped here."""
        score, ranking = self.pending_score, self.spec.ranking
        if (
            score is not None
            and ranking
            and not (self.retention and self.retention.would_keep(score))
        ):
            self.pending_score = None
        return self.pending_score is not None

    def begin(self) -> None:
        """Note the settings after loading. Any later change to them is the run's own."""
        self._at_the_start = {k: settings.of(o.param_groups) for k, o in self._optimizers.items()}

    def close(self) -> None:
        for key, before in self._at_the_start.items():
            settings.remember(self._optimizers[key], before)
        self._reservation.close()

    @property
    def entries(self) -> list[retention.Entry]:
        return self.retention.entries if self.retention else []

    def later_file(self, begun: int | None) -> files.File | None:
        """The newest intact file, if that is ahead of the given start."""
        name, file = None, None
        if self.retention and self.entries and (begun is None or self.entries[0].iteration > begun):
            name, file = self.retention.newest_intact()
        name = collectives.gather(name)[0]
        if name and file is None:
            # Rank 0 has verified the shards. The file itself may be this rank's own download.
            file = files.read(self.spec.store.fetch(name), verify_shards=False)
        return file if file and (begun is None or file.ours["iteration"] > begun) else None

    def refuse_another_runs_files(self, identity: str | None, begun: int | None) -> None:
        """Refuse a store with files that this run might delete, or that lie beyond its start."""
        if not (self.retention and self.entries):
            return
        first, ranking = self.entries[0], self.spec.ranking
        in_the_way = not ranking and first.iteration > (begun or 0)
        if identity and not in_the_way and self.retention.owner() in (identity, None):
            return
        found = f"{self.spec.store} holds {first.name} of another run"
        if ranking:
            raise FileExistsError(
                f"{found}, which this one might delete. Name another folder, remove the best "
                "files, or resume that run with fl.checkpoint(..., resume=True)."
            )
        raise FileExistsError(
            f"{found}. To resume it, add the checkpoint before the run, with resume=True and "
            "without start=. To begin anew, name another folder."
        )


@attrs.frozen
class Found:
    """What a run resumes from."""

    result: Result
    saved_limits: Limits | None = None
    """The limits of the run that wrote the file, if the start is a file."""


def find_start(
    targets: Sequence[CheckpointTarget], config: RunConfig, parts: Sequence[AnyPlan], start: Start
) -> Found | None:
    """Choose between `start` and the newest checkpoint, and load the objects from a file."""
    file = None if isinstance(start, Result | None) else files.read(local_file(start))
    begun = start.iteration if isinstance(start, Result) else None
    begun = file.ours.get("iteration", 0) if file else begun
    owners = [target for target in targets if not target.spec.ranking] or targets
    source = None
    for target in targets:
        if target.spec.resume and (later := target.later_file(begun)):
            file, begun, owners, source = later, later.ours["iteration"], [target], target
            if start is not None:
                arguments.warn(
                    f"The run resumes from {file.path}, which is ahead of start=. To go back to "
                    "start=, name another folder for the checkpoints."
                )
    identity = start._snapshot.identity if isinstance(start, Result) else None
    identity = files.identity_in(file.ours) if file else identity
    for target in targets:
        if target is not source:
            target.refuse_another_runs_files(identity, begun)
    if file is None:
        return Found(start) if isinstance(start, Result) else None

    if not targets and file.contents and file.ours:
        arguments.warn(
            f"The run resumes from {file.path}, but no plan says which objects take "
            f"{[*file.contents]}, so none is loaded. Add fl.checkpoint(to, state, resume=True)."
        )
    held = {key: each for target in owners for key, each in target.spec.objects.items()}
    changes = owners[0].spec.changes if owners else "refuse"
    result = restore.resume(file, config, parts, held, changes)
    for target in targets:
        if changes != "apply":
            target.settings |= {k: v for k, v in file.ours["settings"].items() if k in held}
        if target.retention and all(entry.iteration != begun for entry in target.entries):
            target.pending_score = file.ours["owed"].get(target.prefix)
    return Found(result, Limits(**file.ours["limits"]))
