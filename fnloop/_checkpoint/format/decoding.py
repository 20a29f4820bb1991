"""Putting back what `encoding.py` wrote.

It sets only what the live traversal has found. It imports nothing, and calls no constructor or
function that a file names.
"""

import ast
import functools
import itertools
import json
import math
import random
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fnloop._checkpoint.format import codec, encoding, images
from fnloop._checkpoint.format.encoding import BASES, FACTORIES, GONE, Encoded
from fnloop._state import frames, kinds
from fnloop._state.baseline import Baseline, Start
from fnloop._state.kinds import MISSING, Content, Keyed, Ordered, write_slots
from fnloop._state.rows import OTHER_ITEMS, ROWS, Rows
from fnloop._state.traversal import Node, Trainer, key_of
from fnloop._torch import randomness

_NOT_MADE: Final = object()
"""Stands for a value that is not state, or that this script does not have."""


class Decoder:
    def __init__(
        self, baseline: Baseline, saved: Encoded, device: Callable[[str], torch.device | str]
    ) -> None:
        self._baseline, self._device = baseline, device
        self._file = json.loads(saved["text"])
        self._tensors, self._others = saved["tensors"], codec.decode(*saved["others"])
        self._made: dict[int, object] = {}
        self._taken: set[int] = set()
        self._slots: list[tuple[object, Keyed, dict[Any, object], list[object]]] = []
        self.entries: list[tuple[Start, Any]] = []
        """Those whose route the script still has. Nothing can depend on the others."""
        for route, name, payload in self._file["entries"]:
            if start := baseline.start_at(route, name):
                self.entries.append((start, payload))

    def apply(self) -> None:
        for route, name in self._file["classes"]:
            if (node := self._baseline.graph.find(route)) and type(node.value).__name__ != name:
                raise _needs_since(f"made {node.name} a {name}")
        # An object's own state comes first, as loading it may replace its attributes.
        for start, payload in sorted(self.entries, key=lambda e: e[0].kind is not kinds.OWN_STATE):
            value, kind = start.node.value, start.kind
            if isinstance(kind, Keyed):
                self._apply_slots(start, kind, payload)
            elif isinstance(kind, Content):
                self._apply_content(start, kind, payload)
            elif payload["first"] == encoding.items_signature(start):
                kind.write(value, self._items(payload["items"], kind.read(value), start.held))

    def displaced(self) -> list[object]:
        """The containers that the saved run had replaced or moved within a listed object."""
        nodes = map(self._baseline.graph.find, self._file["displaced"])
        return [node.value for node in nodes if node]

    def apply_slots_again(self) -> None:
        """A listed object's `load_state_dict` may have reset what it does not save."""
        for each in self._slots:
            write_slots(*each)

    def _apply_slots(self, start: Start, kind: Keyed, payload: Any) -> None:
        value, slots = start.node.value, dict[Any, object]()
        live = kind.read(value)
        for own_key, first, encoded in payload["slots"]:
            if (key := self._decode(own_key, None)) is _NOT_MADE:
                continue
            # A plain value that begins otherwise is a start time or an edited argument.
            is_state = first == encoding.signature(start.held.get(key, MISSING))
            is_state = is_state or self._has_an_array(encoded)
            if is_state and (item := self._decode(encoded, live.get(key))) is not _NOT_MADE:
                slots[key] = item
        order = [self._decode(key, None) for key in payload["order"] or ()]
        self._slots.append((value, kind, slots, order))
        write_slots(value, kind, slots, order)
        if "hook" in start.node.step:  # A later hook must not take a restored one's number.
            numbers = [key + 1 for key in slots if type(key) is int]
            RemovableHandle.next_id = max([RemovableHandle.next_id, *numbers])

    def _has_an_array(self, encoded: Any) -> bool:
        is_new = type(encoded) is list and encoded[0] == "new"
        return is_new and self._file["objects"][encoded[1]][0] in ("tensor", "loaded", "array")

    def _apply_content(self, start: Start, kind: Content, payload: Any) -> None:
        self._baseline.before_loading(start)
        assert kind.write
        if kind is ROWS:
            items = _items_of(start.node, payload["first"])
            found = {at: self._decode(each, items[at]) for at, each in payload["items"]}
            content = {at: items[at] if row is _NOT_MADE else row for at, row in found.items()}
        else:
            content = self._decode(payload[0], None)
        with _naming(start.node):
            kind.write(start.node.value, content)

    @functools.cached_property
    def _rows(self) -> list[tuple[Node, list[object]] | None]:
        nodes = ((self._baseline.graph.find(route), first) for route, first in self._file["rows"])
        return [(node, _items_of(node, first)) if node else None for node, first in nodes]

    def _items(self, items: list[Any], live: list[object], first: list[object]) -> list[object]:
        padded = itertools.chain(live, itertools.repeat(None))
        found = (
            first[each[1]] if type(each) is list and each[0] == "item" else self._decode(each, now)
            for each, now in zip(items, padded, strict=False)
        )
        return [None if each is _NOT_MADE else each for each in found]

    def _decode(self, encoded: Any, live: Any) -> Any:
        """`live` is what the place holds now, which `since` may have made already."""
        if type(encoded) is not list:
            return encoded
        tag, *parts = encoded
        if tag == "tuple":
            return tuple(self._items(parts[0], [*live] if type(live) is tuple else [], []))
        if tag == "at":
            return node.value if (node := self._baseline.graph.find(parts[0])) else _NOT_MADE
        if tag == "new":
            if parts[0] not in self._made:
                self._made[parts[0]] = self._new(parts[0], live)
            return self._made[parts[0]]
        if tag in ("row", "in a row") and (rows := self._rows[parts[-1]]):
            node, items = rows
            with _naming(node):
                if tag == "row":
                    return items[parts[0]]
                return node.value.first().array(parts[0], self._decode(parts[1], None))
        if tag == "factory":
            return FACTORIES[parts[0]]
        return MISSING if tag == "missing" else _NOT_MADE if live is None else live

    def _new(self, number: int, live: Any) -> object:
        tag, *parts = self._file["objects"][number]
        if tag in ("tensor", "loaded"):
            return self._tensor(tag, live, *parts)
        if tag == "object":
            return self._object(number, live, *parts)
        if tag == "array":
            dtype = np.lib.format.descr_to_dtype(ast.literal_eval(parts[1]))
            return self._unpacked(parts[0]).numpy().view(dtype).reshape(parts[2]).copy()
        if tag == "other":
            return self._others[parts[0]]
        if tag == "frame":
            if "pandas" not in sys.modules:
                raise _needs_since("imported pandas and made a frame")
            return frames.built(self._decode(parts[0], None))
        if tag == "image":
            if "PIL.Image" not in sys.modules:
                raise _needs_since("imported Pillow and made an image")
            return images.built(self._decode(parts[0], None))
        if tag == "count":
            return itertools.count(*parts)
        if tag == "functional":
            function = vars(nn.functional)[parts[0]]
            return function if parts[0][0] != "_" and callable(function) else _NOT_MADE
        if tag == "generator":
            randomness.set_state(generator := _generator(parts[0]), self._decode(parts[1], None))
            return generator
        if tag == "unmade":
            if live is None:
                raise _needs_since(f"given {parts[0]} a function or a sharded tensor")
            return live
        if tag == "function":
            return self._function(number, live, *parts)
        first, *rest = held = [self._decode(each, None) for each in parts]
        if any(each is _NOT_MADE for each in held) or first is None:
            return _NOT_MADE
        if tag == "iterator" and type(first) in (list, tuple, range):
            deque(itertools.islice(iterator := iter(first), rest[0]), maxlen=0)
            return iterator
        if tag == "partial":
            return functools.partial(first, *rest[0], **rest[1])
        return weakref.ref(first) if tag == "weak" else MethodType(first, rest[0])

    def _unpacked(self, place: list[Any]) -> Tensor:
        pack: Tensor = self._tensors[place[0]]
        if len(place) == 1:
            return pack.clone()
        _, offset, shape = place
        return pack[offset : offset + math.prod(shape)].view(shape).clone()

    def _tensor(
        self, tag: str, live: object, device: str, is_parameter: bool, trains: bool, *rest: Any
    ) -> object:
        if tag == "tensor":
            tensor = self._unpacked(rest[0]).to(self._device(device))
        else:  # The listed model's state fills it.
            dtype = vars(torch)[rest[1].removeprefix("torch.")]
            tensor = torch.zeros(rest[0], dtype=dtype, device=self._device(device))
        if is_parameter and isinstance(live, nn.Parameter) and self._can_take(live):
            kinds.set_tensor(live, tensor)
            return live.requires_grad_(trains)
        return nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)

    def _can_take(self, live: object) -> bool:
        """Whether `since` has made it, so that it may be filled in place of a new one."""
        if key_of(live) in self._baseline.graph.nodes or id(live) in self._taken:
            return False
        self._taken.add(id(live))
        return True

    @functools.cached_property
    def _classes(self) -> dict[tuple[str, str], type]:
        values = (node.value for node in self._baseline.graph.nodes.values())
        found = {each if issubclass(type(each), type) else type(each) for each in values}
        found |= {*BASES, CellType, np.ndarray}
        return {(each.__module__, each.__qualname__): each for each in found}

    def _object(
        self, number: int, live: Any, module: str, name: str, extra: Any, parts: Any
    ) -> object:
        is_alike = (type(live).__module__, type(live).__qualname__) == (module, name)
        if (module, name) not in self._classes:
            try:
                self._classes[module, name] = (
                    type(live) if is_alike else codec.class_at(module, name)
                )
            except ValueError:
                raise _needs_since(f"made a {name}, whose class is not defined yet,") from None
        kind = type(live) if is_alike else self._classes[module, name]
        if not encoding.can_be_built(kind):
            raise ValueError(f"The checkpoint names a {name}, which is unsafe. Use another file.")
        is_structure = is_alike and isinstance(live, nn.Module | Trainer)
        value = (
            live
            if is_structure and self._can_take(live)
            else _blank(kind, self._decode(extra, None))
        )
        self._made[number] = value
        for each in kinds.kinds_of(kind):
            if isinstance(each, Ordered):
                each.write(
                    value, self._items(parts[each.name], each.read(live) if is_alike else [], [])
                )
            elif isinstance(each, Keyed):
                before = each.read(live) if is_alike else {}
                for own_key, item in zip(*parts[each.name], strict=True):
                    key = self._decode(own_key, None)
                    made = self._decode(item, before.get(key))
                    if made is not _NOT_MADE or (
                        item == GONE and each is kinds.ATTRIBUTES and key[0] == "_"
                    ):
                        each.write(value, key, None if made is _NOT_MADE else made)
        return value

    @functools.cached_property
    def _code(self) -> dict[str, Any]:
        return encoding.known_code(self._baseline)

    def _function(self, number: int, live: object, name: str, *parts: Any) -> object:
        if name not in self._code:
            return _NOT_MADE if live is None else live
        self._made[number] = _NOT_MADE  # Its closure may hold the function itself.
        defaults, keywords, cells = (self._decode(each, None) for each in parts)
        with suppress(TypeError, ValueError):  # Its code may have been edited.
            code, namespace = self._code[name]
            function = FunctionType(code, namespace, None, defaults, cells)
            function.__kwdefaults__ = keywords
            return function
        raise _needs_since(f"made the function {self._code[name][0].co_qualname}")


def _items_of(node: Node, signature: str) -> list[object]:
    rows: Rows = node.value
    with _naming(node):
        if signature != encoding.rows_signature(rows) or isinstance(rows.container, set):
            raise ValueError(OTHER_ITEMS)
    return rows.items()


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"{node.name} cannot take its saved state: {error}. Make it as before, or pass it in "
            "unsaved= for it to begin anew."
        ) from error


def _blank(kind: Any, extra: Any) -> object:
    if kind is CellType:
        return CellType()
    if kind is np.ndarray:
        return np.empty(extra, object)
    base: Any = next(each for each in (*BASES, SimpleNamespace, object) if issubclass(kind, each))
    if base in (tuple, frozenset):
        return base.__new__(kind, extra)
    value = base.__new__(kind)
    if base is deque:
        deque.__init__(value, (), extra)
    elif base is defaultdict:
        defaultdict.__init__(value, extra)
    return value


def _generator(kind: str) -> randomness.PrivateGenerator:
    library, _, name = kind.partition("-")
    if library == "torch":
        return torch.Generator(name)
    if library == "python":
        return random.Random()
    if name == "legacy":
        return np.random.RandomState()
    named = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
    return np.random.Generator(named[name]())  # type: ignore[type-abstract,unused-ignore]  # its subclasses are concrete


def _needs_since(change: str) -> ValueError:
    return ValueError(
        f"The saved run had {change} during the run, which a checkpoint cannot do again. Make that "
        "change in fl.since(when, fn), or before the run."
    )
