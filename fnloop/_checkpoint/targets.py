"""What a run keeps for each of its `checkpoint` and `keep_best` plans."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain

import attrs
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop._checkpoint.contents import gradients
from fnloop._checkpoint.contents.results import SavedResults
from fnloop._checkpoint.format import files, snapshots
from fnloop._checkpoint.resuming import experiments, schedules, settings
from fnloop._checkpoint.saving import finiteness, retention
from fnloop._checkpoint.specs import BestSpec, CheckpointSpec, SavingSpec
from fnloop._checkpoint.stores import visibility
from fnloop._checkpoint.stores.folder import Folder
from fnloop._distributed import collectives
from fnloop._language.filters import Filter, never
from fnloop._state.objects.state_dicts import original_of
from fnloop._state.objects.stateful import Stateful
from fnloop._state.objects.wrapped import inner_optimizer
from fnloop._torch import compat, ranks


class Target:
    """The reserved store and the pending save of one plan."""

    def __init__(
        self, given: SavingSpec, objects: Mapping[str, Stateful], prefix: str, also_keep: Filter
    ) -> None:
        self.given = given
        self.spec = spec = attrs.evolve(given, objects=objects)
        """The plan's, with the objects that were found if it lists none."""
        self.prefix = prefix
        held = spec.objects.items()
        self._optimizers = {key: each for key, each in held if isinstance(each, Optimizer)}
        self.settings = {key: settings.of(o.param_groups) for key, o in self._optimizers.items()}
        """Each optimizer's settings at the start of the original run, to detect changes."""
        self.schedules = {key: schedules.of(s) for key, s in held if isinstance(s, LRScheduler)}
        """The same for each scheduler."""
        self.data: dict[str, object] | None = None
        """The same for the data. It is `None` unless it came from a file."""
        self.history = snapshots.HistoryRows()
        self.results = SavedResults()
        self.pending_score: float | None = None
        """The score of a save that is waiting for the boundary."""
        self.marks = experiments.marks_of(spec.objects)
        """What the original run began with."""
        self.weights = finiteness.Weights({})
        self.retention: retention.Retention | None = None
        """Only rank 0 writes files, so this is `None` on other ranks."""
        with ExitStack() as stack:
            if ranks.world()[0] == 0:
                stack.enter_context(spec.store.reserve(self.prefix))
                self.retention = retention.Retention(spec.store, prefix, spec.keep, also_keep)
            self.unused_gradients = {
                key: gradients.Unused(inner)
                for key, each in self._optimizers.items()
                if compat.takes_step_hooks(inner := inner_optimizer(each))
            }
            for each in self.unused_gradients.values():
                stack.callback(each.close)
            self._reservation = stack.pop_all()

    def is_due(self) -> bool:
        return self.pending_score is not None

    def metadata(self, iteration: int, epoch: int, score: float) -> dict[str, object]:
        """What the store is told of a file."""
        return {"iteration": iteration, "epoch": epoch}

    def share_origins(self, others: Iterable[Target]) -> None:
        """Take what resumed targets know of the original run, for the objects that both list."""
        own = {id(each): key for key, each in self.spec.objects.items()}
        for other in others:
            self.data, self.marks["seeds"] = other.data, other.marks["seeds"]
            for theirs, each in other.spec.objects.items():
                if (key := own.get(id(each))) is None:
                    continue
                if key in self.settings:
                    self.settings[key] = other.settings[theirs]
                if key in self.schedules:
                    self.schedules[key] = other.schedules[theirs]

    def close(self) -> None:
        self._reservation.close()

    @property
    def entries(self) -> list[retention.Entry]:
        return self.retention.entries if self.retention else []

    def refuse_another_runs_files(self, identity: str | None, begun: int | None) -> None:
        """Refuse a store with files that this run might delete, or that lie beyond its start."""
        raise NotImplementedError

    def _has_anothers_files(self, identity: str | None) -> bool:
        if not (self.retention and self.entries):
            return False
        return not identity or self.retention.owner() not in (identity, None)


class BestTarget(Target):
    spec: BestSpec

    def __init__(self, given: BestSpec, objects: Mapping[str, Stateful]) -> None:
        super().__init__(given, objects, retention.prefix_for(given.metric, given.mode), never)

    def is_due(self) -> bool:
        """A score that would not be kept is dropped here."""
        score = self.pending_score
        if score is not None and not (self.retention and self.retention.would_keep(score)):
            self.pending_score = None
        return super().is_due()

    def metadata(self, iteration: int, epoch: int, score: float) -> dict[str, object]:
        own = {"metric": self.spec.metric, "score": score}
        return super().metadata(iteration, epoch, score) | own

    def refuse_another_runs_files(self, identity: str | None, begun: int | None) -> None:
        if self._has_anothers_files(identity):
            raise FileExistsError(
                f"{self.spec.store} holds {self.entries[0].name} of another run, which this one "
                "might delete. Name another folder, remove the best files, or resume that run with "
                "fl.checkpoint(..., resume=True)."
            )


class CheckpointTarget(Target):
    spec: CheckpointSpec

    def __init__(self, given: CheckpointSpec, objects: Mapping[str, Stateful]) -> None:
        super().__init__(given, objects, retention.LATEST, given.also_keep)
        self.config = given.config
        self.saved_at = 0.0
        """The run's seconds at the latest save."""

    def later_file(self, begun: int | None) -> files.File | None:
        """The newest intact file, if that is ahead of the given start."""
        name, file = None, None
        if self.retention and self.entries and (begun is None or self.entries[0].iteration > begun):
            name, file = self.retention.newest_intact()
        file = self._on_all_ranks(name, file)
        return file if file and (begun is None or file.ours["iteration"] > begun) else None

    def file_at(self, iteration: int) -> files.File | None:
        """That iteration's file, if it is intact."""
        return self._on_all_ranks(
            *(self.retention and self.retention.at(iteration)) or (None, None)
        )

    def _on_all_ranks(self, name: str | None, file: files.File | None) -> files.File | None:
        name = collectives.gather(name)[0]
        if not name or ranks.world()[1] == 1:
            return file
        store = self.spec.store
        unseen = isinstance(store, Folder) and visibility.blind_ranks(store, self.prefix)
        path = visibility.sent(store.fetch(name)) if unseen else None
        # Rank 0 has verified the shards. The file itself may be this rank's own download.
        file = file or files.read(path or store.fetch(name), verify_shards=False)
        return attrs.evolve(file, path=store.fetch(name)) if unseen else file

    def set_aside_files_after(self, iteration: int, identity: str | None) -> None:
        """The run repeats the iterations after this one, for which another plan has no file."""
        ahead = self.entries and self.entries[0].iteration > iteration
        if self.retention and ahead and self.retention.owner() == identity:
            self.retention.set_aside(iteration)

    def refuse_another_runs_files(self, identity: str | None, begun: int | None) -> None:
        is_ahead = self.entries and self.entries[0].iteration > (begun or 0)
        if is_ahead or self._has_anothers_files(identity):
            raise FileExistsError(
                f"{self.spec.store} holds {self.entries[0].name} of another run. To resume it, add "
                "the checkpoint before the run, with resume=True and without start=. To begin "
                "anew, name another folder."
            )


def latest_of(targets: Iterable[Target]) -> list[CheckpointTarget]:
    return [each for each in targets if isinstance(each, CheckpointTarget)]


def best_of(targets: Iterable[Target]) -> list[BestTarget]:
    return [each for each in targets if isinstance(each, BestTarget)]


def have_all_objects(some: Iterable[Target], every: Iterable[Target]) -> bool:
    """Whether the files of some plans hold the objects of every one."""
    held = [original_of(each) for target in some for each in target.spec.objects.values()]
    wanted = {id(original_of(each)) for target in every for each in target.spec.objects.values()}
    inside = (module for each in held if isinstance(each, nn.Module) for module in each.modules())
    return wanted.issubset(map(id, held)) or wanted.issubset(map(id, chain(held, inside)))
