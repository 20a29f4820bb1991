"""The user's objects: their state under plain keys, and loading it back."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents import devices
from fnloop._checkpoint.format import codec, files, shards
from fnloop._checkpoint.format.files import RESERVED, File
from fnloop._checkpoint.resuming.settings import HOW_IT_COMPUTES
from fnloop._state.objects import state_dicts
from fnloop._state.objects.state_dicts import bare_key, state_of, wrappers_in
from fnloop._state.objects.stateful import Stateful, parameters_of
from fnloop._state.objects.trainable import Trainable, frozen_digests, trainable
from fnloop._state.objects.wrapped import is_zero_redundancy
from fnloop._torch import compat
from fnloop._torch.ranks import is_sharded


def named(state: Mapping[str, object], example: str) -> dict[str, Stateful]:
    held = state_dicts.named(state, example)
    if RESERVED in held:
        raise ValueError(f"The key {RESERVED!r} is reserved. Give that object another.")
    return held


def load(
    file: File,
    objects: Mapping[str, Stateful],
    own_moves: devices.Moves | None = None,
    *,
    strict: bool = True,
) -> None:
    """Load each object from its key. Shapes are checked for all before any is changed.

    `own_moves` is for the states of this rank's own, where the others are rank 0's.
    """
    sharded: dict[str, Tensor] = {}
    objects = {key: _as_saved(held, file.contents[key]) for key, held in objects.items()}
    saved = file.ours["ranks"][0]["devices"] if file.ours else {}
    moves = devices.Moves(saved, objects)
    if own_moves is not None:
        moves.known |= own_moves.known
    states = {key: _decoded(file, key, held, sharded, moves) for key, held in objects.items()}
    for key, held in objects.items():
        if isinstance(held, Trainable):
            held.expect(states[key], f"{key!r} in {file.path}", strict=strict)
        if isinstance(held, nn.Module):
            states[key] = _fitted(f"{key!r} in {file.path}", held, states[key], strict)
        elif isinstance(held, Optimizer):
            _require_same_groups(f"{key!r} in {file.path}", held, states[key])
    if sharded:
        shards.load(file.path, file.ours["shards"], sharded)
    for key, held in objects.items():
        if isinstance(held, Trainable):
            held.load_checked(states[key])
        elif isinstance(held, nn.Module) and not strict:
            held.load_state_dict(states[key], strict=False)
        elif isinstance(held, Optimizer):
            _load_optimizer(held, states[key])
        else:
            held.load_state_dict(states[key])


def _as_saved(held: Stateful, saved: object) -> Stateful:
    """A whole model can take what `trainable` has saved."""
    partial = isinstance(held, nn.Module) and frozen_digests(saved) is not None
    return trainable(held) if isinstance(held, nn.Module) and partial else held


def stand_in(tensor: Tensor, path: codec.Path) -> dict[str, object]:
    """What the file holds in place of a sharded tensor."""
    key = ".".join(map(str, path))
    return {"shard": key, "path": path[1:], "shape": tuple(tensor.shape), "dtype": tensor.dtype}


def _decoded(
    file: File, key: str, held: Stateful, sharded: dict[str, Tensor], moves: devices.Moves
) -> Any:
    live: list[Any] = []

    def empty(entry: Mapping[str, Any]) -> Tensor:
        """A tensor to fill, sharded as the live one is."""
        live[:] = live or [_likenesses(held)]
        like = live[0]
        for step in entry["path"][: 2 if isinstance(held, Optimizer) else None]:
            like = like.get(step) if isinstance(like, dict) else None
        if not isinstance(like, Tensor) or like.shape != entry["shape"]:
            tensor = torch.empty(entry["shape"], dtype=entry["dtype"], device="cpu")
        elif isinstance(held, nn.Module) and like.dtype == entry["dtype"]:
            tensor = like  # It is filled in place, so that the device holds no second copy.
        else:
            tensor = torch.empty_like(like, dtype=entry["dtype"], requires_grad=False)
        return sharded.setdefault(entry["shard"], tensor)

    note = _with_weights_on_host(file.note(key)) if isinstance(held, nn.Module) else file.note(key)
    state = file.contents[key]
    if not isinstance(held, nn.Module):  # It may keep its tensors, which are mapped from the file.
        state = files.unmapped(state)
    return codec.decode(state, note, shard=empty, device=moves.target)


def _with_weights_on_host(note: codec.Note) -> codec.Note:
    """A model copies its weights from the host one by one, so they need not be moved first."""
    if note is None or note[0] != "same":
        return note
    items = {
        key: each
        for key, each in note[2].items()
        if each and (each[0] != "device" or str(key).endswith(compat.EXTRA_STATE))
    }
    return "same", None, {**items}


def _likenesses(held: Stateful) -> object:
    if isinstance(held, Optimizer):
        return {"state": dict(enumerate(parameters_of(held)))}
    return state_of(held)


def _fitted(where: str, model: nn.Module, saved: Any, strict: bool) -> OrderedDict[str, object]:
    """A saved state dict, under the keys of this model in its wrappers."""
    arguments.instance(saved, Mapping, where, "a state dict", "model.state_dict()")
    found = {bare_key(str(key), set()): value for key, value in saved.items()}
    _shape_late_buffers(model, found, wrappers := wrappers_in(model))
    live = model.state_dict()
    keys = {bare_key(key, wrappers): key for key in live}
    if keys.keys().isdisjoint(found):  # Another library may have saved the DDP wrapper.
        found = {key.removeprefix("module."): value for key, value in found.items()}
    found |= {k: live[keys[k]] for k in keys.keys() - found if nn.parameter.is_lazy(live[keys[k]])}
    misfits = {key: "not in the model" for key in found if key not in keys}
    # torch fills in this count for a file from before batch norm had it.
    counts = [key for key in keys if key.endswith("num_batches_tracked")]
    known = {*found, *(frozen_digests(saved) or ()), *counts * (not compat.module_versions(saved))}
    misfits |= {key: "not in the file" for key in keys if key not in known}
    details = {key: f"is {kind}" for key, kind in misfits.items()}
    for key in [each for each in keys if each in found]:
        ours, theirs = live[keys[key]], found[key]
        comparable = isinstance(ours, Tensor) and not nn.parameter.is_lazy(ours)
        if comparable and isinstance(theirs, Tensor) and ours.shape != theirs.shape:
            misfits[key] = "of another shape"
            details[key] = f"was {tuple(theirs.shape)} and is now {tuple(ours.shape)}"
    if misfits and (strict or misfits.keys() >= found.keys()):
        listed = "; ".join(f"{key} {how}" for key, how in [*details.items()][:4])
        frozen = {bare_key(k, wrappers) for k, p in model.named_parameters() if not p.requires_grad}
        partial = "If it has only an adapter, load it into fl.trainable(model). "
        raise ValueError(
            f"The shapes of {where} differ from the model's, in {len(misfits)} places: {listed}. "
            f"{partial * bool(frozen & misfits.keys() - found.keys())}"
            "Build the model as before. Or start a run in a new folder from the weights that fit: "
            'fl.load_checkpoint(path, {"model": model}, strict=False).'
        )
    if misfits:
        arguments.warn(f"Of {where}, {len(misfits)} keys were not loaded: {_grouped(misfits)}.")
    fitted = OrderedDict(
        (keys[key], _placed(value, live[keys[key]]))
        for key, value in found.items()
        if key not in misfits
    )
    versions, paths = (compat.module_versions(each) or {} for each in (saved, live))
    compat.set_module_versions(fitted, {p: versions.get(bare_key(p, wrappers), {}) for p in paths})
    return fitted


def _grouped(misfits: Mapping[str, str]) -> str:
    """The first few keys of each kind of misfit."""
    kinds: dict[str, list[str]] = {}
    for key, kind in misfits.items():
        kinds.setdefault(kind, []).append(key)
    return "; ".join(
        f"{kind}: {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}" for kind, keys in kinds.items()
    )


def _shape_late_buffers(model: nn.Module, saved: Mapping[str, object], wrappers: set[str]) -> None:
    """Resize the buffers that get their shape from the first batch, as quantisation's do."""
    device = next(model.parameters(), torch.empty(0)).device
    for path, module in model.named_modules():
        quantising = type(module).__module__.startswith("torch.ao.quantization")
        for name, ours in [*compat.buffers_of(module).items()]:
            theirs = saved.get(bare_key(f"{path}.{name}".lstrip("."), wrappers))
            if not isinstance(theirs, Tensor) or (ours is not None and nn.parameter.is_lazy(ours)):
                continue
            if ours is None or (ours.shape != theirs.shape and (quantising or not ours.numel())):
                setattr(module, name, theirs.to(device if ours is None else ours.device, copy=True))


def _placed(value: Any, like: Any) -> object:
    """A whole tensor from the file, sharded if the live one is."""
    whole = isinstance(value, Tensor) and not is_sharded(value)
    if whole and is_sharded(like) and value.shape == like.shape:
        return compat.shard_like(value, like).to(like.device)  # It may be offloaded.
    return value


def _require_same_groups(where: str, optimizer: Optimizer, saved: Any) -> None:
    if not isinstance(saved, Mapping) or "param_groups" not in saved:
        raise ValueError(
            f"{where} is not an optimizer's state. "
            "Give the optimizer the key that it was saved under."
        )
    groups = (saved["param_groups"], optimizer.param_groups)
    before, now = ([len(group["params"]) for group in each] for each in groups)
    if before != now:
        raise ValueError(
            f"The parameter groups of {where} had {before} parameters, and now have {now}. Build "
            "the optimizer as before; for a group that is added during the run, use fl.since."
        )
    saved_names, names = (
        [_unwrapped(name) for group in each for name in group.get("param_names", ())]
        for each in groups
    )
    # Other names altogether are a renaming, which says nothing of the order.
    if saved_names != names and sorted(saved_names) == sorted(names):
        was, name = next(pair for pair in zip(saved_names, names, strict=True) if len({*pair}) > 1)
        raise ValueError(
            f"The parameters of {where} were in another order: {name} is where {was} was, and "
            "would get its state. Give the optimizer its parameters in the same order as before."
        )


def _unwrapped(name: str) -> str:
    return bare_key(name, set()).removeprefix("module.")


def _load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if "state" not in saved:  # A wrapper, such as Lookahead, has keys of its own.
        optimizer.load_state_dict(saved)
        return
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        theirs.update({key: ours[key] for key in HOW_IT_COMPUTES if key in ours})
    indices = (index for group in saved["param_groups"] for index in group["params"])
    states = {
        parameter: saved["state"][index]
        for index, parameter in zip(indices, parameters_of(optimizer), strict=True)
        if index in saved["state"]
    }
    for parameter, state in states.items():
        if isinstance(state, dict):
            state.update({key: _placed(value, parameter) for key, value in state.items()})
    if is_zero_redundancy(optimizer):
        cast("Any", optimizer).optim.state.clear()  # It would keep what the file lacks.
        optimizer.load_state_dict(saved)
        optimizer.state.clear()  # Only the optimizer inside uses its state, and this is a copy.
        return
    optimizer.load_state_dict(saved)
    # torch casts all state to each parameter's dtype, which would round wider state.
    for parameter, state in states.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            now = optimizer.state[parameter].get(key)
            if isinstance(value, Tensor) and isinstance(now, Tensor) and now.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(now.device)
