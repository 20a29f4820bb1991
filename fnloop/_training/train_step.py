"""`train_step`: one update of the weights, from one batch or a group of them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar, overload

import attrs
import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._distributed import collectives, ddp
from fnloop._distributed.collectives import Sizes
from fnloop._language.groups import Group
from fnloop._state.objects.state_dicts import bare_modules
from fnloop._state.objects.stateful import Updater, parameters_of, saved_buffers
from fnloop._state.traversal import reached
from fnloop._torch import compat, ranks
from fnloop._torch.losses import UNKNOWN
from fnloop._torch.models import Model, module_of
from fnloop._torch.outputs import Amount, WithLoss, choose, loss_of
from fnloop._torch.rows import rows_of
from fnloop._torch.sizes import default_size, given_size, samples_in
from fnloop._training import step_checks
from fnloop._training.accumulation import Accumulation, Part, Piece
from fnloop._training.out_of_memory import Halving
from fnloop._training.step_checks import EXAMPLE, GradientCheck
from fnloop._training.update import Scheduler, Update

B = TypeVar("B")
O = TypeVar("O")
L = TypeVar("L", bound=WithLoss)


@attrs.define(eq=False, repr=False, slots=False)
class TrainStep(Updater, Generic[B, O]):
    """A step that takes a batch or a `Group`. Build one with `train_step`."""

    _accumulation: Accumulation[B, O]
    update: Update
    size_of: Callable[[B], int] | None
    """Counts a batch. A `Loop` without a `size=` of its own uses this."""
    _micro_batch: int | Halving | None
    _with_buffers: list[nn.Module] | None
    """The modules whose buffers a skipped update puts back. `None` if none is ever skipped."""
    _gradients: GradientCheck
    _left_out: int = 0
    micro_batch_size: int | None = None
    """Under `micro_batch=`, the most samples that a forward pass of the latest call took."""

    @overload
    def __call__(self, batch: B, /) -> O: ...
    @overload
    def __call__(self, batch: Group[B], /) -> O: ...
    def __call__(self, batch: B | Group[B], /) -> O:
        return self.with_rank_sizes(batch, None)

    def with_rank_sizes(self, batch: B | Group[B], sizes: Sizes | None, /) -> O:
        """A loop on several ranks calls this form, if it has exchanged the batch sizes already."""
        self.update.zero_grad()
        put_back = None if self._with_buffers is None else saved_buffers(self._with_buffers)
        count: Amount = UNKNOWN
        output: O
        if isinstance(batch, Group):
            counted = None if self.size_of else batch.sizes
            own = counted or [int((self.size_of or default_size)(each)) for each in batch]
        else:
            size = int(self.size_of(batch)) if self.size_of else samples_in(batch)
            own = [1 if size is None else size]  # The ranks then weigh the same, as in plain DDP.
            if self._micro_batch and not self.size_of:
                own = [int((given_size.get() or rows_of)(batch))]
        sizes = self._exchanged(sum(own), sizes)
        if self._micro_batch or isinstance(batch, Group):
            output, _, count = self._accumulated(batch, own, sizes)
        elif sizes is None:
            output = self._accumulation.backward(batch, own[0], None)
        else:
            output, _, count = self._accumulation.of_one(batch, own[0], sizes)
        if not any(sizes() if sizes else own):
            return output
        if self._gradients.waiting:
            self._gradients.look()
        if put_back is None:
            self.update.make(None, agree=sizes is not None)
            return output
        loss = torch.as_tensor(choose(count == 0, 0.0, loss_of(output)) if any(own) else 0.0)
        if not self.update.make(loss, agree=sizes is not None):
            put_back()
            self._left_out += 1
        return output

    def forward(self, batch: B) -> O:
        return self._accumulation.forward(batch)

    def at_the_end(self) -> None:
        self._gradients.at_the_end()

    def steps_left_out(self) -> int | None:
        return None if self._with_buffers is None else self._left_out

    def _exchanged(self, own: int, known: Sizes | None) -> Sizes | None:
        """Each rank's size, or `None` if this rank trains by itself."""
        if not self._accumulation.is_parallel or ranks.world()[1] == 1:
            return None
        return known or collectives.exchange_sizes(own)

    def _accumulated(self, given: B | Group[B], own: Sequence[int], by_rank: Sizes | None) -> Part:
        batches: list[Any] = [*given] if isinstance(given, Group) else [given]
        if isinstance(given, Group) and not batches:
            batches, own = [given._stand_in], [0]
        accumulation, micro = self._accumulation, self._micro_batch

        def attempt(most: int | None, confirm: Callable[[], None] | None) -> Part:
            sized = zip(batches, own, strict=True)
            pieces = [accumulation.pieces_of(*e, most) if micro else [Piece(*e)] for e in sized]
            if micro:
                self.micro_batch_size = max(piece.rows for each in pieces for piece in each)
            return accumulation.of_several(given, pieces, by_rank, self.reducer, confirm)

        if not isinstance(micro, Halving):
            return attempt(micro, None)
        longest = max(map(rows_of, batches))
        return micro.repeated(attempt, batches, longest, together=by_rank is not None)


def train_step(
    forward: Callable[[B], L],
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    scheduler: Scheduler | Sequence[Scheduler] | None = None,
    clip_norm: float | None = None,
    scaler: GradScaler | None = None,
    size: Callable[[B], int] | None = None,
    micro_batch: int | Literal["auto"] | None = None,
    skip_non_finite: bool = False,
    shard_gradients: bool = True,
    allow_eval_mode: bool = False,
) -> TrainStep[B, L]:
    """A step that makes one update, and returns the forward function's output, detached.

    It leaves the unscaled gradients in place and never changes the model's mode. Given a group
    from `grouped`, it accumulates to the gradient of one large batch: each batch counts by what
    its cross-entropy or NLL was divided by, and for any other loss by its size. A batch or group
    of size 0 makes no update.

    Args:
        forward: Its output has a `loss`, or is the loss: the mean over the batch.
        model: The module that is trained, in any DDP, FSDP2 or compile wrapper.
        optimizer: One, or a list of them for different parameters. Each step zeroes them first.
        scheduler: One or a list, stepped with each update that is not skipped.
        clip_norm: The largest total norm of the unscaled gradients, over all optimizers.
        scaler: For float16.
        size: Counts a batch, if the loss is a mean over other things than its samples.
        micro_batch: Split each batch along its first dimension into pieces of at most so many
            samples, and accumulate. `"auto"` begins with the whole batch, and whenever memory runs
            out, halves the size and repeats the iteration.
        skip_non_finite: Make no update if the loss or the gradient norm is not finite on any rank.
            The buffers are put back, and metrics leave the step out. It waits for an accelerator.
        shard_gradients: Under FSDP2, shard the gradients after each batch of a group. `False`
            communicates only once for a group, but each rank then holds the whole gradients.
        allow_eval_mode: Train the model even if it is in eval mode.

    Raises:
        ValueError: An optimizer has none of the model's parameters, or a scheduler is another's.
            In the run: the model is in eval mode, or an optimizer never gets a gradient.
        TypeError: The optimizer needs a closure, or the scheduler a metric.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> batch = torch.ones(4, 2)
        >>> bool(step(batch) > step(batch))
        True
    """
    arguments.function(forward, "The forward function", ("batch",), EXAMPLE)
    model = module_of(model, "The second argument", EXAMPLE)
    optimizers = tuple(optimizer) if isinstance(optimizer, Sequence) else (optimizer,)
    step_checks.require_optimizers(optimizers, model)
    given = scheduler if isinstance(scheduler, Sequence) else [scheduler]
    schedulers = tuple(each for each in given if each is not None)
    for each in schedulers:
        step_checks.require_scheduler(each, optimizers)
    arguments.instance(skip_non_finite, bool, "skip_non_finite", "True or False", EXAMPLE)
    if clip_norm is not None:
        clip_norm = arguments.real(clip_norm, "clip_norm", EXAMPLE, above=0)
    if scaler is not None:
        arguments.instance(scaler, GradScaler, "scaler", "a GradScaler", 'GradScaler("cuda")')
    if size is not None:
        arguments.function(size, "size", ("batch",), "size=lambda batch: len(batch[0])")
    if micro_batch not in (None, "auto"):
        example = 'micro_batch=4, or micro_batch="auto"'
        micro_batch = arguments.whole(micro_batch, "micro_batch", example)
    # The forward function may hold the wrapper, where `model` is the module inside it.
    outer = [w for w in reached(DistributedDataParallel, forward) if w.module is model]
    model = outer[0] if outer else model
    sharded = bool(ddp.sharded([model]))
    parallel = sharded or bool(ddp.replicated([model]))
    shared = {id(p) for wrapper in ddp.replicated([model]) for p in wrapper.parameters()}
    trained = (p for each in optimizers for p in parameters_of(each) if p.requires_grad)
    own = parallel and any(id(p) not in shared and not ranks.is_sharded(p) for p in trained)
    update = Update(optimizers, schedulers, clip_norm, scaler, own)
    with_buffers = [each for each in model.modules() if compat.buffers_of(each)]
    kept = with_buffers if skip_non_finite else None
    in_step = sharded or any(isinstance(each, nn.SyncBatchNorm) for each in model.modules())
    mode_of = None if allow_eval_mode else bare_modules(model)[0][1]
    accumulation = Accumulation(
        forward, model, update, size, parallel, in_step, not shard_gradients, mode_of
    )
    micro = Halving(forward, model, update) if micro_batch == "auto" else micro_batch
    return TrainStep(accumulation, update, size, micro, kept, GradientCheck(model, optimizers))
