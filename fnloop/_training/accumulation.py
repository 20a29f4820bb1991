"""The first half of a training step: forward and backward passes that add up to one gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar, cast

import attrs
import torch
from torch import Tensor, nn

from fnloop._distributed import collectives, ddp
from fnloop._distributed.collectives import Sizes
from fnloop._language.groups import Group
from fnloop._state.objects.stateful import Reducer, parameters_of
from fnloop._torch import compat, rows
from fnloop._torch.losses import Watch
from fnloop._torch.nested import map_tensors
from fnloop._torch.outputs import Amount, joined, loss_of
from fnloop._torch.sizes import given_size
from fnloop._training import step_checks
from fnloop._training.forward import Supervised
from fnloop._training.update import Update
from fnloop._training.weighting import Weighting, joined_loss

B = TypeVar("B")
O = TypeVar("O")


class Piece(NamedTuple):
    """What one forward pass takes: a batch, or a micro-batch of one."""

    batch: Any
    size: int
    rows: int = 0


class Part(NamedTuple):
    """The output of a piece or a batch, with what its loss counts for."""

    output: Any
    size: int
    denominator: Amount


@attrs.define(eq=False, repr=False)
class Accumulation(Generic[B, O]):
    forward: Callable[[B], O]
    model: nn.Module
    update: Update
    size_of: Callable[[B], int] | None
    is_parallel: bool
    needs_equal_passes: bool
    """Whether every forward pass involves all ranks, as under FSDP2."""
    keeps_whole_gradients: bool
    mode_of: nn.Module | None
    """The model without its wrappers. It is `None` if eval mode is allowed."""
    _checked_mode: bool | None = None

    def of_one(self, batch: B, size: int, by_rank: Sizes | None) -> Part:
        with self._watch() as watch:
            weighting = Weighting([size], by_rank, watch, is_a_group=False)
            output = self.backward(batch, size, weighting)
        weighting.correct(self._parameters)
        return Part(output, size, weighting.denominators[0])

    def pieces_of(self, batch: B, size: int, most: int | None) -> list[Piece]:
        count = self.size_of or given_size.get()
        found = rows.split(batch, most)
        if len(found) == 1:
            return [Piece(found[0][0], size, found[0][1])]
        return [Piece(each, int(count(each)) if count else n, n) for each, n in found]

    def of_several(
        self,
        given: B | Group[B],
        batches: Sequence[Sequence[Piece]],
        by_rank: Sizes | None,
        reducer: Reducer | None,
        confirm: Callable[[], None] | None = None,
    ) -> Part:
        """Given `confirm`, it calls that before each exchange, and leaves DDP's to the caller."""
        pieces = [piece for batch in batches for piece in batch]
        spare = 0
        if by_rank and (self.needs_equal_passes or confirm):
            spare = int(max(collectives.exchange([len(pieces)]))[0]) - len(pieces)
        group = given if isinstance(given, Group) else None
        left, copied = len(pieces) + spare, set[int]()
        with self._watch() as watch:
            sizes = [*(piece.size for piece in pieces), *[0] * spare]
            weighting = Weighting(sizes, by_rank, watch, is_a_group=True)

            def part_of(piece: Piece) -> Part:
                nonlocal left
                left -= 1
                with self._gradient_sync(is_last=not left, ddp_waits=bool(confirm)):
                    output = self.backward(piece.batch, piece.size, weighting, confirm)
                if left and compat.uses_cuda_graphs():
                    self._copy_new_gradients(copied)
                # The next forward pass may reuse this memory.
                output = map_tensors(lambda t: t if t.ndim else t.clone(), output)
                if piece.size:  # A spare pass repeats a loss, which must keep its own count.
                    Watch.note(cast("Tensor", loss_of(output)), weighting.denominators[-1])
                return Part(output, piece.size, weighting.denominators[-1])

            def kept(part: Part, output: object) -> Part:
                copy = map_tensors(lambda t: t.clone() if t.ndim else t, output) if left else output
                return part._replace(output=copy)

            def of_batch(batch: Sequence[Piece]) -> Part:
                if len(batch) == 1:
                    return part_of(batch[0])
                parts = []
                for piece in batch:
                    part = part_of(piece)
                    small = reducer and reducer.of_a_piece(piece.batch, len(batch), part.output)
                    parts.append(kept(part, part.output if reducer is None else small))
                    del part, small  # The next forward pass needs their memory.
                return _joined(parts, [piece.rows for piece in batch])

            parts = []
            for index, batch in enumerate(batches):
                part = of_batch(batch)
                if reducer and group and len(group) > 1:
                    part = part._replace(output=reducer.of_a_batch(group, index, part.output))
                parts.append(kept(part, part.output))
                del part
            for _ in range(spare):
                part_of(pieces[-1]._replace(size=0))
        whole = _joined(parts)
        if confirm:
            confirm()
        weighting.correct(self._parameters)
        if group is not None:
            group.report([part.output for part in parts[: len(group)]], whole.output)
        return whole

    def _watch(self) -> AbstractContextManager[Watch | None]:
        """A count that the user gives wins over the loss's own."""
        return nullcontext() if self.size_of or given_size.get() else Watch()

    def _gradient_sync(self, *, is_last: bool, ddp_waits: bool) -> AbstractContextManager[None]:
        if not self.is_parallel or (is_last and not ddp_waits):
            return nullcontext()
        whole = self.keeps_whole_gradients and not is_last
        return ddp.without_gradient_sync(self.model, fsdp_too=whole)

    def _parameters(self) -> Iterable[Tensor]:
        trained = (p for each in self.update.optimizers for p in parameters_of(each))
        return {id(each): each for each in (*self.model.parameters(), *trained)}.values()

    def _copy_new_gradients(self, copied: set[int]) -> None:
        """A parameter's first gradient is the graph's own output, which its next run overwrites."""
        for parameter in self.model.parameters():
            if parameter.grad is not None and id(parameter) not in copied:
                copied.add(id(parameter))
                parameter.grad = parameter.grad.clone()

    def backward(
        self,
        batch: B,
        size: int,
        weighting: Weighting | None,
        confirm: Callable[[], None] | None = None,
    ) -> O:
        output = self.forward(batch)
        # The forward function may set the mode itself, so this comes after it.
        if self.mode_of is not None and self.mode_of.training is not self._checked_mode:
            step_checks.refuse_eval_mode(self.model)
            self._checked_mode = self.mode_of.training
        loss = loss_of(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise _unusable(loss)
        if confirm:
            confirm()
        factor = weighting.factor(loss) if weighting else float(bool(size))
        if isinstance(factor, Tensor):
            loss, counts = loss * factor.to(loss.dtype), bool(size)
        else:
            loss, counts = loss if factor == 1 else loss * factor, bool(factor)
        # The mean over a batch of size 0 is NaN, but other ranks wait for this backward pass.
        if size or self.is_parallel:
            scaler = self.update.scaler
            with nullcontext() if counts else _with_zero_gradients(loss):
                torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
        return _detached(output)


def _joined(parts: Sequence[Part], numbers_of_rows: Sequence[int] = ()) -> Part:
    if len(parts) == 1:
        return parts[0]
    outputs, sizes, denominators = zip(*parts, strict=True)
    loss = joined_loss([cast("Tensor", loss_of(each)) for each in outputs], sizes, denominators)
    weights = [size / (sum(sizes) or 1) for size in sizes]
    return Part(joined(outputs, weights, loss, numbers_of_rows), sum(sizes), sum(denominators))


@contextmanager
def _with_zero_gradients(loss: Tensor) -> Iterator[None]:
    """Zero times NaN is NaN, so each gradient is replaced just before its parameter takes it."""
    with ExitStack() as hooks:
        seen, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions]
                if (leaf := getattr(node, "variable", None)) is not None:
                    hooks.enter_context(leaf.register_hook(torch.zeros_like))
        yield


def _detached(output: O) -> O:
    if compat.uses_cuda_graphs():  # The next step overwrites it, and a handler may read it later.
        return map_tensors(lambda tensor: tensor.detach().clone(), output)
    if isinstance(output, Supervised) and type(output.prediction) is Tensor is type(output.target):
        target = output.target.detach() if output.target.requires_grad else output.target
        fields = (output.loss.detach(), output.prediction.detach(), target)
        return cast("O", tuple.__new__(Supervised, fields))
    return map_tensors(Tensor.detach, output)


def _unusable(loss: object) -> Exception:
    if not isinstance(loss, Tensor):
        return TypeError(f"The loss must be a tensor, got {loss!r}. Drop the .item() or float().")
    if loss.numel() != 1:
        return ValueError(
            f"The loss must be one number, but its shape is {tuple(loss.shape)}. Take its .mean()."
        )
    return ValueError(
        "The loss has no gradient. Check that it is not detached, that some parameter has "
        "requires_grad=True, and that the step does not run under no_grad() or eval_mode()."
    )
