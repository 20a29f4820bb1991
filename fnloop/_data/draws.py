"""Batches from a function that draws them at random, which resume at any position."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

from fnloop import _arguments as arguments
from fnloop._data.bases import Ordering, Seekable
from fnloop._data.seeds import seed_of
from fnloop._data.sharing import is_inside_a_run
from fnloop._torch import randomness, ranks
from fnloop._torch.digests import digest

B = TypeVar("B")


def draws(fn: Callable[[], B], length: int | None = None) -> Iterable[B]:
    """Batches from `fn()`, with the global generators seeded for each batch and rank.

    The seeds follow `torch.manual_seed`, and the step's own draws are not disturbed. A run resumes
    without calling `fn`, and `recover` and `skip_batches` can leave out a batch.

    Args:
        fn: Draws one batch, as nanoGPT's `get_batch` does.
        length: Each rank's number of batches in an epoch. Without it the data never ends.

    Example:
        >>> fl.Loop(len).run(fl.draws(lambda: torch.randint(100, (4,))), iterations=3).iteration
        3
    """
    example = 'fl.draws(lambda: get_batch("train"))'
    arguments.function(fn, "The first argument of draws()", (), example)
    if length is not None:
        length = arguments.whole(length, "length", "fl.draws(get_batch, length=200)")
    return Draws(fn, length)


class Draws(Seekable, Ordering, Generic[B]):
    has_whole_batches = True

    def __init__(self, fn: Callable[[], B], length: int | None) -> None:
        self._fn, self.length = fn, length

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("These draws never end. For a length, pass fl.draws(fn, length=200).")
        return self.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[B]:
        epoch, start, loaded = self._start_a_pass()
        seed = (loaded or self._state).get("seed") if start or not is_inside_a_run() else None
        state = {"epoch": epoch, "position": start, "seed": seed_of(self) if seed is None else seed}
        self._state, fixed = state, dict(state)
        self.state_after = lambda batches: fixed | {"position": start + batches}
        return self._batches(state, *ranks.data_share())

    def _batches(self, state: dict[str, int], rank: int, world: int) -> Iterator[B]:
        # Seeds in a row cannot collide. Other numbers of ranks must not repeat them.
        first, watch = digest((state["seed"], state["epoch"], world)), randomness.GlobalsWatch()
        start = state["position"]
        for position in count(start) if self.length is None else range(start, self.length):
            before = randomness.RandomState.capture(watch=watch)
            try:
                randomness.seed_globals(
                    (first + position * world + rank) % 2**32, before.accelerators
                )
                batch = self._fn()
            finally:
                before.restore()
            state["position"] = position + 1
            yield batch
            del batch  # The next one needs its memory.
        state.update(epoch=state["epoch"] + 1, position=0)
