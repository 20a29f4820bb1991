"""All uses of torch's private names, and of features that differ between its versions.

`tests/torch_helpers/test_compat.py` fails when one of these names goes away.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Final, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed.checkpoint.storage import StorageReader

COMPILED: Final = "_orig_mod"
"""The attribute under which `torch.compile` holds a module."""
HOLDERS: Final = frozenset({COMPILED, "_forward_module", "_original_module", "_fnloop_model"})
"""The same for all wrappers that add a step to parameters' names: Fabric's two, and our own."""
WRAPPED: Final = HOLDERS | {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""All attributes under which wrappers hold a module."""
SUBMODULES: Final = "_modules"
"""The attribute that holds a module's children."""
MODULE_MEMBERS: Final = (SUBMODULES, "_parameters", "_buffers")
CHAINED_SCHEDULERS: Final = "_schedulers"
MILESTONES: Final = "_milestones"
ONE_CYCLE_PHASES: Final = "_schedule_phases"
LAST_RATES: Final = "_last_lr"
"""These four are keys of a scheduler's state."""
SCALER_STAGES: Final = "_per_optimizer_states"
"""Where a `GradScaler` notes, within one step, which optimizers it has unscaled and stepped."""
EXTRA_STATE: Final = "_extra_state"
"""The last part of a state dict's key for `get_extra_state()`."""
_CLASS_LOSSES: Final = ("cross_entropy_loss", "nll_loss_nd")
MEAN_REDUCTION: Final = 1
"""How those kernels are told of `reduction="mean"`. For "none" it is 0."""
SHARD_INDEX_NAMES: Final = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
"""The names of torch's, by module, that the pickled index of a distributed checkpoint holds."""


def numpy_state_bytes() -> bytes | None:
    """The global Mersenne Twister's 624 words and position, 100 times faster than `get_state`."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]  # its stub omits it
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, 625 * 4)


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change. A tensor from inference mode has none."""
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def class_losses_wrapped(
    wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]],
) -> Iterator[None]:
    """Wrap the kernels that `cross_entropy` and `nll_loss` look up on each call."""
    kernels = {name: getattr(torch._C._nn, name) for name in _CLASS_LOSSES}
    vars(torch._C._nn).update({name: _wrapped(wrap, name, each) for name, each in kernels.items()})
    try:
        yield
    finally:
        vars(torch._C._nn).update(kernels)


@functools.cache
def _wrapped(wrap: Callable[[Any], Any], name: str, kernel: Callable[..., Tensor]) -> object:
    wrapper = wrap(kernel)
    # TorchScript then compiles a call of the wrapper as one of the kernel.
    torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")
    return wrapper


def is_an_ordinary_result(tensor: Tensor) -> bool:
    """Whether it has values, and is not being traced or transformed."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's Euclidean norm, computed by one kernel."""
    return torch._foreach_norm(tensors, 2, dtype)


def gradient_dtype(parameter: Tensor) -> torch.dtype | None:
    """Before torch 2.10, a gradient always has its parameter's dtype."""
    return getattr(parameter, "grad_dtype", parameter.dtype)


def uses_cuda_graphs() -> bool:
    """Whether `torch.compile` may have recorded CUDA graphs, which reuse their outputs' memory."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def has_recompiled_for_shapes() -> bool:
    """Whether `torch.compile` has made a size dynamic by itself, on seeing a second one."""
    if (pgo := sys.modules.get("torch._dynamo.pgo")) is None:
        return False
    entries = (
        e for code in (pgo._CODE_STATE or {}).values() for e in code.automatic_dynamic.values()
    )
    sizes = (each.size for each in entries if isinstance(each.size, tuple))
    # With `dynamic=True` it notes the sizes too, but as a rule no guard on them fails.
    failures = sys.modules["torch._dynamo.utils"].guard_failures.values()
    has_failed = any("size mismatch" in str(each) for code in failures for each in code)
    return has_failed and any(pgo.auto_dynamic in each for each in sizes)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers. Unlike `named_buffers`, this includes those that are `None`."""
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def module_versions(state: object) -> Mapping[str, Any] | None:
    """What a module's state dict notes about each submodule, for `load_state_dict`."""
    return getattr(state, "_metadata", None)


def set_module_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
    vars(state)["_metadata"] = versions


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether hooks can be registered. A wrapper may never have called `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def chained_schedulers(scheduler: LRScheduler) -> Sequence[LRScheduler]:
    return getattr(scheduler, CHAINED_SCHEDULERS, ())


def has_live_workers(loader: DataLoader[Any]) -> bool:
    return loader._iterator is not None


def drop_workers(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def hook_states(wrapper: DistributedDataParallel) -> list[object]:
    """The states of its communication hooks. Many hooks take just a process group."""
    states = [state for _, state in wrapper._comm_hooks]
    return [each for each in states if not isinstance(each, dist.ProcessGroup | None)]


def has_rebuilt_buckets(wrapper: DistributedDataParallel) -> bool:
    return wrapper._has_rebuilt_buckets


def forward_in_place_of_module(
    wrapper: DistributedDataParallel, fn: Callable[[], Tensor]
) -> Tensor:
    """Run DDP's forward pass around `fn()`, without calling the wrapped module."""
    vars(wrapper)["_run_ddp_forward"] = lambda placeholder: fn()
    try:
        # With `device_ids`, DDP fails on a call that has no inputs to move.
        output: Tensor = wrapper.forward(None)  # type: ignore[no-untyped-call]  # torch has no types
        return output
    finally:
        del vars(wrapper)["_run_ddp_forward"]


@contextmanager
def before_fsdp_collectives(module: Any, call: Callable[[], None]) -> Iterator[None]:
    """Call this before each all-gather and reduce-scatter, once its buffers are allocated."""
    with ExitStack() as stack:
        for group in module._get_fsdp_state()._fsdp_param_groups:
            for name in ("_all_gather_comm", "_reduce_scatter_comm"):
                stack.callback(setattr, group, name, collective := getattr(group, name))
                setattr(group, name, _Preceded(collective, call))
        yield


class _Preceded:
    def __init__(self, collective: Any, call: Callable[[], None]) -> None:
        self._collective, self._call, self.allocate = collective, call, collective.allocate

    def __call__(self, *given: object, **keywords: object) -> object:
        self._call()
        return self._collective(*given, **keywords)


def is_out_of_memory(error: Exception) -> bool:
    """The allocators of the CPU and of MPS, cuBLAS and cuDNN have no class of error for this."""
    texts = r"DefaultCPUAllocator|out of memory|(CUBLAS|CUDNN)_STATUS_\w*ALLOC\w*_FAILED"
    is_told = isinstance(error, RuntimeError) and re.search(texts, str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_told)


def store_of(group: dist.ProcessGroup) -> Store:
    """`ProcessGroup.get_group_store` exists only from torch 2.9."""
    return dist.distributed_c10d._get_process_group_store(group)


def delete_gloo_addresses() -> None:
    """Delete from the store the keys under which gloo's ranks have found each other."""
    store: Any = store_of(cast("dist.ProcessGroup", dist.group.WORLD))
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if not hasattr(store, "list_keys"):  # Each group's keys are then named by their pattern.
        for group, (_, own) in dist.distributed_c10d._world.pg_map.items():
            for rank in range(group.size()):
                own.delete_key(f"cpu//0/{rank}")
        return
    for key in store.list_keys():
        if re.search(r"//cpu//\d+/\d+$", key):
            store.delete_key(key)


def destroy_group(group: dist.ProcessGroup) -> None:
    """Destroy a gloo group right after a collective, which may have failed."""
    if torch.__version__ < "2.13":
        # torch 2.6 joins gloo's threads while it holds the GIL. They need that to free the last
        # collective's tensors, and would deadlock if they did not get it now.
        time.sleep(0.5)
    dist.destroy_process_group(group)


def timeouts_of(group: dist.ProcessGroup) -> list[timedelta]:
    """The timeout of each of the group's backends. Some third-party backends do not tell theirs."""
    options = (getattr(group._get_backend(d), "options", None) for d in group._device_types)
    return [each._timeout for each in options if each is not None]


def shard_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's shard of a tensor that all ranks have. In torch 2.6, rank 0 sends it."""
    from torch.distributed.tensor import distribute_tensor

    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return distribute_tensor(whole, like.device_mesh, like.placements)


def stored_parts(index: Any) -> Iterator[tuple[str, str, int, int]]:
    """For a distributed checkpoint: each part's key, and its file, offset and length."""
    for place, part in index.storage_data.items():
        yield place.fqn, part.relative_path, part.offset, part.length


def tensor_builders() -> dict[str, Callable[..., object]]:
    """What a file of `torch.save` calls to make its tensors. A subclass becomes a plain tensor."""
    names = ("tensor", "tensor_v2", "tensor_v3", "parameter", "sparse_tensor", "qtensor")
    return {
        **{f"torch._utils._rebuild_{n}": getattr(torch._utils, f"_rebuild_{n}") for n in names},
        "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
        "torch._tensor._rebuild_from_type_v2": lambda build, kind, given, state: build(*given),
        "torch.serialization._get_layout": torch.serialization._get_layout,
        "torch.Size": torch.Size,
        "torch.device": torch.device,
    }


def load_shards_alone(tensors: dict[str, Tensor], reader: StorageReader) -> None:
    """Fill the tensors from a distributed checkpoint, without a collective."""
    from torch.distributed.checkpoint import state_dict_loader as loading

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|`load_state_dict` is depr")
        # In torch 2.6, only the function that `load` replaces takes `no_dist`.
        recent = "no_dist" in inspect.signature(loading.load).parameters
        load = loading.load if recent else loading.load_state_dict
        load(tensors, storage_reader=reader, no_dist=True)
