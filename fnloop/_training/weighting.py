"""The factor for each batch's loss that makes a group, on all ranks, equal to one large batch."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fnloop._distributed import collectives
from fnloop._distributed.collectives import Sizes
from fnloop._torch import ranks
from fnloop._torch.losses import SUM, UNKNOWN, Watch, note_if_combined
from fnloop._torch.outputs import Amount, choose


class Weighting:
    """One update's. On several ranks, all make the same calls.

    A group's total count is known only after its last forward pass. So each count is turned into
    samples at the rate of the first batches, which keeps the gradients at their usual size, and
    `correct` then removes what error is left.
    """

    def __init__(
        self, sizes: Sequence[int], by_rank: Sizes | None, watch: Watch | None, *, is_a_group: bool
    ) -> None:
        """Without a `watch`, the sizes are the denominators."""
        self._sizes, self._by_rank, self._watch = sizes, by_rank, watch
        self._is_a_group = is_a_group
        self._worth: Amount = 0
        """The samples that the counts so far stand for."""
        self.denominators: list[Amount] = []

    def factor(self, loss: Tensor) -> Amount:
        """For the next batch's loss."""
        index = len(self.denominators)
        size = self._sizes[index]
        if self._watch:
            note_if_combined(loss)
        count = self._watch.denominator(loss, index, size) if self._watch else UNKNOWN
        self.denominators.append(count := count if size else 0.0)
        is_a_mean = count < SUM
        # A rank whose first count is its size fixes the rate at 1, and so need not wait for it.
        is_plain = not index and isinstance(count, float) and count == size > 0
        if self._watch and not index:
            row = choose(is_a_mean, size, 0), choose(is_a_mean, count, 0), is_plain
            self._first = self._begin_sum(row, loss.device)
        worth: Amount = size
        if not (is_plain or is_a_mean is False):
            samples, counted = self._rate() if self._watch else (1, 1)
            worth = choose(is_a_mean, count * samples / counted, size)
        self._worth = self._worth + worth
        if self._watch and self._is_a_group and index == len(self._sizes) - 1:
            self._total = self._begin_sum([self._worth], loss.device)
        factor, world_size = worth / (sum(self._sizes) or 1), 1
        if self._by_rank is not None:  # The others' sizes have travelled during the forward pass.
            (rank, world_size), sizes = ranks.data_share(), self._by_rank()
            factor = factor * (sizes[rank] * world_size / (sum(sizes) or 1))
        return choose(count == SUM, world_size, factor)

    def _rate(self) -> tuple[Amount, Amount]:
        """A number of samples, and the count that stands for them."""
        samples, counted, plain = self._first()
        is_known = (counted > 0) & (plain == 0)
        return choose(is_known, samples, 1), choose(is_known, counted, 1)

    def correct(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        """Rescale the gradients, after the last backward pass."""
        if not self._watch:
            return
        samples = sum(self._by_rank() if self._by_rank else self._sizes)
        first_samples, counted, plain = self._first()
        if self._is_a_group:
            (worth,) = self._total()
        elif isinstance(plain, Tensor) or not plain:
            return  # The rate was that of this very batch.
        else:
            worth = samples - first_samples + counted
        factor = choose(worth > 0, samples, 1) / choose(worth > 0, worth, 1)
        if isinstance(factor, Tensor) or factor != 1:
            with torch.no_grad():
                for gradient in [each.grad for each in parameters() if each.grad is not None]:
                    own = ranks.local_part(gradient)
                    own.mul_(factor.to(own.device) if isinstance(factor, Tensor) else factor)

    def _begin_sum(
        self, row: Sequence[Amount], device: torch.device
    ) -> Callable[[], Sequence[Amount]]:
        return collectives.begin_sum(row, device) if self._by_rank else lambda: row


def joined_loss(
    losses: Sequence[Tensor], sizes: Sequence[int], denominators: Sequence[Amount]
) -> Tensor:
    """The loss that these batches would have had as one."""
    total, own = sum(denominators), sum(sizes) or 1
    terms = []
    for loss, size, count in zip(losses, sizes, denominators, strict=True):
        by_count = count / choose(total > 0, total, 1)
        share = choose(total < SUM, by_count, choose(total == SUM, bool(size), size / own))
        term = loss * (share.to(loss.dtype) if isinstance(share, Tensor) else share)
        terms.append(choose(share > 0, term, torch.zeros_like(term)))  # No target gives NaN.
    result = torch.as_tensor(sum(terms[1:], terms[0]))
    Watch.note(result, total)  # Metrics can then recognise it.
    return result
