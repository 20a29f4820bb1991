"""The seed of an `fl.loader` that was given none."""

from fnloop._data import bases, sources
from fnloop._data.sharing import current_cursor
from fnloop._state.traversal import reached
from fnloop._torch import ranks
from fnloop._torch.digests import digest
from fnloop._torch.randomness import drawn_seed


def seed_of(ordering: bases.Ordering) -> int:
    """A run's own data follows the run's seed. Any other draws from the global generator.

    Ranks cannot draw one, as they may be seeded differently, and cannot agree on one here, as a
    single rank may look at a batch. So outside a run their seed is 0, as `DistributedSampler`'s is.
    """
    cursor, is_alone = current_cursor(), ranks.world()[1] == 1
    if cursor is None or not cursor.is_open:
        return drawn_seed() if is_alone else 0
    if is_of_an_earlier_release():
        return 0
    known = [each for each in sources.pieces(cursor.data) if isinstance(each, bases.Ordering)]
    if ordering not in known:
        if is_alone:
            return drawn_seed()
        known += [*reached(bases.Ordering, cursor.step, cursor.data), ordering]
    return digest((cursor.seed, known.index(ordering)))


def seed_for_evaluations() -> int | None:
    """A run that an earlier release began keeps its draws, which followed the training's."""
    cursor = current_cursor()
    if cursor is None or not cursor.is_open or cursor.seed is None:
        return None
    return digest((cursor.seed, "evaluation", ranks.data_share()[0]))


def is_of_an_earlier_release() -> bool:
    """Whether the run under way began in format 1 or 2."""
    cursor = current_cursor()
    return cursor is not None and cursor.is_open and cursor.seed is None
