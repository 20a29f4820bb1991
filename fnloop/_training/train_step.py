"""`train_step`: one update of the weights, from one batch or a group of them."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar, cast, overload

import attrs
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fnloop import _arguments as arguments
from fnloop._distributed import collectives, ddp
from fnloop._distributed.collectives import Sizes
from fnloop._language.groups import Group
from fnloop._torch import compat, ranks
from fnloop._torch.find_state import reached
from fnloop._torch.nested import default_size, map_tensors
from fnloop._torch.outputs import WithLoss, joined, loss_of
from fnloop._torch.stateful import Updater, parameters_of
from fnloop._training.forward import Supervised

B = TypeVar("B")
O = TypeVar("O")
L = TypeVar("L", bound=WithLoss)

_EXAMPLE = "fl.train_step(forward, model, optimizer, scheduler=scheduler, clip_norm=1.0)"


@attrs.define(eq=False, repr=False)
class TrainStep(Updater, Generic[B, O]):
    """A step that takes a batch or a `Group`. Build one with `train_step`."""

    _forward: Callable[[B], O]
    _model: nn.Module
    _optimizer: Optimizer
    _scheduler: LRScheduler | None
    _clip_norm: float | None
    _scaler: GradScaler | None
    size_of: Callable[[B], int] | None
    """Counts a batch. A `Loop` without a `size=` of its own uses this."""
    _parallel: bool
    _sharded: bool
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
        self._optimizer.zero_grad()
        if isinstance(batch, Group):
            output = self._accumulate(batch, sizes)
        else:
            weighing = self._weighing(batch, sizes) if self._parallel else None
            output = self._backward(batch, 1, weighing)
        self._update()
        return output

    def updated_objects(self) -> list[object]:
        """What a checkpoint plan must list beside the model."""
        scaler = self._scaler if self._scaler and self._scaler.is_enabled() else None
        return [each for each in (self._optimizer, self._scheduler, scaler) if each is not None]

    def _accumulate(self, group: Group[B], by_rank: Sizes | None) -> O:
        counted = None if self.size_of else group.sizes
        sizes = counted or [int((self.size_of or default_size)(batch)) for batch in group]
        total = sum(sizes) or 1
        shares = [size / total for size in sizes]
        weighing = self._weighing(group, by_rank, sum(sizes)) if self._parallel else None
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
            (batch, share, weighing) for batch, share in zip(group, shares, strict=True)
        ]
        outputs: list[O] = []
        copied: set[int] = set()
        with ddp.without_gradient_sync(self._model) if self._parallel else nullcontext():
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

    def _weighing(
        self, batch: Any, sizes: Sizes | None, size: int | None = None
    ) -> Callable[[], float] | None:
        """Gives this rank's weight in the joined batch, once the others' sizes have arrived."""
        rank, world_size = ranks.world()
        if world_size == 1:
            return None
        if sizes is None:
            if size is None:
                size = self.size_of(batch) if self.size_of else _size_if_clear(batch)
            sizes = collectives.exchange_sizes(int(size))
        return lambda: sizes()[rank] * world_size / (sum(sizes()) or 1)

    def _backward(self, batch: B, weight: float, weighing: Callable[[], float] | None) -> O:
        output = self._forward(batch)
        loss = loss_of(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise _unusable(loss)
        if weighing is not None:
            weight *= weighing()
        if weight != 1:
            loss = loss * weight
        # The mean over a batch of size 0 is NaN, but other ranks wait for this backward pass.
        if weight or self._parallel:
            torch.autograd.backward(loss if self._scaler is None else self._scaler.scale(loss))
            if not self._gradients_checked:
                self._check_gradients()
        return _detached(output)

    def _update(self) -> None:
        optimizer, scaler = self._optimizer, self._scaler
        if scaler is not None and self._has_gradients():
            scaler.unscale_(optimizer)
        else:
            scaler = None  # It refuses to step without any, as after a group of size 0.
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters_of(optimizer), self._clip_norm)
        if scaler is None:
            optimizer.step()
        elif not _scaled_step(scaler, optimizer, must_know=self._scheduler is not None):
            return
        if self._scheduler is not None:
            self._scheduler.step()

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in parameters_of(self._optimizer))

    def _check_gradients(self) -> None:
        self._gradients_checked = True
        # FSDP gives its shards no gradients until a group's last batch.
        if not (self._sharded or self._has_gradients()):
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
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: LRScheduler | None = None,
    clip_norm: float | None = None,
    scaler: GradScaler | None = None,
    size: Callable[[B], int] | None = None,
) -> TrainStep[B, L]:
    """A step that makes one update, and returns the forward function's output, detached.

    It leaves the unscaled gradients in place and never changes the model's mode. Given a group
    from `grouped`, it accumulates, weighing each batch by its size.

    Args:
        forward: Its output has a `loss`, or is the loss: the mean over the batch.
        model: The module that is trained, in any DDP, FSDP2 or compile wrapper.
        optimizer: It is zeroed at the start of each step.
        scheduler: Stepped with each update that the scaler does not skip.
        clip_norm: The largest total norm of the unscaled gradients.
        scaler: For float16.
        size: Counts a batch: its tokens, say, if the loss is a mean over those.
    """
    arguments.function(forward, "The forward function", ("batch",), _EXAMPLE)
    arguments.instance(model, nn.Module, "The second argument", "a torch.nn.Module", _EXAMPLE)
    require_optimizer(optimizer, model, _EXAMPLE)
    if isinstance(optimizer, LBFGS):
        raise TypeError("LBFGS needs a closure. Write its step by hand, and pass that to fl.Loop.")
    if scheduler is not None:
        _require_scheduler(scheduler, optimizer)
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
    return TrainStep(
        forward, model, optimizer, scheduler, clip_norm, scaler, size, parallel, sharded
    )


def require_optimizer(optimizer: Optimizer, model: nn.Module, example: str) -> None:
    arguments.instance(optimizer, Optimizer, "The optimizer", "a torch optimizer", example)
    if set(map(id, model.parameters())).isdisjoint(map(id, parameters_of(optimizer))):
        raise ValueError(
            "The optimizer holds none of the model's parameters, so nothing would train. Build it "
            "from model.parameters(), after the model is made and sharded."
        )


def _require_scheduler(scheduler: LRScheduler, optimizer: Optimizer) -> None:
    arguments.instance(scheduler, LRScheduler, "scheduler", "a torch scheduler", _EXAMPLE)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau steps on a metric, not with each update. Add it to the plan: "
            'fl.schedule(scheduler, Events.EPOCH_COMPLETED, metric="val/loss").'
        )
    if scheduler.optimizer is not optimizer:
        raise ValueError("The scheduler belongs to another optimizer. Build it from this one.")


def _size_if_clear(batch: object) -> int:
    try:
        return default_size(batch)
    except ValueError:  # The ranks then weigh the same, as in plain DDP.
        return 1


def _scaled_step(scaler: GradScaler, optimizer: Optimizer, *, must_know: bool) -> bool:
    """Step through the scaler, and say whether the update was made."""
    if must_know and optimizer.defaults.get("fused"):
        # A fused optimizer skips inside its kernel. Only the scale tells, and reading it waits.
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale() >= scale
    updates: list[object] = []
    with optimizer.register_step_post_hook(lambda *called: updates.append(called)):
        scaler.step(optimizer)
    scaler.update()
    return bool(updates)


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
