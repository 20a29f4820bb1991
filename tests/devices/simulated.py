"""An accelerator called "sim", with two devices, that computes on the CPU.

Its tensors are plain `torch.Tensor`s whose memory is the host's under another device's label. As
on a GPU, mixing devices raises, each device has its own generator, and a value reaches the host
only through a transfer, which is counted. torch cannot forget a backend, so import this only in a
process of its own.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")

to_host = Counter()
"""The number of transfers from each device."""
allocated = []
"""The bytes of each new tensor on a device."""


class Module:
    """What `torch.sim` offers, after the pattern of `torch.cuda`."""

    generators = (torch.Generator(), torch.Generator())

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 2

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, index):
        return self.generators[index].get_state()

    def set_rng_state(self, state, index):
        self.generators[index].set_state(state)


_pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
_pointer_in.restype, _pointer_in.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)


def _labelled(tensor, device):
    """The same memory as a tensor on that device, by editing the device in a DLPack header."""
    capsule = dlpack.to_dlpack(tensor)
    fields = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + 8)
    fields[:] = (1, 0) if device == CPU else (12, device.index)
    return dlpack.from_dlpack(capsule)


@contextmanager
def _drawing_on(device):
    own, host = Module.generators[device.index], torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _device_of(op, tensors, asked):
    if asked is not None and asked.type == "sim":
        return torch.device("sim", asked.index or 0)
    devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
    if len(devices) > 1 and "index" not in str(op):
        raise RuntimeError(f"Expected all tensors on one device in {op}, but found {devices}.")
    return next(each for each in devices if each != CPU)


def _compute(op, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    device = _device_of(op, tensors, kwargs.get("device"))
    if op in (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default):
        to_host[device] += 1
    if "device" in kwargs:
        kwargs["device"] = CPU
    if "bitwise" in str(op):  # The dispatcher has turned a constant into a Python number.
        args = [torch.tensor(each) if type(each) is bool else each for each in args]
    originals = {}

    def on_host(tensor):
        if tensor.is_cpu:
            return tensor
        # An operation may resize an empty tensor, which borrowed memory does not allow.
        alias = _labelled(tensor, CPU) if tensor.numel() else _labelled(tensor, CPU).clone()
        originals[id(alias)] = tensor
        return alias

    def on_device(tensor):
        original = originals.get(id(tensor))
        if original is None:
            allocated.append(tensor.nbytes)
            return _labelled(tensor, device)
        if original.shape != tensor.shape:
            original.data = _labelled(tensor, device)
        return original

    args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
    with _drawing_on(device):
        return tree_map_only(torch.Tensor, on_device, op(*args, **kwargs))


def _copy(target, source, non_blocking=False):
    if target.is_cpu:
        to_host[source.device] += 1
    _labelled(target, CPU).copy_(_labelled(source, CPU))
    return target


def _view(op):
    """These only describe memory anew, so the CPU's kernels serve any device."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args, **kwargs: op.redispatch(keys, *args, **kwargs)


backend_registration._setup_privateuseone_for_python_backend("sim", Module())
torch.autograd.set_multithreading_enabled(False)  # torch has a thread for the first device only.
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_compute, "PrivateUse1")
_kernels.impl("copy_", _copy, "PrivateUse1")
for _op in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
    _kernels.impl(_op.default, _view(_op.default), "PrivateUse1")
# torch copies a tensor through its storage, which needs an allocator that only C++ can give.
_deepcopy = torch.Tensor.__deepcopy__
torch.Tensor.__deepcopy__ = lambda self, memo: (
    _deepcopy(self, memo) if self.is_cpu else memo.setdefault(id(self), self.detach().clone())
)
