"""What DDP and FSDP2 need around an accumulation, an evaluation and a resumption."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fnloop import _arguments as arguments
from fnloop._torch import compat


def replicated(models: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    modules = (module for model in models for module in model.modules())
    return [*dict.fromkeys(m for m in modules if isinstance(m, DistributedDataParallel))]


def sharded(models: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
    kind = getattr(fsdp, "FSDPModule", ())
    return [module for model in models for module in model.modules() if isinstance(module, kind)]


@contextmanager
def without_gradient_sync(model: nn.Module, *, fsdp_too: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for wrapper in replicated([model]):
            stack.enter_context(wrapper.no_sync())
        for module in sharded([model]) if fsdp_too else ():
            module.set_requires_gradient_sync(False, recurse=False)
            stack.callback(module.set_requires_gradient_sync, True, recurse=False)
        yield


@contextmanager
def without_buffer_sync(
    models: Iterable[nn.Module], *, synced: Iterable[nn.Module]
) -> Iterator[None]:
    """Let each rank take its own number of forward passes, with rank 0's buffers in `synced`."""
    models = list(models) if dist.is_available() and dist.is_initialized() else []
    with ExitStack() as stack:
        for wrapper in replicated(models):
            due = wrapper.require_forward_param_sync
            stack.callback(setattr, wrapper, "require_forward_param_sync", due)
            wrapper.require_forward_param_sync = False
        for module in sharded(models):
            stack.callback(module.reshard)  # Only a backward pass would do so by itself.
        wrapped = [*synced, *replicated(models)] if synced else []
        for buffer in dict.fromkeys(b for model in wrapped for b in model.buffers()):
            if type(buffer) is torch.Tensor and _backend_takes(buffer):
                stack.callback(buffer.data.copy_, buffer.detach().clone())
                shared = buffer.detach().clone().contiguous()
                dist.broadcast(shared, 0)
                buffer.data.copy_(shared)
        yield


def _backend_takes(tensor: torch.Tensor) -> bool:
    return tensor.device.type in dist.get_backend_config()


def fix_buckets(wrapper: DistributedDataParallel) -> None:
    """Settle DDP's buckets before the first step.

    It rearranges them after its first backward pass. With three ranks or more that changes the
    order of the sums, so a resumed run's first update would differ in its last bits.
    """
    if (
        compat.has_rebuilt_buckets(wrapper)
        or wrapper.find_unused_parameters
        or not torch.is_grad_enabled()
    ):
        return
    if wrapper.static_graph or any(getattr(m, "sparse", None) is True for m in wrapper.modules()):
        if dist.get_rank() == 0:
            arguments.warn(
                "This run may not resume bit for bit: with static_graph=True or sparse gradients, "
                "DDP sums a process's first gradients in another order. For exactness, use "
                "find_unused_parameters=True and no static graph."
            )
        return
    parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        device = parameters[0].device
        total = compat.forward_in_place_of_module(
            wrapper, lambda: reduce(torch.add, (each.sum().to(device) for each in parameters))
        )
        torch.autograd.backward(total)


def synchronise_buffers(wrapper: DistributedDataParallel) -> None:
    """Do what DDP does before an iteration's first forward pass, which then involves no other."""
    with wrapper.no_sync():
        compat.forward_in_place_of_module(wrapper, lambda: torch.empty(0))


def synchronise_gradients(wrapper: DistributedDataParallel) -> None:
    """Average the gradients that were accumulated under `no_sync`, by a pass that adds nothing."""
    parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    nothing: Any = _NoGradients
    total = compat.forward_in_place_of_module(wrapper, lambda: nothing.apply(*parameters))
    torch.autograd.backward(total)


class _NoGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)
