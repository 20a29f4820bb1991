"""Several batches that make one iteration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

B_co = TypeVar("B_co", covariant=True)


class Group(Generic[B_co]):
    """The batches of one accumulated update, as `grouped` yields them. Iterate over it."""

    __slots__ = ("_batches", "_early", "_joined", "_outputs", "_sizes", "_stand_in")

    def __init__(self, batches: Iterable[B_co], *, stand_in: B_co | None = None) -> None:
        self._batches = tuple(batches)
        self._stand_in = stand_in
        """For an empty group: another rank's batch, on which this one joins the collectives."""
        self._sizes: tuple[int, ...] | None = None
        self._outputs: Sequence[object] = ()
        self._joined: object = None
        self._early: dict[tuple[object, int], object] = {}
        """What each metric has read from a batch's output, before that was freed."""

    def __iter__(self) -> Iterator[B_co]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> B_co:
        return self._batches[index]

    def __repr__(self) -> str:
        return f"<Group of {len(self._batches)} batches>"

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """Each batch's size, if the loop has counted them."""
        return self._sizes

    def _counted(self, size: Callable[[B_co], int]) -> tuple[int, ...]:
        if self._sizes is None:
            self._sizes = tuple(map(size, self._batches))
        return self._sizes

    def report(self, outputs: Sequence[object], joined: object) -> None:
        """For a step: give each batch's own output, and the one for all that it returns.

        Metrics then see the batches one by one, through `moment.parts`.
        """
        if len(outputs) != len(self._batches):
            raise ValueError(
                f"A group of {len(self._batches)} batches needs as many outputs, "
                f"got {len(outputs)}. Report one for each batch, in order."
            )
        self._outputs, self._joined = outputs, joined
