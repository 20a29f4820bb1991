"""`train_step`: one update of the weights, from one batch or a group of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Generic, TypeVar, cast, overload

import attrs
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fnloop import _arguments as arguments
from fnloop._distributed import collectives, ddp
from fnloop._distributed.collectives import Sizes
from fnloop._language.groups import Group
from fnloop._state.objects.stateful import Updater, is_stateful, parameters_of, saved_buffers
from fnloop._state.traversal import reached
from fnloop._torch import compat, ranks
from fnloop._torch.models import Model, module_of
from fnloop._torch.nested import map_tensors
from fnloop._torch.outputs import WithLoss, joined, loss_of
from fnloop._torch.sizes import default_size
from fnloop._training.forward import Supervised
from fnloop._training.update import Scheduler, Update

B = TypeVar("B")
O = TypeVar("O")
L = TypeVar("L", bound=WithLoss)

_EXAMPLE = "fl.train_step(forward, model, optimizer, scheduler=scheduler, clip_norm=1.0)"


@attrs.define(eq=False, repr=False)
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
    _left_out: int = 0
    _mode_checked: bool = False
    _gradients_checked: bool = False

    @overload
    def __call__(self, batch: B, /) -> O: ...
    @overload
    def __call__(self, batch: Group[B], /) -> O: ...
    def __call__(self, batch: B | Group[B], /) -> O:
        return self.with_rank_sizes(batch, None)

    def with_rank_sizes(self, batch: B | Group[B], sizes: Sizes | None, /) -> O:
        """A loop on several ranks calls this form, if it has exchanged the batch sizes already."""
        if not self._mode_checked:
            self._check_mode()
        self.update.zero_grad()
        put_back = None if self._with_buffers is None else saved_buffers(self._with_buffers)
        if isinstance(batch, Group):
            counted = None if self.size_of else batch.sizes
            own = counted or [int((self.size_of or default_size)(each)) for each in batch]
            sizes = self._exchanged(sum(own), sizes)
            output = self._accumulate(batch, own, sizes)
        else:
            own = [int(self.size_of(batch)) if self.size_of else _size_if_clear(batch)]
            sizes = self._exchanged(own[0], sizes)
            output = self._backward(batch, 1 if own[0] else 0, sizes)
        if not any(sizes() if sizes else own):
            return output
        if put_back is None:
            self.update.make(None, agree=sizes is not None)
            return output
        loss = torch.as_tensor(loss_of(output) if any(own) else 0.0)
        if not self.update.make(loss, agree=sizes is not None):
            put_back()
            self._left_out += 1
        return output

    def steps_left_out(self) -> int | None:
        return None if self._with_buffers is None else self._left_out

    def _exchanged(self, own: int, known: Sizes | None) -> Sizes | None:
        """Each rank's size, or `None` if this rank trains by itself."""
        if not self._parallel or ranks.world()[1] == 1:
            return None
        return known or collectives.exchange_sizes(own)

    def _accumulate(self, group: Group[B], sizes: Sequence[int], by_rank: Sizes | None) -> O:
        total = sum(sizes) or 1
        shares = [size / total for size in sizes]
        if (
            self._sharded
            and ranks.world()[1] > 1
            and len({n for (n,) in collectives.exchange([len(group)])}) > 1
        ):
            raise ValueError(
                "A sharded model needs groups of as many batches on every rank. Use fl.loader, "
                "which gives the ranks equal numbers of batches."
            )
        *earlier, last = [
            (batch, share, by_rank) for batch, share in zip(group, shares, strict=True)
        ]
        outputs: list[O] = []
        copied: set[int] = set()
        unsynced = ddp.without_gradient_sync(self._model, fsdp_too=self._keeps_whole_gradients)
        with unsynced if self._parallel else nullcontext():
            for each in earlier:
                # The next forward pass may reuse this memory, as it does with CUDA graphs.
                outputs.append(map_tensors(Tensor.clone, self._backward(*each)))
                if compat.uses_cuda_graphs():
                    self._copy_new_gradients(copied)
        outputs.append(self._backward(*last))
        output = joined(outputs, shares)
        group.report(outputs, output)
        return output

    def _copy_new_gradients(self, copied: set[int]) -> None:
        """A parameter's first gradient is the graph's own output, which its next run overwrites."""
        for parameter in self._model.parameters():
            if parameter.grad is not None and id(parameter) not in copied:
                copied.add(id(parameter))
                parameter.grad = parameter.grad.clone()

    def _backward(self, batch: B, weight: float, sizes: Sizes | None) -> O:
        output = self._forward(batch)
        loss = loss_of(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise _unusable(loss)
        if sizes is not None:  # The others' sizes have travelled during the forward pass.
            rank, world_size = ranks.data_share()
            weight *= sizes()[rank] * world_size / (sum(sizes()) or 1)
        if weight != 1:
            loss = loss * weight
        # The mean over a batch of size 0 is NaN, but other ranks wait for this backward pass.
        if weight or self._parallel:
            scaler = self.update.scaler
            with nullcontext() if weight else _with_zero_gradients(loss):
                torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
            if not self._gradients_checked:
                self._check_gradients()
        return _detached(output)

    def _check_gradients(self) -> None:
        self._gradients_checked = True
        # FSDP may give its shards no gradients until a group's last batch.
        if not (self._sharded or self.update.has_gradients()):
            arguments.warn(
                "The loss gave none of the optimizer's parameters a gradient, so nothing trains. "
                "Build the forward function from the same model as the optimizer."
            )

    def _check_mode(self) -> None:
        self._mode_checked = True
        if not any(module.training for module in self._model.modules()):
            arguments.warn(
                "The whole model is in eval mode, as from_pretrained() leaves it, so dropout and "
                "batch norm do not train. Call model.train() first: train_step changes no modes."
            )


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
) -> TrainStep[B, L]:
    """A step that makes one update, and returns the forward function's output, detached.

    It leaves the unscaled gradients in place and never changes the model's mode. Given a group
    from `grouped`, it accumulates, weighing each batch by its size. A batch or group of size 0
    makes no update.

    Args:
        forward: Its output has a `loss`, or is the loss: the mean over the batch.
        model: The module that is trained, in any DDP, FSDP2 or compile wrapper.
        optimizer: One, or a list of them for different parameters. Each step zeroes them first.
        scheduler: One or a list, stepped with each update that is not skipped.
        clip_norm: The largest total norm of the unscaled gradients, over all optimizers.
        scaler: For float16.
        size: Counts a batch: its tokens, say, if the loss is a mean over those.
        skip_non_finite: Make no update if the loss or the gradient norm is not finite on any rank.
            The buffers are put back, and metrics leave the step out. It waits for an accelerator.
        shard_gradients: Under FSDP2, shard the gradients after each batch of a group. `False`
            communicates only once for a group, but each rank then holds the whole gradients.

    Raises:
        ValueError: An optimizer has none of the model's parameters, or a scheduler is another's.
        TypeError: The optimizer needs a closure, or the scheduler a metric.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> batch = torch.ones(4, 2)
        >>> bool(step(batch) > step(batch))
        True
    """
    arguments.function(forward, "The forward function", ("batch",), _EXAMPLE)
    model = module_of(model, "The second argument", _EXAMPLE)
    optimizers = tuple(optimizer) if isinstance(optimizer, Sequence) else (optimizer,)
    _require_optimizers(optimizers, model)
    given = scheduler if isinstance(scheduler, Sequence) else [scheduler]
    schedulers = tuple(each for each in given if each is not None)
    for each in schedulers:
        _require_scheduler(each, optimizers)
    arguments.instance(skip_non_finite, bool, "skip_non_finite", "True or False", _EXAMPLE)
    if clip_norm is not None:
        clip_norm = arguments.real(clip_norm, "clip_norm", _EXAMPLE, above=0)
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
    return TrainStep(forward, model, update, size, parallel, sharded, kept, not shard_gradients)


def require_optimizer(optimizer: Optimizer, model: nn.Module, example: str) -> None:
    arguments.instance(optimizer, Optimizer, "The optimizer", "a torch optimizer", example)
    if set(map(id, model.parameters())).isdisjoint(map(id, parameters_of(optimizer))):
        raise ValueError(
            "The optimizer holds none of the model's parameters, so nothing would train. Build it "
            "from model.parameters(), after the model is made and sharded."
        )


def _require_optimizers(optimizers: Sequence[Optimizer], model: nn.Module) -> None:
    for optimizer in optimizers or [cast("Optimizer", optimizers)]:
        require_optimizer(optimizer, model, _EXAMPLE)
        if isinstance(optimizer, LBFGS):
            raise TypeError(
                "LBFGS needs a closure. Write its step by hand, and pass that to fl.Loop."
            )
    held = [{*map(id, parameters_of(each))} for each in optimizers]
    if sum(map(len, held)) > len(set().union(*held)):
        raise ValueError("Two of the optimizers hold the same parameter. Give each to just one.")


def _require_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> None:
    steps = is_stateful(scheduler) and callable(getattr(scheduler, "step", None))
    if not steps or isinstance(scheduler, Optimizer):
        raise TypeError(
            "scheduler must be a torch scheduler, or have step(), state_dict() and "
            f"load_state_dict(), got {arguments.shown(scheduler)}. For example: {_EXAMPLE}"
        )
    if isinstance(getattr(scheduler, "scheduler", scheduler), ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau steps on a metric, not with each update. Add it to the plan: "
            'fl.schedule(scheduler, Events.EPOCH_COMPLETED, metric="val/loss").'
        )
    by_hand = (
        "fl.on(Events.EPOCH_COMPLETED, lambda m: scheduler.step(m.epoch), updates=[scheduler])"
    )
    arguments.function(scheduler.step, "The scheduler's step", (), by_hand)
    # A wrapper, such as Accelerate's, shares its groups with the optimizer inside.
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    if groups is not None and not any(groups is each.param_groups for each in optimizers):
        raise ValueError("The scheduler belongs to another optimizer. Build it from this one.")


def _size_if_clear(batch: object) -> int:
    try:
        return default_size(batch, warns=False)
    except ValueError:  # The ranks then weigh the same, as in plain DDP.
        return 1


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
