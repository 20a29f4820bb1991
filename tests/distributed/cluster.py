"""Real processes on gloo over loopback, kept alive from test to test as they are slow to start."""

import faulthandler
import functools
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

import fnloop as fl

SLOW_TO_IMPORT = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torchmetrics",
    "hypothesis",
    "pytest",
]


def serve(rank, size, store, pipe, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    faulthandler.enable()
    multiprocessing.set_start_method("spawn", force=True)
    torch.seed(), np.random.seed()  # noqa: NPY002 - forked ranks would share the global one
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    warnings.simplefilter("error", fl.LoopWarning)
    while True:
        module, name, arguments = cloudpickle.loads(pipe.recv_bytes())
        try:
            answer = True, getattr(importlib.import_module(module), name)(*arguments)
        except BaseException:
            answer = False, traceback.format_exc(-6)
        pipe.send_bytes(cloudpickle.dumps(answer))


def answer_from(pipe, deadline):
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        return False, "No answer in time."
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        return False, "It died."


class Cluster:
    def __init__(self, size, backend="gloo", seconds=90):
        self.size, self._backend, self._seconds, self._ranks = size, backend, seconds, []

    def __call__(self, function, *arguments):
        """What a test module's function returns on each rank."""
        if not self._ranks:
            self._start()
        module = ".".join(Path(function.__code__.co_filename).with_suffix("").parts[-2:])
        for _, pipe in self._ranks:
            pipe.send_bytes(cloudpickle.dumps((module, function.__name__, arguments)))
        deadline = time.monotonic() + self._seconds
        answers = [answer_from(pipe, deadline) for _, pipe in self._ranks]
        if failures := [f"Rank {n}: {said}" for n, (fine, said) in enumerate(answers) if not fine]:
            self.close()
            raise AssertionError("\n".join(failures))
        return [value for _, value in answers]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_TO_IMPORT)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            where = (rank, self.size, f"{self._folder.name}/store", theirs, self._backend)
            process = context.Process(target=serve, args=where)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def close(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def adapted_to_the_cpu(fully_shard):
    """In torch 2.6 FSDP2 is meant for GPUs. This supplies what it lacks on the CPU."""

    def averaged(output, input, group, op):  # gloo's reduce-scatter sums, whatever the op.
        dist.distributed_c10d.reduce_scatter_tensor(output, input, group=group)
        if op == dist.ReduceOp.AVG:
            output /= group.size()

    dist.reduce_scatter_tensor = averaged
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *arguments: None
    # Autograd would take a second all-gather for a change of the weights.
    return functools.partial(fully_shard, reshard_after_forward=False)


def wrapped(model, kind):
    """The model for several processes. With one, it stays as it is."""
    if not dist.is_initialized():
        return model
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    if kind == "ddp":
        ids = [rank()] if device == "cuda" else None
        return torch.nn.parallel.DistributedDataParallel(model.to(device), device_ids=ids)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device == "cpu" and torch.__version__ < "2.7":
        fully_shard = adapted_to_the_cpu(fully_shard)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in model.children():
        if isinstance(layer, torch.nn.Linear):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def weights(model):
    """Whole, on the CPU, and without the wrappers' prefixes."""
    return {
        key.removeprefix("module."): getattr(value, "full_tensor", value.clone)().cpu()
        for key, value in model.state_dict().items()
    }
