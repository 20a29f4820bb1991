"""Checking that the ranks which share a tensor-parallel model get the same batches."""

import sys
from collections.abc import Iterator
from typing import Any, Final

from torch import nn

from fnloop import _arguments as arguments
from fnloop._data import sources
from fnloop._data.replay import batch_digest
from fnloop._distributed import collectives, ddp
from fnloop._interpreter.config import RunConfig
from fnloop._state.traversal import reached
from fnloop._torch import ranks

_REMEDY: Final = (
    'Say how the data is split, with fl.Loop(step, data_parallel=mesh["dp"]). Without data '
    'parallelism, give the mesh that dimension too: init_device_mesh("cuda", (1, n), '
    'mesh_dim_names=("dp", "tp")).'
)


class LayoutCheck:
    def __init__(self, config: RunConfig) -> None:
        self._data = config.data
        self._is_declared = ranks.has_replicas()
        peers = next(_tensor_parallel_ranks(config.step), None)
        self._peers = None if self._is_declared else peers
        rank, size = ranks.world()
        splitting = {*ranks.of_replicas([*range(size)])} & {*(peers or ())}
        if self._is_declared and len(splitting) > 1 and rank == 0:
            arguments.warn(
                "data_parallel= splits the data among ranks that share a tensor-parallel layer. "
                'Unless those layers take sharded inputs, that trains wrongly: pass mesh["dp"].'
            )
        if self._peers and any(each.splits_by_rank() for each in sources.seekables(config.data)):
            raise ValueError(
                f"The model is tensor-parallel, but fl.loader would give each rank another batch. "
                f"{_REMEDY}"
            )
        self.is_due = bool(self._peers) or ranks.data_share()[1] < ranks.world()[1]
        """Whether some ranks must have the same first batch."""

    def compare(self, batch: object) -> None:
        """All ranks call this together, with their first batch."""
        self.is_due = False
        group = min(self._peers) if self._peers else ranks.data_share()[0]
        rows = {*collectives.gather((group, batch_digest(batch, self._data)))}
        differ = len(rows) > len({group for group, _ in rows})
        if differ and not self._is_declared:
            raise ValueError(
                f"The model is tensor-parallel, but its ranks have different batches. {_REMEDY}"
            )
        if ranks.world()[0] == 0 and differ:
            arguments.warn(
                "Ranks with the same share of the data have different batches. Unless you cut "
                "each batch among them on purpose, use fl.loader, or seed their loaders alike."
            )
        elif ranks.world()[0] == 0 and not self._is_declared:
            arguments.warn(
                "The model is tensor-parallel, so its ranks' samples may count several times. "
                f"{_REMEDY}"
            )


def _tensor_parallel_ranks(step: object) -> Iterator[list[int]]:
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
