"""`train_step`: one update of the weights, from one batch or a group of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Generic, TypeVar, cast, overload

import attrs
import torch
from torch import Tensor, nn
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
from fnloop._torch.losses import UNKNOWN, Watch
from fnloop._torch.models import Model, module_of
from fnloop._torch.nested import map_tensors
from fnloop._torch.outputs import Amount, WithLoss, choose, joined, loss_of
from fnloop._torch.sizes import are_given, default_size, samples_in
from fnloop._training import step_checks
from fnloop._training.forward import Supervised
from fnloop._training.step_checks import EXAMPLE, GradientCheck
from fnloop._training.update import Scheduler, Update
from fnloop._training.weighting import Weighting

B = TypeVar("B")
O = TypeVar("O")
L = TypeVar("L", bound=WithLoss)


@attrs.define(eq=False, repr=False, slots=False)
class TrainStep(Updater, Generic[B, O]):
    """A step that takes a batch or a `Group`. Build one with `train_step`."""

    _forward: Callable[[B], O]
    _model: nn.Module
    update: Update
    size_of: Callable[[B], int] | None
    """Counts a batch. A `Loop` without a `size=` of its own uses this."""
    _parallel: bool
    _sharded: bool
    _with_buffers: list[nn.Module] | None
    """The modules whose buffers a skipped update puts back. `None` if none is ever skipped."""
    _keeps_whole_gradients: bool
    _gradients: GradientCheck
    _mode_of: nn.Module | None
    """The model without its wrappers. It is `None` if eval mode is allowed."""
    _checked_mode: bool | None = None
    _left_out: int = 0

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
        if isinstance(batch, Group):
            counted = None if self.size_of else batch.sizes
            own = counted or [int((self.size_of or default_size)(each)) for each in batch]
            sizes = self._exchanged(sum(own), sizes)
            output = self._accumulate(batch, own, sizes)
        else:
            size = int(self.size_of(batch)) if self.size_of else samples_in(batch)
            own = [1 if size is None else size]  # The ranks then weigh the same, as in plain DDP.
            sizes = self._exchanged(own[0], sizes)
            if sizes is None:
                output = self._backward(batch, own[0], None)
            else:
                with self._watch() as watch:
                    weighting = Weighting(own, sizes, watch, is_a_group=False)
                    output = self._backward(batch, own[0], weighting)
                weighting.correct(self._parameters)
                count = weighting.denominators[0]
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

    def at_the_end(self) -> None:
        self._gradients.at_the_end()

    def _watch(self) -> AbstractContextManager[Watch | None]:
        """A count that the user gives wins over the loss's own."""
        return nullcontext() if self.size_of or are_given.get() else Watch()

    def steps_left_out(self) -> int | None:
        return None if self._with_buffers is None else self._left_out

    def _exchanged(self, own: int, known: Sizes | None) -> Sizes | None:
        """Each rank's size, or `None` if this rank trains by itself."""
        if not self._parallel or ranks.world()[1] == 1:
            return None
        return known or collectives.exchange_sizes(own)

    def _accumulate(self, group: Group[B], sizes: Sequence[int], by_rank: Sizes | None) -> O:
        if (
            self._sharded
            and ranks.world()[1] > 1
            and len({n for (n,) in collectives.exchange([len(group)])}) > 1
        ):
            raise ValueError(
                "A sharded model needs groups of as many batches on every rank. Use fl.loader, "
                "which gives the ranks equal numbers of batches."
            )
        outputs: list[O] = []
        copied: set[int] = set()
        with self._watch() as watch:
            weighting = Weighting(sizes, by_rank, watch, is_a_group=True)

            def add(index: int) -> None:
                output = self._backward(group[index], sizes[index], weighting)
                is_last = index == len(group) - 1
                # The next forward pass may reuse this memory, as it does with CUDA graphs.
                output = map_tensors(lambda t: t if t.ndim else t.clone(), output)
                weighting.note(cast("Tensor", loss_of(output)))
                if self.reduce and len(group) > 1:
                    output = self.reduce(group, index, output)
                if not is_last:
                    output = map_tensors(lambda t: t.clone() if t.ndim else t, output)
                outputs.append(output)
                if not is_last and compat.uses_cuda_graphs():
                    self._copy_new_gradients(copied)

            whole = self._keeps_whole_gradients
            unsynced = ddp.without_gradient_sync(self._model, fsdp_too=whole)
            with unsynced if self._parallel else nullcontext():
                for index in range(len(group) - 1):
                    add(index)
            add(len(group) - 1)
        weighting.correct(self._parameters)
        losses = [cast("Tensor", loss_of(each)) for each in outputs]
        loss = weighting.joined(losses) if len(group) > 1 else None
        output = joined(outputs, [size / (sum(sizes) or 1) for size in sizes], loss)
        group.report(outputs, output)
        return output

    def _parameters(self) -> Iterable[Tensor]:
        trained = (p for each in self.update.optimizers for p in parameters_of(each))
        return {id(each): each for each in (*self._model.parameters(), *trained)}.values()

    def _copy_new_gradients(self, copied: set[int]) -> None:
        """A parameter's first gradient is the graph's own output, which its next run overwrites."""
        for parameter in self._model.parameters():
            if parameter.grad is not None and id(parameter) not in copied:
                copied.add(id(parameter))
                parameter.grad = parameter.grad.clone()

    def _backward(self, batch: B, size: int, weighting: Weighting | None) -> O:
        output = self._forward(batch)
        # The forward function may set the mode itself, so this comes after it.
        if self._mode_of is not None and self._mode_of.training is not self._checked_mode:
            step_checks.refuse_eval_mode(self._model)
            self._checked_mode = self._mode_of.training
        loss = loss_of(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise _unusable(loss)
        factor = weighting.factor(loss) if weighting else float(bool(size))
        if isinstance(factor, Tensor):
            loss, counts = loss * factor.to(loss.dtype), bool(size)
        else:
            loss, counts = loss if factor == 1 else loss * factor, bool(factor)
        # The mean over a batch of size 0 is NaN, but other ranks wait for this backward pass.
        if size or self._parallel:
            scaler = self.update.scaler
            with nullcontext() if counts else _with_zero_gradients(loss):
                torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
        return _detached(output)


def train_step(
    forward: Callable[[B], L],
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    scheduler: Scheduler | Sequence[Scheduler] | None = None,
    clip_norm: float | None = None,
    scaler: GradScaler | None = None,
    size: Callable[[B], int] | None = None,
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
    checks = (
        GradientCheck(model, optimizers),
        None if allow_eval_mode else bare_modules(model)[0][1],
    )
    return TrainStep(
        forward, model, update, size, parallel, sharded, kept, not shard_gradients, *checks
    )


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
