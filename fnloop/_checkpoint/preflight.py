"""Refusing, before the first step, a checkpoint that could not bring the run back."""

import gc
import threading
from collections.abc import Iterable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from fnloop import _arguments as arguments
from fnloop._checkpoint import objects
from fnloop._checkpoint.format import codec
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.stores.protocol import Store
from fnloop._data import sources
from fnloop._distributed import ddp
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.plan import AnyPlan, Handler
from fnloop._torch import ranks
from fnloop._torch.find_state import reached, schedulers_within, trainers_in
from fnloop._torch.stateful import parameters_of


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
        **{f"state[{key!r}]": objects.state_of(held) for key, held in spec.objects.items()},
        **{f"The fold {name!r}": state for name, (state, _) in snapshot.folds.items()},
        **{f"The scope {name!r}": state for name, state in snapshot.scopes.items()},
    }
    holder = sources.stateful(data)
    # Asking a loader for its state would begin a pass.
    if holder is not None and not isinstance(holder, DataLoader):
        states["The data's state"] = holder.state_dict()
    for label, state in states.items():
        codec.encode(state, (label,), look)


def require_complete(spec: CheckpointSpec, config: RunConfig, parts: Sequence[AnyPlan]) -> None:
    """All that the step and the handlers change must be saved."""
    handlers = [part for part in parts if isinstance(part, Handler)]
    updated = [each for handler in handlers for each in handler.updates]
    require_listed(spec, [*trainers_in(config.step, *(h.fn for h in handlers)), *updated])
    held = spec.objects.values()
    if all(isinstance(each, nn.Module | Optimizer | LRScheduler | GradScaler) for each in held):
        saved = {id(p) for each in held if isinstance(each, nn.Module) for p in each.parameters()}
        for key, each in spec.objects.items():
            if isinstance(each, Optimizer) and not saved.issuperset(map(id, parameters_of(each))):
                arguments.warn(
                    f"The state has the optimizer {key!r} but not all the weights that it trains, "
                    'so a resumed run would not have them. Add them: {"model": model, ...}.'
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


def require_listed(spec: CheckpointSpec, used: Iterable[object]) -> None:
    listed: list[object] = [*spec.objects.values(), *spec.unsaved]
    # An object of the user's own may save others as part of its state, as a wrapper does.
    holders = [each for each in listed if not isinstance(each, LRScheduler)]
    inside = [value for each in holders for value in getattr(each, "__dict__", {}).values()]
    inside = [value for value in inside if isinstance(value, Optimizer | LRScheduler | GradScaler)]
    modules = [m for each in listed if isinstance(each, nn.Module) for m in each.modules()]
    covered = {*map(id, [*listed, *inside, *modules, *schedulers_within([*listed, *inside])])}
    for each in used:
        if id(each) not in covered:
            kinds = {Optimizer: "optimizer", LRScheduler: "scheduler", GradScaler: "scaler"}
            key = next((key for kind, key in kinds.items() if isinstance(each, kind)), "average")
            raise ValueError(
                f"The run uses a {type(each).__name__} that is not in the state of {spec!r}, so "
                f'a resumed run would begin it anew. Add it: {{..., "{key}": {key}}}. '
                f"If it is meant to be left out, say so with unsaved=[{key}]."
            )


class Stepped:
    """Notes the optimizers that step, to catch those that reading the step's code did not."""

    def __init__(self) -> None:
        self._seen: WeakSet[Optimizer] = WeakSet()
        thread = threading.get_ident()
        self.close = register_optimizer_step_post_hook(
            lambda optimizer, *_: (
                self._seen.add(optimizer) if threading.get_ident() == thread else None
            )
        ).remove

    def require_listed_in(self, spec: CheckpointSpec) -> None:
        if not set(map(id, self._seen)) <= set(map(id, spec.objects.values())):
            gc.collect()  # An optimizer that lived for just one step has nothing to save.
            require_listed(spec, self._seen)


def settle_gradient_sums(spec: CheckpointSpec, config: RunConfig) -> None:
    if ranks.world()[1] > 2:
        models = [each for each in spec.objects.values() if isinstance(each, nn.Module)]
        for wrapper in ddp.replicated([*models, *reached(DistributedDataParallel, config.step)]):
            ddp.fix_buckets(wrapper)
