"""The state that no plan lists: what the step, the handlers and the data have changed."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from types import GeneratorType
from typing import Any, Final

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from fnloop._checkpoint.contents.devices import Moves
from fnloop._checkpoint.contents.scope_values import baseline_of_scopes
from fnloop._checkpoint.format import encoding
from fnloop._checkpoint.format.decoding import Decoder
from fnloop._checkpoint.format.encoding import Encoded, Encoder, Saved
from fnloop._checkpoint.resuming.since import LastingChange
from fnloop._checkpoint.specs import BeforeSave, CheckpointSpec
from fnloop._data import sources
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.run import Run
from fnloop._language.plan import AnyPlan, Fold, Handler, Resource
from fnloop._state import kinds
from fnloop._state.baseline import Baseline, Change, Start, memory_of
from fnloop._state.kinds import ATOMS, MISSING, Keyed, same, write_slots
from fnloop._state.leftovers import Leftovers
from fnloop._state.objects import state_dicts
from fnloop._state.objects.stateful import parameters_of
from fnloop._state.rows import Rows
from fnloop._state.traversal import Traversal, key_of
from fnloop._torch import compat
from fnloop._torch.digests import digest, digests_of_tensors
from fnloop._torch.nested import walk

_MOST_REMEMBERED: Final = 8
_MODES: Final = ("training", "requires_grad")
_left: OrderedDict[str, tuple[set[str], Leftovers]] = OrderedDict()
"""By a run's identity: its stores, and what it has left changed in this process."""


def functions_of(config: RunConfig, parts: Iterable[AnyPlan]) -> list[tuple[str, object]]:
    """The step and the plans' functions, as roots for a traversal."""
    functions: list[object] = [config.step]
    for part in parts:
        if isinstance(part, Handler | Fold | LastingChange | BeforeSave):
            functions.append(part.fn)
        elif isinstance(part, Resource):
            functions.append(part.factory)
    return [("", each) for each in functions]


def left_in(store: object) -> Leftovers | None:
    """What the latest run of this process that saved there has left changed."""
    return next((left for stores, left in reversed(_left.values()) if str(store) in stores), None)


class Unlisted:
    """It lasts for one call of `run`, across its rollbacks."""

    def __init__(
        self,
        config: RunConfig,
        parts: Sequence[AnyPlan],
        specs: Sequence[CheckpointSpec],
        identity: str,
        *,
        may_go_back: bool,
    ) -> None:
        """`identity` is that of the run to resume, which this process may have begun."""
        listed = [item for spec in specs for item in spec.objects.items()]
        self._listed = [*{id(each): each for _, each in listed}.values()]
        self.baseline = Baseline(
            functions_of(config, parts),
            data=[("data:data", config.data)],
            listed=[(f"state:{key}", state_dicts.original_of(each)) for key, each in listed],
            without=[each for spec in specs for each in spec.unsaved if type(each) not in ATOMS],
            saved=self._saved(only_models=True).memory,
            copies=may_go_back,
            one_shot=sources.is_one_shot(config.data),
            earlier=_left[identity][1] if identity in _left else None,
        )
        self._moves, self._stores = Moves({}, {}), {str(spec.store) for spec in specs}
        self._by_scopes: dict[tuple[Start, Hashable], object] = {}
        """What the scopes changed as they opened, and so will change in a resumed run too."""
        self._before_scopes: dict[Start, Any] = {}
        self._scopes: Baseline | None = None
        self._for_scopes: Encoded | None = None
        self._last_modes: dict[Start, dict[str, object]] | None = None

    def _saved(self, *, only_models: bool = False) -> Saved:
        models = [each for each in self._listed if isinstance(each, nn.Module)]
        states = [*map(state_dicts.state_of, models if only_models else self._listed)]
        parts = [*_parts_of(states)]
        memory = {memory_of(e) for e in parts if isinstance(e, Tensor | np.ndarray)} - {None}
        tensors = (each for model in models for each in (*model.parameters(), *model.buffers()))
        return Saved(memory, {id(e) for e in tensors if memory_of(e) in memory})

    def before_the_scopes(self) -> None:
        self._by_scopes, self._last_modes = {}, None
        self._before_scopes = dict(self.baseline.slots_outside_the_data())

    def after_the_scopes(self, run: Run) -> None:
        """A plain value that was restored wins over what a scope has set it to."""
        before, now = self._before_scopes, dict(self.baseline.slots_outside_the_data())
        for start in before | now:
            if not isinstance(kind := start.kind, Keyed):
                self._by_scopes |= {} if start in before else {(start, None): (*now[start],)}
                continue
            restored, live = before.get(start, {}), kind.read(start.node.value)
            for key in restored | now.get(start, {}):
                if key not in restored:
                    self._by_scopes[start, key] = now[start][key]
                elif type(restored[key]) in ATOMS and not same(
                    restored[key], live.get(key, MISSING)
                ):
                    kind.write(start.node.value, key, restored[key])
        self._scopes = baseline_of_scopes(run, self.baseline)
        if self._scopes and self._for_scopes:
            Decoder(self._scopes, self._for_scopes, self._moves.target).apply()
        self._before_scopes, self._for_scopes = {}, None

    def end_of_training(self) -> None:
        """A longer run would not have the modes that handlers set on `COMPLETED`."""
        changes = self.baseline.changes(contents=False)
        self._last_modes = {
            start: modes
            for start, now in changes
            if _has_modes(start) and (modes := {key: now[key] for key in _MODES if key in now})
        }

    def _changes(self, *, contents: bool = True) -> Iterator[Change]:
        changes = dict(self.baseline.changes(contents=contents))
        listed = [each for each in self._listed if isinstance(each, Optimizer)]
        # A listed optimizer's gradients are saved with it, if no update has used them yet.
        with_gradients = self.baseline.trained.keys() - {
            id(p) for o in listed for p in parameters_of(o)
        }
        for start in [*changes, *(each for each in self._last_modes or () if each not in changes)]:
            if start.node.step == f".{compat.SCALER_STAGES}":
                continue  # A scaler leaves this dict behind after its first step.
            now: Any = changes.get(start, {})
            if isinstance(start.kind, Keyed):
                now = {
                    k: v
                    for k, v in now.items()
                    if not same(v, self._by_scopes.get((start, k), self))
                }
                if start.kind is kinds.AUTOGRAD and id(start.node.value) not in with_gradients:
                    now.pop("grad", None)
                if self._last_modes is not None and _has_modes(start):
                    now = {k: v for k, v in now.items() if k not in _MODES}
                    now |= self._last_modes.get(start, {})
            elif (start, None) in self._by_scopes and same((*now,), self._by_scopes[start, None]):
                continue
            yield Change(start, now)

    def capture(self, *, contents: bool = True) -> Encoded:
        """Without `contents` it reads no tensor that the run began with, and serves as a check."""
        self._refuse_running()
        saved, scopes = self._saved(), self._scopes
        found = encoding.encoded(self.baseline, self._changes(contents=contents), saved)
        if scopes:
            found["scopes"] = encoding.encoded(scopes, scopes.changes(contents=contents), saved)
        return found

    def digests(self) -> dict[str, int]:
        """A digest of each thing that has changed, by its name."""
        found: dict[str, int] = {}
        saved = self._saved()
        for start, now in self._changes():
            is_named = isinstance(start.kind, Keyed) and all(type(key) is str for key in now)
            for key in now if is_named else [None]:
                encoder = Encoder(self.baseline, saved)
                encoder.add(Change(start, now if key is None else {key: now[key]}))
                step = f"[{key!r}]" if start.kind is kinds.ITEMS else f".{key}"
                if values := encoder.values():
                    name = start.node.name + step * bool(key)
                    found[name] = digest(values, found.get(name, 0))
        return found

    def _refuse_running(self) -> None:
        for start in self.baseline.starts.values():
            node, value = start.node, start.node.value
            if start.kind is kinds.RUNNING and node.parent and not node.in_data:
                is_in_use = type(value) is not GeneratorType or (
                    kinds.RUNNING.mark(value, 0) != start.mark
                    or (value.gi_suspended and node.step == ".=")
                )
                if is_in_use and not encoding.has_its_own_state(self.baseline, node):
                    raise encoding.running(node.name)

    def has_changed(self, roots: object, saved: Encoded | None) -> bool:
        """Whether the saved run had changed anything that the roots reach."""
        entries = Decoder(self.baseline, saved, str).entries if saved and roots else []
        within = Traversal([("", roots)]).nodes if entries else {}
        return any(key_of(start.node.value) in within for start, _ in entries)

    def reset(self, saved: Encoded | None) -> None:
        """Go back to the script's start, from where a file's changes are made again."""
        if not self.baseline.changes():
            return
        memory = self._saved().memory
        coming = {start for start, _ in Decoder(self.baseline, saved, str).entries} if saved else ()
        for start in self.baseline.reset():
            if start not in coming and memory_of(start.node.value) not in memory:
                raise ValueError(
                    f"{start.node.name} has changed since the checkpoint was saved, and cannot be "
                    "set back in this process. Start the script again. For rollbacks, list it in "
                    "the checkpoint's state, or pass it in unsaved=."
                )

    @contextmanager
    def restoring(self, saved: Encoded | None, moves: Moves) -> Iterator[None]:
        """Changes of structure are made on entry, so that the listed objects can load inside."""
        self._moves, self._for_scopes = moves, saved["scopes"] if saved else None
        decoder = saved and Decoder(self.baseline, saved, moves.target)
        if decoder:
            decoder.apply()
        nodes = self.baseline.graph.nodes.values()
        loading = [n.value for n in nodes if n.is_listed or issubclass(type(n.value), Optimizer)]
        held = [
            (v, kinds.ATTRIBUTES.read(v))
            for v in loading
            if self.baseline.start_of(v, kinds.ATTRIBUTES)
        ]
        try:
            yield
        except Exception:
            self.baseline.reset()  # A refused file must leave the script's objects as they were.
            raise
        # Loading replaces containers, but a wrapper or a handler may hold the old ones.
        merged: dict[int, tuple[object, object]] = {}
        rows = (node.value for node in nodes if type(node.value) is Rows and node.is_listed)
        apart = {id(row) for each in rows for row in each.items()}
        apart.update(map(id, decoder.displaced() if decoder else ()))
        for value, before in held:
            for name, new in kinds.ATTRIBUTES.read(value).items():
                if (old := _refilled(before.get(name), new, merged, apart)) is not new:
                    kinds.ATTRIBUTES.write(value, name, old)
        if decoder:
            decoder.apply_slots_again()

    def data_side(self) -> object:
        """What has changed in the data, for the cursor to keep."""
        return encoding.encoded(self.baseline, self.baseline.changes(in_data=True), Saved())

    def restore_data_side(self, saved: Any) -> None:
        if _summary(saved) != _summary(self.data_side()):
            self.baseline.reset(in_data=True)
            Decoder(self.baseline, saved, self._moves.target).apply()

    def close(self, identity: str) -> None:
        _left.pop(identity, None)
        _left[identity] = self._stores, Leftovers(self.baseline.changes())
        while len(_left) > _MOST_REMEMBERED:
            _left.popitem(last=False)


def _parts_of(state: object) -> Iterator[object]:
    for each in walk(state):
        if type(each) not in ATOMS:
            yield each
        if isinstance(each, deque):  # A replay buffer often is one, and `walk` passes it over.
            yield from _parts_of([*each])


def _has_modes(start: Start) -> bool:
    return isinstance(start.kind, Keyed) and isinstance(start.node.value, nn.Module | Tensor)


def _summary(encoded: Any) -> object:
    return encoded["text"], digests_of_tensors(encoded["tensors"]), repr(encoded["others"])


def _refilled(
    old: Any, new: Any, merged: dict[int, tuple[object, object]], apart: set[int]
) -> object:
    """The old container with the new one's content, unless it is `apart`; or else the new value."""
    is_alike = type(old) is type(new) and issubclass(type(old), dict | list)
    if old is new or not is_alike or id(old) in apart:
        return new
    if id(new) not in merged:
        merged[id(new)] = (old, new)
        if isinstance(old, dict):
            items = {key: _refilled(old.get(key), item, merged, apart) for key, item in new.items()}
            write_slots(old, kinds.ITEMS, dict.fromkeys(old, MISSING) | items, items)
        else:
            earlier = chain(old, repeat(None))
            old[:] = [_refilled(next(earlier), item, merged, apart) for item in new]
    return merged[id(new)][0]
