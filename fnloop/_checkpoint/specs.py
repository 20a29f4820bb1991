"""The parts of a plan, and the commands, that checkpointing adds to the language."""

from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Literal, Never, TypeAlias

import attrs

from fnloop import _arguments as arguments
from fnloop._arguments import Mode
from fnloop._checkpoint.stores.protocol import Store
from fnloop._language.clock import Clock
from fnloop._language.commands import Request
from fnloop._language.filters import Filter
from fnloop._language.plan import Plan, ServiceSpec
from fnloop._state.objects.stateful import Stateful

Changes: TypeAlias = Literal["refuse", "ignore", "apply"]


@attrs.frozen(eq=False, repr=False)
class SavingSpec(ServiceSpec):
    """Objects, and the store that their files go to."""

    store: Store
    objects: Mapping[str, Stateful]
    finds_objects: bool
    """Whether the plan lists nothing, so that the run finds its objects."""
    keep: int | None


@attrs.frozen(eq=False, repr=False, kw_only=True)
class CheckpointSpec(SavingSpec):
    also_keep: Filter
    longest_gap: float
    """The seconds after which it saves, whatever its trigger does."""
    resume: bool
    signals: tuple[int, ...]
    changes: Changes
    unsaved: tuple[object, ...]
    config: Mapping[str, object] | None

    def __repr__(self) -> str:
        return f"checkpoint({str(self.store)!r})"


@attrs.frozen(eq=False, repr=False)
class BestSpec(SavingSpec):
    metric: str
    mode: Mode

    def __repr__(self) -> str:
        return f"keep_best({str(self.store)!r})"


@attrs.frozen(eq=False, repr=False)
class BeforeSave(ServiceSpec):
    fn: Callable[[Mapping[str, object], Clock], object]

    def __repr__(self) -> str:
        return f"before_save({arguments.label_of(self.fn)})"


@attrs.frozen
class Save(Request):
    """Take a checkpoint at the next boundary.

    Args:
        plan: What `checkpoint` or `keep_best` returned. The default is every `checkpoint` plan.
        score: The value by which a `keep_best` plan ranks the file.
    """

    plan: Plan[Never, Never] | None = None
    score: float | None = None

    def __attrs_post_init__(self) -> None:
        specs = saving_specs_in(self.plan.parts) if isinstance(self.plan, Plan) else []
        if self.plan is not None and not specs:
            raise TypeError(
                f"Save takes a plan from fl.checkpoint or fl.keep_best, got "
                f"{arguments.shown(self.plan)}. For every checkpoint plan, write fl.Save()."
            )
        if self.score is None and any(isinstance(spec, BestSpec) for spec in specs):
            raise TypeError("A keep_best plan ranks its files. Write fl.Save(best, score=value).")


@attrs.frozen
class Rollback(Request):
    """At the next boundary, go back to a checkpoint, and go on without the last batches.

    The checkpoint is the newest from before those batches. Later files and logged points are
    dropped, and scopes close and open again, as they do on resuming.

    Args:
        reason: For the warning, and for `result.rollbacks`.
        skip: The number of batches to leave out, up to the latest.
    """

    reason: str = "a handler returned Rollback"
    skip: int = 1
    undoes: ClassVar[bool] = True

    def __attrs_post_init__(self) -> None:
        example = 'fl.Rollback("the gradient norm spiked", skip=2)'
        arguments.instance(self.reason, str, "The reason", "a string", example)
        arguments.whole(self.skip, "skip", example)


@attrs.frozen(kw_only=True)
class Retry(Rollback):
    """`recover`'s rollback, which names its batches and may replace its own earlier ones."""

    batches: tuple[int, ...]
    iteration: int
    """The one in which the trouble showed."""
    latest: int
    """The latest iteration that the run may go back to."""
    spare: int = 0
    """How many more it goes back, if it has a file for that."""
    kept: int
    """How many of the run's earlier rollbacks still hold."""
    carried: Mapping[str, object]
    """Scopes' states, in place of those in the file."""
    is_a_test: bool = False


class NeedsAFile:
    """The base of a scope's value for which older checkpoints must be kept."""

    def iterations(self) -> list[int]:
        """For each of these, the newest file up to it stays."""
        raise NotImplementedError


def specs_in(parts: Iterable[object]) -> list[CheckpointSpec]:
    return [part for part in parts if isinstance(part, CheckpointSpec)]


def saving_specs_in(parts: Iterable[object]) -> list[SavingSpec]:
    """Those of `keep_best` too."""
    return [part for part in parts if isinstance(part, SavingSpec)]
