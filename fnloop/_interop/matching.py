"""Finding an object's state in another library's file, under whatever key and prefix it has."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop._checkpoint.format.files import File
from fnloop._interop.pickles import Unread
from fnloop._state.objects.state_dicts import bare_key, buffers_of, state_of
from fnloop._state.objects.stateful import Stateful
from fnloop._torch import compat, ranks
from fnloop._torch.nested import walk

_DEEPEST: Final = 2
_KEYS_SHOWN: Final = 10


class _Match(NamedTuple):
    name: str
    """Its keys and prefix, joined by dots."""
    state: Mapping[str, Any]
    score: tuple[int, ...]


def state_for(file: File, key: str, held: Stateful, *, named: bool) -> object:
    """The one entry that fits best. With `named`, the key may choose among several that do."""
    # Accelerate numbers its objects, so its first one is no likelier to be meant than the next.
    own_entry = file.contents.get(key) if named or f"{key}_1" not in file.contents else None
    entries = [*_entries(key, own_entry)] or [*_entries("", file.contents)]
    live = None if isinstance(held, Optimizer) else state_of(held)
    matches = [match for name, entry in entries for match in _matches(name, entry, held, live)]
    if isinstance(own_entry, Unread) and not matches:
        refuse_unread(file, own_entry)
    if isinstance(own_entry, Mapping) and not (matches and isinstance(held, nn.Module)):
        return own_entry
    best = max((match.score for match in matches), default=None)
    matches = [match for match in matches if match.score == best]
    chosen = [match for match in matches if named and f".{match.name}".endswith(f".{key}")]
    if len(matches := chosen or matches) == 1:
        return matches[0].state
    values = file.contents.values()
    if not matches and not all(isinstance(each, Mapping) for each in values) and _is_bare(held):
        return file.contents  # An object of the user's own may take any state.
    keys = [*file.contents][:_KEYS_SHOWN]
    if not matches:
        refuse_unread(file, file.contents)
        raise KeyError(
            f"{file.path} has no {[key]}, and nothing that fits the {type(held).__name__}. Use "
            f"some of its keys: {keys}."
        )
    names = [match.name for match in matches]
    raise KeyError(
        f"In {file.path}, {names[:_KEYS_SHOWN]} all fit the {type(held).__name__}. Choose one, as "
        f"in fl.load_checkpoint(path, {{{names[0]!r}: ...}}). The file's keys are {keys}."
    )


def with_empty_entries(held: Stateful, state: object) -> object:
    """`torch.distributed.checkpoint` drops an entry that holds only empty dicts and lists."""
    if not (_is_bare(held) and type(state) is dict and type(live := state_of(held)) is dict):
        return state
    empty = {k: v for k, v in live.items() if _has_no_value(v)}
    return empty | state


def _has_no_value(entry: object) -> bool:
    return all(each is None or type(each) in (dict, list) for each in walk(entry))


def refuse_unread(file: File, state: object) -> None:
    if names := sorted({each.name for each in walk(state) if isinstance(each, Unread)}):
        raise ValueError(
            f"What was asked for from {file.path} may be in objects that are not safe to load: "
            f"{', '.join(names[:3])}. If you trust the file, allow those with "
            "torch.serialization.safe_globals([...]); or load it with "
            "torch.load(weights_only=False) and save just the state dicts."
        )


def _is_bare(held: Stateful) -> bool:
    return not isinstance(held, nn.Module | Optimizer)


def entries_in(contents: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    return _entries("", contents)


def _entries(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """The dicts in a file, such as `state_dict` and `optimizer_states.0`."""
    items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    if isinstance(value, Mapping):
        yield name, value
    if isinstance(items, Mapping) and depth < _DEEPEST:
        for key, item in items.items():
            yield from _entries(f"{name}.{key}".lstrip("."), item, depth + 1)


def _matches(name: str, entry: Mapping[Any, Any], held: Stateful, live: Any) -> Iterator[_Match]:
    if isinstance(held, nn.Module):
        # An older version of the model may have saved a buffer that it now computes.
        yield from _model_matches(name, entry, live, buffers_of(held).keys() - live.keys())
    elif isinstance(held, Optimizer):
        groups = entry.get("param_groups")
        if isinstance(groups, list):
            sizes = [[len(group["params"]) for group in g] for g in (groups, held.param_groups)]
            yield _Match(name, entry, (sizes[0] == sizes[1],))
    elif isinstance(live, Mapping) and live:
        # A scheduler's state gains and loses a few keys between torch's versions.
        shared = len(live.keys() & entry.keys())
        if shared > len(live.keys() | entry.keys()) / 2:
            yield _Match(name, entry, (shared,))


def _model_matches(
    name: str, entry: Mapping[Any, Any], live: Any, unsaved: set[str]
) -> Iterator[_Match]:
    saved = {bare_key(str(key), set()): value for key, value in entry.items()}
    in_file = [key for key, value in saved.items() if isinstance(value, Tensor)]
    # A prefix to drop from the file's keys, or one that the model has and the file lacks.
    prefixes = Counter((p, "") for key in in_file for p, rest in _splits(key) if rest in live)
    prefixes += Counter(("", p) for key in live for p, rest in _splits(key) if p and rest in saved)
    if not live:  # Its layers are lazy.
        prefixes["", ""] = len(in_file) or -1
    most = max(prefixes.values(), default=0)
    for dropped, added in [each for each, count in prefixes.items() if 2 * count >= most > 0]:
        state = OrderedDict(
            (added + key.removeprefix(dropped), value)
            for key, value in saved.items()
            if key.startswith(dropped)
        )
        versions = (compat.module_versions(entry) or {}).items()
        paths = {added + f"{path}.".removeprefix(dropped): each for path, each in versions}
        compat.set_module_versions(state, {path.rstrip("."): v for path, v in paths.items()})
        _add_tied_weights(state, live)
        for key in state.keys() & unsaved:
            del state[key]
        shared = state.keys() & live.keys()
        fitting = sum(_shape(state[key]) == _shape(live[key]) for key in shared)
        score = (fitting, len(shared), len(state) == len(shared))
        yield _Match(f"{name}.{dropped}".strip("."), state, score)


def _splits(key: str) -> Iterator[tuple[str, str]]:
    starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
    return ((key[:start], key[start:]) for start in starts)


def _shape(value: object) -> object:
    return getattr(value, "shape", None)


def _add_tied_weights(state: dict[str, Any], live: Mapping[str, Any]) -> None:
    """A safetensors file has a tied weight under only one of its names."""
    places = {
        key: (ranks.local_part(each).data_ptr(), each.shape)
        for key, each in live.items()
        if isinstance(each, Tensor) and not each.is_sparse and ranks.local_part(each).data_ptr()
    }
    present = {place: state[key] for key, place in places.items() if key in state}
    state |= {k: present[at] for k, at in places.items() if k not in state and at in present}
