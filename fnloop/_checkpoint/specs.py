"""The parts of a plan that checkpointing adds to the language."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import attrs

from fnloop._arguments import Mode
from fnloop._checkpoint.stores.folder import Store
from fnloop._language.plan import Plan, Scope
from fnloop._torch.stateful import Stateful

T_co = TypeVar("T_co", covariant=True)

Changes: TypeAlias = Literal["refuse", "ignore", "apply"]


class Ranking(NamedTuple):
    metric: str
    mode: Mode


@attrs.frozen(eq=False, repr=False)
class CheckpointSpec(Plan[object, object]):
    """Objects, and the store that their checkpoints go to."""

    store: Store
    objects: Mapping[str, Stateful]
    keep: int
    ranking: Ranking | None = None
    """For the best files, rather than the latest."""
    resume: bool = False
    signals: tuple[int, ...] = ()
    changes: Changes = "refuse"
    unsaved: tuple[object, ...] = ()

    def __repr__(self) -> str:
        return f"{'keep_best' if self.ranking else 'checkpoint'}({str(self.store)!r})"


@attrs.frozen
class Save:
    """The command that asks for a checkpoint at the next boundary."""

    keeper: CheckpointSpec
    score: float = 0.0


@attrs.frozen(eq=False, repr=False)
class Lasting(Scope[T_co]):
    """A scope whose saved state says when a change was made, for a resumed run to make it again."""

    make_again: Callable[[], None]
