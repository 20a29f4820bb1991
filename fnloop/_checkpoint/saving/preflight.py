"""Refusing, before the first step, a checkpoint that could not bring the run back."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fnloop import _arguments as arguments
from fnloop._checkpoint.format import codec
from fnloop._checkpoint.saving import retention
from fnloop._checkpoint.specs import CheckpointSpec, SavingSpec
from fnloop._checkpoint.stores import visibility
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.protocol import Store
from fnloop._checkpoint.stores.timeouts import TimedStore
from fnloop._data import datasets
from fnloop._data.cursor import DataPosition
from fnloop._distributed import collectives, ddp
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.snapshot import Snapshot
from fnloop._state.baseline import kept
from fnloop._state.objects import state_dicts
from fnloop._state.traversal import reached
from fnloop._torch import compat, ranks
from fnloop._torch.nested import walk


def require_ready(store: Store) -> None:
    """Once the scopes are open, for a shipped store that writes through one."""
    if ranks.world()[0] == 0 and isinstance(store, TimedStore):
        store.require_ready()


def require_savable(spec: SavingSpec, snapshot: Snapshot, data: object) -> None:
    def look(tensor: Tensor, path: codec.Path) -> None:
        if ranks.is_sharded(tensor) and not isinstance(spec.store, Folder):
            raise ValueError(
                f"{path[0]!r} is sharded, and each rank writes its own shards, which "
                f"{spec.store} cannot take. Name a folder that all ranks share."
            )

    states = {
        **{f"state[{key!r}]": state_dicts.state_of(held) for key, held in spec.objects.items()},
        **{f"The fold {name!r}": state for name, (state, _) in snapshot.folds.items()},
        **{f"The scope {name!r}": state for name, state in snapshot.scopes.items()},
    }
    states |= {f"The state of the {k.split()[0]}": v for k, v in datasets.states_of(data).items()}
    if own := cast("DataPosition", snapshot.position).data_state:
        states["The data's state"] = own.state
    for label, state in states.items():
        codec.encode(state, (label,), look)


def require_shared(spec: SavingSpec, prefix: str) -> None:
    """Each rank writes its own shards, so all must see one folder."""
    if ranks.world()[1] == 1 or not isinstance(spec.store, Folder):
        return
    states = [state_dicts.state_of(held) for held in spec.objects.values()]
    if any(collectives.gather(any(map(ranks.is_sharded, walk(states))))) and (
        blind := visibility.blind_ranks(spec.store, prefix, patient=True)
    ):
        raise ValueError(
            f"The state is sharded, and each rank writes its own shards, but the ranks {blind} do "
            f"not see rank 0's folder. In place of {spec.store}, name a folder that all share."
        )


def require_rank_zeros_files(spec: CheckpointSpec) -> None:
    """On hosts with their own disks, a scheduler may give rank 0 to another one."""
    if ranks.world()[1] == 1 or not (spec.resume and isinstance(spec.store, Folder)):
        return
    found = (each for each in retention.entries(spec.store) if each.prefix == retention.LATEST)
    newest = collectives.gather(max((each.iteration for each in found), default=-1))
    if max(newest) > newest[0]:
        raise FileNotFoundError(
            f"Rank {newest.index(max(newest))} has a checkpoint of iteration {max(newest)} in "
            f"{spec.store}, but rank 0 does not, and would lose that progress. Give rank 0 to the "
            "same host as before, or move the folder to rank 0's host."
        )


def warn_of_cudnn_dropout(spec: CheckpointSpec) -> None:
    models = [each for each in spec.objects.values() if isinstance(each, nn.Module)]
    for layer in (module for model in models for module in model.modules()):
        drops = isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1
        on_cudnn = drops and torch.backends.cudnn.enabled and next(layer.parameters()).is_cuda
        if on_cudnn and layer.training and ranks.world()[0] == 0:
            arguments.warn(
                f"This run may not resume bit for bit: cuDNN keeps the dropout state of the "
                f"{type(layer).__name__} where it cannot be saved. For exactness, put nn.Dropout "
                "between single layers, or set torch.backends.cudnn.enabled = False."
            )
            return


def settle_gradient_sums(specs: Sequence[CheckpointSpec], config: RunConfig) -> None:
    """A communication hook's state goes by bucket too."""
    listed = [each for spec in specs for each in spec.objects.values()]
    for wrapper in (
        reached(DistributedDataParallel, config.step, *listed) if ranks.world()[1] > 1 else ()
    ):
        if (states := compat.hook_states(wrapper)) or ranks.world()[1] > 2:
            with kept(*states):
                ddp.fix_buckets(wrapper)
