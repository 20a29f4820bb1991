"""The saves of one boundary: which plans take part, in what order, and which files go after."""

from collections.abc import Callable, Sequence
from functools import partial

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents import per_rank
from fnloop._checkpoint.contents.unlisted import Unlisted
from fnloop._checkpoint.record.keeping import RecordKeeper
from fnloop._checkpoint.resuming import experiments, kernels, restore
from fnloop._checkpoint.resuming.start import Origin
from fnloop._checkpoint.saving import save
from fnloop._checkpoint.saving.finiteness import NotFiniteError
from fnloop._checkpoint.saving.writer import AsyncWriter
from fnloop._checkpoint.specs import BeforeSave, NeedsAFile
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.targets import Target, best_of, have_all_objects, latest_of
from fnloop._distributed import collectives
from fnloop._interpreter.errors import note
from fnloop._interpreter.run import Run
from fnloop._interpreter.snapshot import Ending, Snapshot
from fnloop._language.clock import Status
from fnloop._state.objects.state_dicts import original_of


class Saver:
    """`targets` is the manager's own list, which changes as plans are attached and detached."""

    def __init__(self, targets: Sequence[Target], record: RecordKeeper) -> None:
        self._targets, self._record = targets, record
        self.writer = AsyncWriter()
        self.origins: list[Origin] = []
        self.data_at_the_start: dict[str, object] | None = None
        self.expects_rollbacks = False
        self._not_finite_at: int | None = None
        """The iteration of a save that was left out, for a rollback to deal with."""

    def save(
        self,
        run: Run,
        chosen: list[Target],
        snapshot: Snapshot,
        end: Ending | None,
        unlisted: Unlisted | None,
    ) -> None:
        """Copy the state for the chosen plans, and begin to write it. All ranks call this."""
        self.writer.wait()
        self._warn_of_vanished_files()
        chosen = self._with_companions(chosen)
        for hook in [spec for spec in run.plans.specs if isinstance(spec, BeforeSave)]:
            for target in chosen:
                try:
                    hook.fn(
                        {k: original_of(v) for k, v in target.spec.objects.items()}, snapshot.clock
                    )
                except Exception as error:
                    note(error, f"raised in {hook!r}, at {run.clock.where()}")
                    raise
        # Best files go first, as a run that resumes from this boundary will not write them.
        best, latest, first = best_of(chosen), latest_of(self._targets), list[Target]()
        if best and (end is None or end.status is Status.SUSPENDED):
            # But a restart that finds no run to resume would take them for another run's.
            empty = collectives.gather([not target.entries for target in latest])[0]
            first = [t for t, e in zip(latest, empty, strict=True) if e and t.spec.resume]
        data = restore.description(run.config)
        first = self._with_companions(first)
        # A run can start from a best file too, if that has all the objects of its checkpoints.
        whole = [*latest_of([*first, *chosen]), *(t for t in best if have_all_objects([t], latest))]
        changes = per_rank.without_repeats(unlisted.capture()) if unlisted and whole else None
        writes: list[Callable[[], object]] = []
        self._record.note(run)
        kept = [each.retention for each in best_of(self._targets)]
        is_the_first = not any(each.entries for each in latest)
        for target in dict.fromkeys([*first, *best, *chosen]):
            header = {
                "status": end and end.status.value,
                "reason": str(end.reason) if end else "it was saved under way",
                "limits": attrs.asdict(run.config.limits),
                "data": data,
                "data_at_first": target.data or self.data_at_the_start or data,
                "config": next(
                    filter(None, (t.config for t in latest_of([target, *latest]))), None
                ),
                "experiment": experiments.joined(
                    target.marks, experiments.marks_of(target.spec.objects)
                ),
                "origins": self.origins,
                "kernels": kernels.now(),
                "record": self._record.record or None,
                "settings": target.settings,
                "schedules": target.schedules,
                "best": [e.name for each in kept if each for e in each.kept()],
                "first_of_several": len(latest) > 1 and is_the_first,
                "owed": {each.prefix: each.pending_score for each in best if target in first},
            }
            own = changes if target in whole else None
            finals = target.results.needed(
                snapshot.finals, snapshot.clock.iteration, run.plans.parts()
            )
            needed_now = snapshot if end else attrs.evolve(snapshot, finals=finals)
            writes.append(save.staged_write(target, self.writer, needed_now, header, own))
        for target in chosen:
            target.pending_score = None
        for target in latest_of(chosen):
            target.saved_at = snapshot.clock.seconds
        # No file goes before all are written, so the plans always have an iteration in common.
        may_go_back = self.expects_rollbacks and (end is None or end.status is Status.SUSPENDED)
        values = run.state.live.values() if may_go_back else ()
        needed = [n for each in values if isinstance(each, NeedsAFile) for n in each.iterations()]
        write_all = partial(
            self._write, writes, snapshot.clock.iteration, needed, may_go_back=may_go_back
        )
        self.writer.submit(write_all, run.bus.interrupt)

    def _write(
        self,
        writes: list[Callable[[], object]],
        iteration: int,
        needed: list[int],
        *,
        may_go_back: bool,
    ) -> None:
        """This runs in the background. A rollback has until a later save to mend bad weights."""
        faults = []
        for write in writes:  # All of them run, as other ranks take part in writing shards.
            try:
                write()
            except NotFiniteError as error:
                faults.append(error)
        if not faults:
            self._not_finite_at = None
            self._after_the_writes(needed, may_go_back=may_go_back)
            self._record.write()
        elif not may_go_back or self._not_finite_at not in (None, iteration):
            raise faults[0]
        else:
            self._not_finite_at = iteration

    def _after_the_writes(self, needed: list[int], *, may_go_back: bool) -> None:
        latest = [each.retention for each in latest_of(self._targets) if each.retention]
        for files in [each for each in latest if each.has_saved]:
            files.remove_surplus(needed=needed)
        checkpoints = [entry.iteration for each in latest for entry in each.entries]
        for files in [each.retention for each in best_of(self._targets) if each.retention]:
            files.remove_surplus(checkpoints if may_go_back else ())

    def _with_companions(self, chosen: list[Target]) -> list[Target]:
        """Add the plans that have other objects, as a run resumes with all from one boundary."""
        saving = latest_of(chosen)
        for target in latest_of(self._targets) if saving else ():
            if not have_all_objects(saving, [target]):
                saving.append(target)
        return [*dict.fromkeys([*chosen, *saving])]

    def _warn_of_vanished_files(self) -> None:
        """Only a folder is listed at each save, as a listing elsewhere may be slow."""
        for target in self._targets:
            store = target.spec.store
            if target.retention and isinstance(store, Folder):
                for name in target.retention.drop_vanished()[:1]:
                    arguments.warn(
                        f"{name} has vanished from {store}. The run goes on and writes new files. "
                        "To keep a file elsewhere, copy it and do not move it."
                    )
