"""Refusing, before the first step, a checkpoint that could not bring the run back."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from fnloop import _arguments as arguments
from fnloop._checkpoint.format import codec
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.protocol import Store
from fnloop._data import sources
from fnloop._distributed import ddp
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.snapshot import Snapshot
from fnloop._torch import ranks, state_dicts
from fnloop._torch.find_state import reached


def require_ready(store: Store) -> None:
    """Once the scopes are open, for a shipped store that writes through one."""
    if ranks.world()[0] == 0 and (check := getattr(store, "_require_ready", None)):
        check()


def require_savable(spec: CheckpointSpec, snapshot: Snapshot, data: object) -> None:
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
    holder = sources.stateful(data)
    # Asking a loader for its state would begin a pass.
    if holder is not None and not isinstance(holder, DataLoader):
        states["The data's state"] = holder.state_dict()
    for label, state in states.items():
        codec.encode(state, (label,), look)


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


def settle_gradient_sums(spec: CheckpointSpec, config: RunConfig) -> None:
    if ranks.world()[1] > 2:
        models = [each for each in spec.objects.values() if isinstance(each, nn.Module)]
        for wrapper in ddp.replicated([*models, *reached(DistributedDataParallel, config.step)]):
            ddp.fix_buckets(wrapper)
