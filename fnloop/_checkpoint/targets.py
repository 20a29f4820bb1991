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
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.result import Result
from fnloop._language.clock import Limits
from fnloop._language.plan import AnyPlan
from fnloop._torch import compat, ranks

Start: TypeAlias = Result | str | os.PathLike[str] | None


class CheckpointTarget:
    """A keeper at work in one run."""

    def __init__(self, keeper: CheckpointSpec) -> None:
        self.keeper = keeper
        self.prefix = retention.prefix_for(*keeper.ranking) if keeper.ranking else retention.LATEST
        held = keeper.objects.items()
        self._optimizers = {key: each for key, each in held if isinstance(each, Optimizer)}
        self.settings = {key: settings.of(o.param_groups) for key, o in self._optimizers.items()}
        """Of each optimizer, as the very first run began."""
        self._at_the_start: dict[str, settings.Settings] = {}
        self.asked: float | None = None
        """The score of a save that is waiting for the boundary."""
        self.shelf: retention.Retention | None = None
        """Rank 0's alone."""
        with ExitStack() as stack:
            if ranks.world()[0] == 0:
                stack.enter_context(keeper.store.reserve(self.prefix))
                self.shelf = retention.Retention(keeper.store, self.prefix, keeper.keep)
            self.unused_gradients = {
                key: gradients.Unused(each)
                for key, each in self._optimizers.items()
                if not keeper.ranking and compat.takes_step_hooks(each)
            }
            for each in self.unused_gradients.values():
                stack.callback(each.close)
            self._reservation = stack.pop_all()

    def begin(self) -> None:
        """The objects are loaded. Whatever changes in their settings from here on, the run did."""
        self._at_the_start = {k: settings.of(o.param_groups) for k, o in self._optimizers.items()}

    def close(self) -> None:
        for key, before in self._at_the_start.items():
            settings.remember(self._optimizers[key], before)
        self._reservation.close()

    @property
    def entries(self) -> list[retention.Entry]:
        return self.shelf.entries if self.shelf else []

    def later_file(self, begun: int | None) -> files.File | None:
        """The newest sound file, if that is ahead of the given start."""
        name, file = None, None
        if self.shelf and self.entries and (begun is None or self.entries[0].iteration > begun):
            name, file = self.shelf.newest_sound()
        name = ranks.gather(name)[0]
        if name and file is None:
            # Rank 0 has verified the shards. The file itself may be this rank's own download.
            file = files.read(self.keeper.store.fetch(name), verify_shards=False)
        return file if file and (begun is None or file.ours["iteration"] > begun) else None

    def refuse_another_runs_files(self, identity: str | None, begun: int | None) -> None:
        """Those of this very run may stay, unless they are checkpoints beyond its start."""
        if not (self.shelf and self.entries):
            return
        first, ranking = self.entries[0], self.keeper.ranking
        in_the_way = not ranking and first.iteration > (begun or 0)
        if identity and not in_the_way and self.shelf.owner() in (identity, None):
            return
        found = f"{self.keeper.store} holds {first.name} of another run"
        if ranking:
            raise FileExistsError(
                f"{found}, which this one might delete. Name another folder, remove the best "
                "files, or resume that run with fl.checkpoint(..., resume=True)."
            )
        raise FileExistsError(
            f"{found}. To carry that on, add the checkpoint before the run, with resume=True and "
            "without start=. To begin anew, name another folder."
        )


@attrs.frozen
class Found:
    """What a run carries on from."""

    result: Result
    saved_limits: Limits | None = None
    """If it is from a file: the limits of the run that wrote that."""


def find_start(
    posts: Sequence[CheckpointTarget], job: RunConfig, parts: Sequence[AnyPlan], start: Start
) -> Found | None:
    """If the start is a file, the objects are loaded from it."""
    file = None if isinstance(start, Result | None) else files.read(local_file(start))
    begun = start.iteration if isinstance(start, Result) else None
    begun = file.ours.get("iteration", 0) if file else begun
    owners = [post for post in posts if not post.keeper.ranking] or posts
    source = None
    for post in posts:
        if post.keeper.resume and (later := post.later_file(begun)):
            file, begun, owners, source = later, later.ours["iteration"], [post], post
            if start is not None:
                arguments.warn(
                    f"The run resumes from {file.path}, which is ahead of start=. To go back to "
                    "start=, name another folder for the checkpoints."
                )
    identity = start._snapshot.identity if isinstance(start, Result) else None
    identity = files.identity_in(file.ours) if file else identity
    for post in posts:
        if post is not source:
            post.refuse_another_runs_files(identity, begun)
    if file is None:
        return Found(start) if isinstance(start, Result) else None

    if not posts and file.contents and file.ours:
        arguments.warn(
            f"The run carries on from {file.path}, but no plan says which objects take "
            f"{[*file.contents]}, so none is loaded. Add fl.checkpoint(to, state, resume=True)."
        )
    held = {key: each for post in owners for key, each in post.keeper.objects.items()}
    changes = owners[0].keeper.changes if owners else "refuse"
    result = restore.resume(file, job, parts, held, changes)
    for post in posts:
        if changes != "apply":
            post.settings |= {k: v for k, v in file.ours["settings"].items() if k in held}
        if post.shelf and all(entry.iteration != begun for entry in post.entries):
            post.asked = file.ours["owed"].get(post.prefix)
    return Found(result, Limits(**file.ours["limits"]))
