"""Copying all that a checkpoint holds, and the write that is left for the background."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop._checkpoint.contents import devices, objects, per_rank, pretrained
from fnloop._checkpoint.format import codec, files, shards, snapshots
from fnloop._checkpoint.format.encoding import Encoded
from fnloop._checkpoint.format.packing import Packing
from fnloop._checkpoint.saving import finiteness
from fnloop._checkpoint.saving.retention import Entry, name_for
from fnloop._checkpoint.saving.writer import AsyncWriter
from fnloop._checkpoint.specs import SavingSpec
from fnloop._checkpoint.stores.folder import Folder
from fnloop._checkpoint.targets import Target
from fnloop._distributed import collectives
from fnloop._interpreter.snapshot import Snapshot
from fnloop._state.objects import state_dicts
from fnloop._torch import environment, ranks


def staged_write(
    target: Target,
    writer: AsyncWriter,
    snapshot: Snapshot,
    header: Mapping[str, object],
    changes: Encoded | None,
) -> Callable[[], object]:
    """Copy the state now, and return the function that writes it. All ranks call this together."""
    spec, retention, score = target.spec, target.retention, target.pending_score or 0.0
    iteration = snapshot.clock.iteration
    run, note = snapshots.encoded(snapshot, target.history)
    own: dict[str, Any] = {
        "run": run,
        "note": note,
        "devices": devices.of(spec.objects),
        **per_rank.states(spec.objects),
        "gradients": {key: each.copies() for key, each in target.unused_gradients.items()},
        "changes": changes,
    }
    by_rank = collectives.gather(own)
    sharded: dict[str, Tensor] = {}
    weights: dict[str, str] = {}

    def keep(held: object, tensor: Tensor, path: codec.Path) -> object:
        if ranks.is_sharded(tensor):
            entry = objects.stand_in(tensor, path)
            sharded[str(entry["shard"])] = tensor
            weights[str(entry["shard"])] = "/".join(map(str, path))
            return entry
        return None if retention is None else writer.stage((id(held), path[1:]), tensor)

    contents, notes = {}, {}
    for key, held in spec.objects.items():
        # Other libraries read weights, and may take a shared storage for tied ones.
        may_pack = retention and not isinstance(held, nn.Module | Optimizer)
        copy = Packing(partial(keep, held)) if may_pack else partial(keep, held)
        contents[key], notes[key] = codec.encode(state_dicts.whole_state_of(held), (key,), copy)
    name = "" if retention is None else name_for(retention.prefix, iteration, score)
    limits = target.weights.limits()

    def fault_in_shards(copies: Mapping[str, Tensor]) -> str | None:
        return finiteness.first_fault({weights[key]: each for key, each in copies.items()}, limits)

    finish_shards = _begin_shards(spec, name, sharded, fault_in_shards) if sharded else lambda: None
    if retention is None:
        return finish_shards

    per_rank.drop_repeated_buffers(by_rank, contents)
    classes = {key: type(held).__name__ for key, held in spec.objects.items()}
    ours = {
        **codec.encode(header, ("header",))[0],
        "classes": classes,
        "versions": environment.versions(),
    }
    ours |= {"iteration": iteration, "notes": notes, "ranks": by_rank, "not_finite": None}
    ours["pretrained"] = pretrained.of(spec.objects)
    metadata = target.metadata(iteration, snapshot.clock.epoch, score)
    earlier = retention.entries
    retention.add(name)

    def write() -> None:
        try:
            # The file comes last: a sharded checkpoint counts only once it exists.
            ours["shards"] = manifest = finish_shards()
            copies = {
                f"{key}/{inner}": each
                for key, state in contents.items()
                for inner, each in (state.items() if isinstance(state, dict) else ())
            }
            fault = finiteness.first_fault(copies, limits) or (manifest and manifest["not_finite"])
            if fault:
                retention.withdraw(name, earlier)
                raise finiteness.NotFiniteError(_not_finite(fault, iteration, earlier))
            retention.store.save(name, lambda file: files.write(file, contents, ours), metadata)
            if manifest and isinstance(retention.store, Folder):
                shards.remove(retention.store.path, name, but=[manifest["folder"]])
        except finiteness.NotFiniteError:
            raise
        except Exception as error:
            error.add_note(f"fnloop: raised while writing {name} to {retention.store}")
            raise

    return write


def _not_finite(weight: str, iteration: int, earlier: Sequence[Entry]) -> str:
    kept = f"The newest checkpoint is still {earlier[0].name}. " if earlier else ""
    return (
        f"At iteration {iteration}, {weight} is not finite, so nothing was saved. {kept}Lower the "
        "learning rate or clip the gradients; fl.recover() gets past a batch whose loss is bad. "
        "A value that is infinite on purpose must be so before the run."
    )


def _begin_shards(
    spec: SavingSpec, name: str, tensors: dict[str, Tensor], check: shards.Check
) -> Callable[[], shards.Manifest | None]:
    assert isinstance(spec.store, Folder)  # This was checked before the first step.
    # The name is unique, so that saving an iteration again cannot spoil the earlier save.
    folder = collectives.gather(f"{name}{shards.SUFFIX}{secrets.token_hex(4)}")[0]
    return shards.begin_saving(tensors, spec.store.path / folder, check)
