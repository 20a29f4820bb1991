"""The state that differs between ranks: buffers, own parameters, and other kinds of object."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop._checkpoint.contents import devices
from fnloop._checkpoint.format import codec
from fnloop._checkpoint.format.encoding import Encoded
from fnloop._checkpoint.format.files import File
from fnloop._distributed import collectives
from fnloop._state.objects import state_dicts
from fnloop._state.objects.stateful import Stateful, parameters_of
from fnloop._torch import compat, ranks
from fnloop._torch.digests import digest, digests_of_tensors

_Objects = Mapping[str, Stateful]


def own_part(file: File, *, regrouped: bool = False) -> Mapping[str, Any]:
    """What this rank saved. In another layout it is the first with the same data, or rank 0."""
    saved: Sequence[Mapping[str, Any]] = file.ours["ranks"]
    if not regrouped:
        return saved[ranks.world()[0]]
    own, shares = ranks.data_share()[0], [share for share, _ in shares_in(file)]
    return saved[shares.index(own) if own in shares else 0]


def shares_in(file: File) -> list[tuple[int, int]]:
    """For each rank that saved, which of how many shares of the data it had."""
    return [(*each["share"],) for each in file.ours["ranks"]]


def states(objects: _Objects) -> dict[str, object]:
    """This rank's entries of a file. All ranks call this together."""
    if ranks.world()[1] == 1:
        return {"share": (0, 1), "buffers": {}, "objects": {}, "parameters": {}, "optimizers": {}}
    models = {key: held for key, held in objects.items() if isinstance(held, nn.Module)}
    buffers = {k: state_dicts.buffers_of(m) for k, m in models.items() if ranks.world()[0]}
    own = {"share": ranks.data_share(), "buffers": buffers, "objects": _other_objects(objects)}
    return own | _trained_alone(objects)


def _other_objects(objects: _Objects) -> dict[str, tuple[object, codec.Note]]:
    states = {
        key: held.state_dict()
        for key, held in objects.items()
        if not isinstance(held, nn.Module | Optimizer)
    }
    sharded: list[object] = []

    def look(tensor: Tensor, path: codec.Path) -> Tensor:
        sharded.extend(path[:1] * ranks.is_sharded(tensor))
        return tensor

    # The notes are left out, as they name each rank's device.
    digests = {key: digest(codec.encode(state, (key,), look)[0]) for key, state in states.items()}
    main = collectives.gather(digests)[0]
    differing = [key for key in states if digests[key] != main[key] and key not in sharded]
    return {key: codec.encode(states[key], (key,)) for key in differing}


def _trained_alone(objects: _Objects) -> dict[str, object]:
    """The parameters that differ from rank 0's, with their optimizers' state."""
    places: dict[tuple[str, object], Tensor] = {}
    for key, held in objects.items():
        if isinstance(held, nn.Module):
            places |= {(key, name): p for name, p in state_dicts.saved_parameters(held).items()}
        elif isinstance(held, Optimizer):
            places |= {(key, index): p for index, p in enumerate(parameters_of(held))}
    has_shards = any(map(ranks.is_sharded, places.values()))
    places = {place: each for place, each in places.items() if not ranks.is_sharded(each)}
    distinct = {id(each): each for each in places.values()}
    by_id = dict(zip(distinct, digests_of_tensors([*distinct.values()]), strict=True))
    own = {place: by_id[id(each)] for place, each in places.items()}
    (share, main), *others = collectives.gather((ranks.data_share()[0], own))
    drifted = [p for n, each in others if n == share for p in main if each.get(p) != main[p]]
    # Without sharded tensors, the ranks may hold slices of a layer that the script has split.
    if drifted and has_shards:
        raise ValueError(
            f"Ranks with the same batches have different values of {drifted[0][1]!r} in "
            f"{drifted[0][0]!r}, so they train different models. Seed the ranks of a "
            "tensor-parallel group alike."
        )
    parameters: dict[str, dict[object, Tensor]] = {}
    optimizers: dict[str, dict[object, object]] = {}
    for (key, name), parameter in places.items():
        if by_id[id(parameter)] != main.get((key, name)):
            if isinstance(held := objects[key], Optimizer):
                optimizers.setdefault(key, {})[name] = held.state.get(parameter, {})
            else:
                parameters.setdefault(key, {})[name] = parameter
    encoded = {key: codec.encode(state, (key,)) for key, state in optimizers.items()}
    return {"parameters": parameters, "optimizers": encoded}


def drop_repeated_buffers(by_rank: list[dict[str, Any]], contents: Mapping[str, Any]) -> None:
    for each in by_rank:
        for key, buffers in each["buffers"].items():
            for name, value in [*buffers.items()]:
                main = contents[key].get(name)
                # A copy from a GPU may not have arrived yet, and so cannot be compared.
                if main is None or (not main.is_pinned() and torch.equal(main, value)):
                    del buffers[name]


def with_own_parameters(file: File) -> File:
    """The file with this rank's own parameters in place of rank 0's, on as many ranks as saved."""
    if len(file.ours["ranks"]) != ranks.world()[1]:
        return file
    contents = dict(file.contents)
    for key, parameters in own_part(file)["parameters"].items():
        contents[key] = type(saved := contents[key])(saved | parameters)
        compat.set_module_versions(contents[key], compat.module_versions(saved) or {})
    return attrs.evolve(file, contents=contents)


def with_own_objects(file: File) -> File:
    own = own_part(file)["objects"]
    contents = {**file.contents, **{key: state for key, (state, _) in own.items()}}
    notes = {**file.ours["notes"], **{key: note for key, (_, note) in own.items()}}
    return with_own_parameters(File(file.path, contents, {**file.ours, "notes": notes}))


def load_the_rest(file: File, objects: _Objects, moves: devices.Moves) -> None:
    """After the objects have loaded: this rank's buffers, and its optimizers' own state."""
    own = own_part(file)
    for key, buffers in own["buffers"].items():
        if isinstance(model := objects.get(key), nn.Module):
            live = state_dicts.buffers_of(model)
            for name, value in buffers.items():
                live[name].detach().copy_(value)
    for key, (plain, note) in own["optimizers"].items():
        if isinstance(optimizer := objects.get(key), Optimizer):
            parameters = parameters_of(optimizer)
            states: Any = codec.decode(plain, note, device=moves.target)
            optimizer.state.update({parameters[index]: each for index, each in states.items()})


def without_repeats(changes: Encoded) -> Encoded:
    """Leave out the tensors that rank 0 has too. All ranks call this together."""
    if ranks.world()[1] == 1:
        return changes
    own = digests_of_tensors(changes["tensors"])
    main = collectives.gather(own)[0] * bool(ranks.world()[0])
    tensors: list[Any] = [
        None if own[n : n + 1] == main[n : n + 1] else each
        for n, each in enumerate(changes["tensors"])
    ]
    return {**changes, "tensors": tensors}


def own_changes(file: File, *, regrouped: bool) -> Encoded | None:
    if (changes := own_part(file, regrouped=regrouped)["changes"]) is None:
        return None
    main = file.ours["ranks"][0]["changes"]["tensors"]
    tensors = [main[n] if each is None else each for n, each in enumerate(changes["tensors"])]
    return cast("Encoded", changes | {"tensors": tensors})
