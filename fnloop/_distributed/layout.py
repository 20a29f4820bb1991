"""Checking that ranks get different batches, unless they share a tensor-parallel model."""

import sys
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fnloop._data import bases, sources
from fnloop._data.draws import Draws
from fnloop._data.loader import Loader
from fnloop._data.replay import batch_digest
from fnloop._distributed import collectives, ddp
from fnloop._interpreter.run import Run
from fnloop._language.plan import Handler
from fnloop._state.objects.stateful import Updater
from fnloop._state.traversal import reached
from fnloop._torch import ranks

_REMEDY: Final = (
    'Say how the data is split, with fl.Loop(step, data_parallel=mesh["dp"]). Without data '
    'parallelism, give the mesh that dimension too: init_device_mesh("cuda", (1, n), '
    'mesh_dim_names=("dp", "tp")).'
)


class LayoutCheck:
    def __init__(self, run: Run) -> None:
        self._data, step = run.config.data, run.config.step
        self._peers = peers = next(tensor_parallel_ranks(step), None)
        replicas, shares = ranks.replicas(), ranks.data_share()[1]
        if peers and not replicas:
            raise ValueError(
                "The model is tensor-parallel, so its ranks need the same batches, which must "
                f"count only once. {_REMEDY}"
            )
        if peers and replicas and len({*replicas.members} & {*peers}) > 1:
            self._peers = None
            if replicas.is_a_mesh:
                raise ValueError(
                    "data_parallel= splits the data among ranks that share a tensor-parallel "
                    'layer, which trains wrongly. Pass mesh["dp"]. If those layers take sharded '
                    "inputs, pass the process group and not a mesh."
                )
        inner = sources.root(self._data)
        is_plain = isinstance(inner, DataLoader) and not isinstance(inner, bases.Seekable)
        self._draws = isinstance(inner, Draws)
        is_plain |= self._draws
        models = reached(nn.Module, step) if is_plain and torch.is_grad_enabled() else []
        self._must_differ = not replicas and bool(ddp.replicated(models) or ddp.sharded(models))
        self.is_due = self._must_differ or bool(self._peers)
        """Whether the ranks' first batches are yet to be compared."""
        if (
            isinstance(inner, Loader)
            and torch.is_grad_enabled()
            and inner.leaves_a_rank_out()
            and not reached(Updater, step)
        ):
            raise ValueError(
                "An epoch's last global batch has fewer samples than there are ranks, and only "
                "fl.train_step can take an empty group. Pass drop_last=True to fl.loader."
            )
        loaders = sources.seekables(self._data) if replicas else []
        if wrong := [e.measured_for for e in loaders if e.measured_for not in (None, shares)]:
            _refuse_schedules(run, wrong[0], shares)

    def compare(self, batch: object) -> None:
        """All ranks call this together, with their first batch."""
        self.is_due = False
        rows = {*collectives.gather((min(self._peers or [0]), batch_digest(batch, self._data)))}
        if self._must_differ and len(rows) == 1:
            remedy = (
                "Draw from the global generators, which fl.draws seeds for each rank"
                if self._draws
                else "Use fl.loader, or give the DataLoader a DistributedSampler"
            )
            raise ValueError(
                "Every rank has the same batch, so the ranks repeat each other's work and count "
                f"each sample several times. {remedy}. If it is meant, pass "
                "data_parallel=dist.group.WORLD to the Loop."
            )
        if self._peers and len(rows) > len({group for group, _ in rows}):
            raise ValueError(
                "The ranks that share a tensor-parallel layer have different batches. Use "
                "fl.loader, or seed their loaders alike."
            )


def _refuse_schedules(run: Run, measured_for: int | None, shares: int) -> None:
    handlers = [part.fn for part in run.plans.parts() if isinstance(part, Handler)]
    if reached(LRScheduler, run.config.step, *handlers):
        raise ValueError(
            f"The loader's len() was taken before the run, for {measured_for} ranks, but the run "
            f"splits the data among {shares}, so a schedule may have the wrong length. Pass "
            "data_parallel= to fl.loader too."
        )


def tensor_parallel_ranks(step: object) -> Iterator[list[int]]:
    """For each linear layer that is split otherwise than by FSDP, the ranks that share it."""
    modules = reached(nn.Module, step) if "torch.distributed.tensor" in sys.modules else []
    in_fsdp = {id(inner) for outer in ddp.sharded(modules) for inner in outer.modules()}
    for module in modules:
        weight: Any = module.weight if isinstance(module, nn.Linear | nn.Embedding) else None
        if ranks.is_sharded(weight):
            # FSDP's dimensions come first: one, or with HSDP a replicated one before it.
            own = (id(module) in in_fsdp) * (1 + weight.placements[0].is_replicate())
            mesh = weight.device_mesh
            is_split = id(module) in in_fsdp or (mesh.ndim == 1 and weight.placements[0].is_shard())
            if is_split and mesh.ndim > own and mesh.size(mesh.ndim - 1) > 1:
                yield ranks.replicas_of(mesh.get_group(mesh.ndim - 1)).members
