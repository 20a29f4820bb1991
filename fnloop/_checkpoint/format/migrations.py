"""All that is known about earlier formats. It runs when a file is read.

`upgraded` needs only the file. `fitted` and `restore_owned_state` need the live objects too.
"""

import io
import json
import pickle
import random
from ast import literal_eval
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType, NoneType
from typing import Any, Final

import attrs
from torch import Tensor, nn
from torch.optim import lr_scheduler

from fnloop import _secrets as secrets
from fnloop._checkpoint.contents.devices import Moves
from fnloop._checkpoint.format import codec
from fnloop._checkpoint.format.codec import Note
from fnloop._checkpoint.resuming import schedules
from fnloop._data import sources
from fnloop._data.cursor import DataPosition
from fnloop._data.generators import generators_of
from fnloop._interpreter.snapshot import Snapshot
from fnloop._language.plan import AnyPlan, Handler
from fnloop._state.objects import metric_attributes, state_dicts
from fnloop._state.traversal import search
from fnloop._torch import compat
from fnloop._torch.randomness import PrivateGenerator, RandomState, kept_random_state

_MODULES: Final = {
    "fnloop._interpreter.preview": "fnloop._preview",
    "fnloop._shipped.forward": "fnloop._training.forward",
    "fnloop._shipped.records": "fnloop._logging.records",
    "fnloop._shipped.sweep": "fnloop._training.sweep",
    "fnloop._shipped.updates": "fnloop._training.train_step",
    "fnloop.sinks._protocol": "fnloop._logging.sink",
}
"""Each module by which formats 1 and 2 name a class, and the one that has the class now."""
_CLASSES: Final = {("fnloop._interpreter.snapshot", "Status"): "fnloop._language.clock"}


def upgraded(contents: Mapping[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """The reserved entry of a file, with the keys of the current format."""
    if ours["format"] < 2:
        ours = _from_format_1(contents, ours)
    return _from_format_2(ours) if ours["format"] < 3 else ours


def _from_format_1(contents: Mapping[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    # Only torch's own schedulers are known not to change their settings as they step.
    torchs = [key for key, name in ours["classes"].items() if name in vars(lr_scheduler)]
    torchs = [key for key in torchs if "param_groups" not in contents[key]]
    # The earliest files name only a device's type, and no model's device.
    kinds = {note[1] for note in _notes_within(ours["notes"].values()) if note[0] == "device"}
    for own in ours["ranks"]:
        own.setdefault("devices", {key: sorted(kinds) for key in contents})
        own |= {"modules": {}, "metrics": {}}
        own["run"] |= {"skipped": [], "rollbacks": []}
        own["run"]["data"] |= {"datasets_at_start": {}, "datasets": {}, "summary": None}
    return ours | {
        "data_at_first": ours["data"],
        "schedules": {key: schedules.settings_of(contents[key]) for key in torchs},
        "config": None,
        "versions": {},
        "best": [],
        "not_finite": None,
        "first_of_several": False,
    }


def _from_format_2(ours: dict[str, Any]) -> dict[str, Any]:
    for rank, own in enumerate(ours["ranks"]):
        own |= {"share": (rank, len(ours["ranks"])), "parameters": {}, "optimizers": {}} | own
        own["note"] = _readdressed(own["note"])
        for part in ("objects", "metrics", "optimizers"):
            own[part] = {k: (plain, _readdressed(note)) for k, (plain, note) in own[part].items()}
        own["run"]["best_after"] = {}
        own["run"]["data"] |= {"changes_at_start": None, "changes_at_set_epoch": None, "seed": None}
        if summary := own["run"]["data"]["summary"]:
            summary["whole_texts"] = True
        own["changes"] = None
        _upgrade_sinks(own["run"]["scopes"])
    return ours | {
        "notes": {key: _readdressed(note) for key, note in ours["notes"].items()},
        "config": secrets.hidden(ours["config"]),
        "experiment": {"seeds": [], "models": []},
        "origins": None,
        "kernels": {},
        "record": None,
        "pretrained": {},
    }


def _upgrade_sinks(scopes: Mapping[str, Any]) -> None:
    """Their state has the logged parameters, whose secrets must not reach a new file."""
    for sink in scopes.get("fnloop.sinks", {}).get("sinks", ()):
        sink.setdefault("held", [])
        for tag, text in sink["parameters"].items():
            with suppress(ValueError):  # The text of NaN is no literal.
                sink["parameters"][tag] = repr(secrets.hidden(literal_eval(text), tag))
        if listing := sink["notes"].get("parameters"):
            sink["notes"]["parameters"] = json.dumps(secrets.hidden(json.loads(listing)))


def _notes_within(notes: Iterable[Note]) -> Iterator[tuple[str, Any, Any]]:
    for note in filter(None, notes):
        yield note
        yield from _notes_within(note[2].values())


def _readdressed(note: Note) -> Note:
    if note is None:
        return None
    kind, detail, inner = note
    if kind in ("enum", "namedtuple", "record"):
        detail = _address(*detail)
    return kind, detail, {key: _readdressed(each) for key, each in inner.items()}


def _address(module: str, name: str) -> tuple[str, str]:
    return _CLASSES.get((module, name)) or _MODULES.get(module, module), name


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*_address(module, name))


def unpickled(data: bytes) -> tuple[Any, ...]:
    """The parts of a `Result` that this or an earlier release has pickled."""
    status, reason, snapshot, *readings = _Unpickler(io.BytesIO(data)).load()
    if not hasattr(snapshot, "best_after"):
        object.__setattr__(snapshot, "best_after", {})
        _upgrade_sinks(snapshot.scopes)
    return status, reason, snapshot, *readings


def fitted(snapshot: Snapshot, data: object, parts: Sequence[AnyPlan]) -> Snapshot:
    """Name the generators and the detached handlers that format 1 only numbered or labelled."""
    position, services = snapshot.position, dict(snapshot.services)
    if isinstance(position, DataPosition):
        at_set_epoch = _with_named_generators(position.at_set_epoch, data, None)
        random = _with_named_generators(position.random, data, position.number)
        if isinstance(now := services.get("random"), RandomState):
            services["random"] = _with_named_generators(now, data, position.number)
        position = position._replace(at_set_epoch=at_set_epoch, random=random)
    plain, lasting, keys = Counter[str](), Counter[str](), {}
    for part in parts if snapshot.detached else ():
        if isinstance(part, Handler):
            plain[part.label] += 1
            lasting[label := part.lasting_label()] += 1
            keys[part.label, plain[part.label]] = (label, lasting[label])
    detached = frozenset(keys.get(key, key) for key in snapshot.detached)
    return attrs.evolve(snapshot, position=position, services=services, detached=detached)


def _with_named_generators(
    state: RandomState | None, data: object, number: int | None
) -> RandomState | None:
    """`number` is that of the pass, if its `set_epoch` came before the state was taken."""
    listed: object = state and state.private
    if state is None or not isinstance(listed, list):
        return state
    if number and len(_generators_in_order(data)) != len(listed):
        with kept_random_state(generators_of(data)):  # `set_epoch` may create generators.
            for piece in sources.pieces(data):
                sources.tell_epoch(piece, number - 1)
    found, keys = _generators_in_order(data), {id(g): k for k, g in generators_of(data).items()}
    pairs = zip(found, listed, strict=False) if number or len(found) == len(listed) else ()
    return attrs.evolve(state, private={keys[id(g)]: each for g, each in pairs if id(g) in keys})


def _generators_in_order(data: object) -> list[PrivateGenerator]:
    """Format 1 has the data's generators as a list, in the order of exactly this search."""
    seen: dict[int, object] = {}
    level = [*sources.pieces(data)]
    ignored = (type, ModuleType, FunctionType, Tensor, str, int, float, NoneType)
    for _ in range(3):
        held = (each for holder in level for each in sources.attributes(holder))
        fresh = {id(e): e for e in held if id(e) not in seen and not isinstance(e, ignored)}
        seen |= fresh
        level = [*fresh.values()]
    found = [each for each in seen.values() if isinstance(each, PrivateGenerator)]
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def restore_owned_state(
    own: Mapping[str, Any], objects: Mapping[str, object], moves: Moves
) -> None:
    """Format 2 has entries of their own for modes, flags, buffers and metrics."""
    models = {key: each for key, each in objects.items() if isinstance(each, nn.Module)}
    if own.get("modules", {}).keys() - models.keys():
        found = search(objects.items(), lambda kind: issubclass(kind, nn.Module))
        models = {node.name: node.value for node in found} | models
    for key, saved in own.get("modules", {}).items():
        by_the_run = {*saved["first"]} ^ {*saved["last"]}
        for path, module in state_dicts.bare_modules(models[key]) if key in models else ():
            if f"eval:{path}" in by_the_run:
                module.train(f"eval:{path}" not in saved["last"])
            for name, parameter in module.named_parameters(recurse=False):
                if f"frozen:{path}.{name}" in by_the_run:
                    parameter.requires_grad_(f"frozen:{path}.{name}" not in saved["last"])
            for name in compat.non_persistent_buffers(module):
                if (value := saved["buffers"].get(f"{path}.{name}", module)) is not module:
                    _set_buffer(module, name, value, next(models[key].parameters(), value))
    for key, (plain, note) in own.get("metrics", {}).items():
        if key in objects:
            metric_attributes.restore(objects[key], codec.decode(plain, note, device=moves.target))


def _set_buffer(module: nn.Module, name: str, value: Any, beside: Any) -> None:
    live = getattr(module, name)
    if value is not None and live is not None and live.shape == value.shape:
        live.detach().copy_(value)
    else:
        setattr(
            module,
            name,
            value if value is None else value.to((beside if live is None else live).device),
        )
