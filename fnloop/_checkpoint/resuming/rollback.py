"""Going back to a checkpoint within one call of `run`, to go on without some batches.

The run ends without a save. A new one then resumes, exactly as a new process would, from the file
that `go_back` chooses. It first deletes what came after that file, and saves the file again with
the batches to skip. After a kill before that save, the run only meets the same trouble again.
It also saves just before those batches, so that a later rollback need not repeat the same steps.
"""

from collections.abc import Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple, cast

import attrs

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents.unlisted import Unlisted, functions_of
from fnloop._checkpoint.format.files import File, identity_in
from fnloop._checkpoint.resuming import restore, start
from fnloop._checkpoint.specs import Retry, Rollback, SavingSpec
from fnloop._checkpoint.targets import CheckpointTarget, Target, best_of, latest_of
from fnloop._data import sources
from fnloop._data.cursor import DataCursor
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.run import Run
from fnloop._language.clock import Limits, RolledBack
from fnloop._language.plan import AnyPlan, Handler
from fnloop._state.objects.stateful import Stateful
from fnloop._state.traversal import Traversal
from fnloop._torch import ranks

_ADD_A_PLAN = (
    "Add fl.checkpoint(folder, state, resume=True), for it to have somewhere to go back to."
)


class Pending(NamedTuple):
    """A rollback that the ranks have agreed on."""

    record: RolledBack
    """Until the file is chosen, its `returned_to` is the latest iteration that would do."""
    earlier: tuple[RolledBack, ...]
    unlisted: Unlisted | None
    objects: Mapping[SavingSpec, Mapping[str, Stateful]]
    """Those that each plan had, which must not be found anew."""
    uptime: float
    identity: str
    retry: Retry | None


def is_expected(config: RunConfig, parts: Sequence[AnyPlan], *, saves: bool) -> bool:
    """Whether to keep what a rollback needs. An undeclared handler may still reach the class."""
    if declared := [part for part in parts if isinstance(part, Handler) and part.rolls_back]:
        if not saves:
            raise ValueError(f"The plan {declared[0].label} may roll the run back. {_ADD_A_PLAN}")
        return True
    roots = functions_of(config, parts)[1:] if saves else []
    return any(
        node.value is Rollback or type(node.value) is Rollback
        for node in Traversal(roots).nodes.values()
    )


def agreed(
    run: Run,
    own: Sequence[Rollback],
    targets: Sequence[Target],
    unlisted: Unlisted | None,
) -> Pending:
    """Join the ranks' commands. If there is no way back, raise while `FAILED` can still fire."""
    latest = latest_of(targets)
    gone = [name for t in latest if t.retention for name in t.retention.drop_vanished()]
    saved = [entry.iteration for target in latest for entry in target.entries]
    rows = collectives.gather(([*own], saved))
    commands = (each for own_commands, _ in rows for each in own_commands)
    command = max(commands, key=lambda each: (type(each) is not Retry, each.skip))
    clock, oldest = run.clock, min(rows[0][1], default=None)
    where = f"At {clock.where()}, {command.reason}, but the run cannot roll back"
    if not latest:
        raise ValueError(f"{where}. {_ADD_A_PLAN}")
    retry, earlier = command if isinstance(command, Retry) else None, run.config.start.rollbacks
    if retry:
        record = RolledBack(retry.reason, retry.iteration, retry.latest, retry.batches)
        earlier = earlier[: retry.kept]
    elif skip := min(command.skip, clock.iteration):
        skipped = set(clock.skipped)
        numbers = sorted(islice((n for n in count(clock.batches, -1) if n not in skipped), skip))
        record = RolledBack(command.reason, clock.iteration, clock.iteration - skip, (*numbers,))
    else:
        raise ValueError(f"{where}: it has had no batch to skip. Return fl.Stop(...) instead.")
    if oldest is None or oldest > record.returned_to:
        if gone:
            raise FileNotFoundError(f"{where}: {_vanished(latest)}")
        raise ValueError(
            f"{where}: it has no checkpoint from before its last "
            f"{clock.iteration - record.returned_to} batch(es). Raise keep= in fl.checkpoint. A "
            "handler of your own also needs fl.on(..., rolls_back=True)."
        )
    if retry:
        record = record._replace(returned_to=max(retry.latest - retry.spare, oldest))
    # Ranks have different rows only if a sampler of the user's shares them out.
    own_rows = cast("DataCursor", clock.epoch.run.cursor()).rows.of(record.skipped)
    by_rank = {repr(each): each for each in collectives.gather(own_rows)}
    record = record._replace(rows=tuple(row for each in by_rank.values() for row in each))
    objects = {target.given: target.spec.objects for target in targets}
    uptime = clock.now().seconds + clock.epoch.run.uptime_offset
    identity = collectives.gather(run.config.start.identity)[0]
    return Pending(record, earlier, unlisted, objects, uptime, identity, retry)


def go_back(
    targets: Sequence[Target],
    config: RunConfig,
    parts: Sequence[AnyPlan],
    pending: Pending,
) -> start.Found:
    latest = latest_of(targets)
    for retention in [target.retention for target in latest if target.retention]:
        retention.set_aside(pending.record.returned_to)
    files = start.newest_files(latest, latest, None)
    file = next(iter(files.values()), None)
    if file is None or identity_in(file.ours) != pending.identity:
        raise FileNotFoundError(f"The run cannot roll back: {_vanished(latest)}")
    record = pending.record._replace(returned_to=file.ours["iteration"])
    config = attrs.evolve(config, epoch_length=file.ours["data"]["epoch_length"])
    result = restore.resume(
        file, files, config, parts, lambda identity: pending.unlisted, in_this_run=True
    )
    # Best files go last. Until then, a run that is restarted would write them again anyway.
    for target in (*latest, *best_of(targets)):
        if target.retention:
            target.retention.remove_after(record.returned_to)
    start.take_over(targets, files, file)
    retry, snapshot = pending.retry, result._snapshot
    is_final = not (retry and retry.is_a_test)
    for target in latest if is_final else ():
        target.pending_score = 0.0
    taken = snapshot.clock.iteration + len(snapshot.skipped)
    record = record._replace(skipped=tuple(n for n in record.skipped if n > taken))
    snapshot = attrs.evolve(
        snapshot,
        rollbacks=(*pending.earlier, *[record] * bool(record.skipped)),
        scopes={**snapshot.scopes, **(retry.carried if retry else {})},
        stopping=None,
    )
    if is_final and record.skipped and ranks.world()[0] == 0:
        arguments.warn(" ".join([f"{record}.", *_caveats(targets, file, config)]))
    return start.Found(
        attrs.evolve(result, snapshot=snapshot),
        Limits(**file.ours["limits"]),
        config.epoch_length,
        origins=file.ours["origins"] or (),
    )


def _vanished(latest: Sequence[CheckpointTarget]) -> str:
    return (
        f"its checkpoints have vanished from {latest[0].spec.store}. Put them back and start it "
        "again, and delete no files while it runs."
    )


def _caveats(targets: Sequence[Target], file: File, config: RunConfig) -> list[str]:
    caveats = []
    there = {entry.name for target in targets for entry in target.entries}
    if gone := [name for name in file.ours["best"] if name not in there]:
        caveats.append(
            f"{gone[0]} had been replaced by a file that is now dropped. To keep such files, give "
            "the handler fl.on(..., rolls_back=True)."
        )
    if sources.is_one_shot(config.data) and sources.stateful(config.data) is None:
        caveats.append("The data can be read only once, so the batches in between are lost too.")
    return caveats
