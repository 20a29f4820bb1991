"""What a run has changed, as plain data. `decoding.py` puts it back.

A value that the run began with is written as its route. A new object is written once, with its
class's name and its slots, so that whatever shared it shares it again.
"""

import enum
import functools
import gc
import json
import pathlib
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack
from datetime import date, timedelta
from itertools import chain, islice, repeat
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, Final, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from fnloop._checkpoint.format import codec, images
from fnloop._state import code, frames, kinds
from fnloop._state.baseline import Baseline, Change, Start, memory_of
from fnloop._state.kinds import ATOMS, MISSING, Keyed, Ordered, same
from fnloop._state.libraries import Role, by_class, role_of, role_of_class
from fnloop._state.rows import ROWS, Rows
from fnloop._state.traversal import Node, is_looked_into, key_of
from fnloop._torch import randomness, ranks
from fnloop._torch.digests import digest, digests_of_tensors

MOST_BYTES = 2**32
MOST_VALUES = 2_000_000
"""The limits of changed state outside the listed objects."""
_LARGEST_PACKED: Final = 2**16
BASES: Final = (OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple, bytearray)
FACTORIES: Final[dict[str, Any]] = {
    kind.__name__: kind for kind in (int, float, str, bool, Counter, *BASES)
}
"""The classes that a `defaultdict` may be given by name."""
_CONSTANTS: Final = (
    *(bytes, complex, range, enum.Enum, pathlib.PurePath, np.generic, date, timedelta),
    *(torch.dtype, torch.device, torch.Size),
)
GONE: Final = ["gone"]
"""Stands for what is not state, such as a file or a bar."""


class Encoded(TypedDict):
    text: str
    """JSON with the `entries`, and the new `objects` that they refer to."""
    tensors: list[Tensor]
    others: tuple[list[object], codec.Note]
    scopes: "Encoded | None"
    """The same for the values that scopes have made."""


class Saved(NamedTuple):
    """What the listed objects' own states hold."""

    memory: Collection[Hashable] = ()
    in_models: Collection[int] = ()
    """The ids of the parameters and buffers, which are loaded in place."""


class RefusedError(codec.UnsavableError):
    pass


def running(name: str) -> RefusedError:
    return RefusedError(
        f"{name} is a running generator or iterator, whose position cannot be saved. Use "
        f"fl.cycle(data) in its place; or, if it may begin anew on resuming, pass unsaved=[{name}] "
        "to fl.checkpoint."
    )


def signature(start: object) -> str | None:
    """A plain value's text, to tell a start time or an edited argument from state."""
    if start is MISSING:
        return None
    if type(start) is tuple:
        return f"{len(start)} {digest([*map(signature, start[:1000])])}"
    return repr(start) if type(start) in ATOMS or isinstance(start, np.generic | date) else ""


def items_signature(start: Start) -> str | None:
    value, items = start.node.value, start.held
    return signature(tuple(sorted(map(repr, items)) if isinstance(value, set) else items))


def rows_signature(rows: Rows) -> str:
    """They are known by their index, so they must begin as many, and in the same order."""
    return f"{len(rows.held)} {signature(tuple(islice(rows.held, 64)))}"


def known_code(baseline: Baseline) -> dict[str, tuple[CodeType, dict[str, Any]]]:
    """The code of the user's functions, with their globals. A new closure must be one of these."""
    found: dict[str, tuple[CodeType, dict[str, Any]]] = {}
    for node in baseline.graph.nodes.values():
        function = node.value
        if type(function) is FunctionType and is_looked_into(function, kinds.ATTRIBUTES):
            for number, each in enumerate(code.codes_in(function.__code__)):
                found[f"{node.route}/{number}"] = (each, function.__globals__)
    return found


class Encoder:
    def __init__(self, baseline: Baseline, saved: Saved) -> None:
        self._baseline, self._saved = baseline, saved
        self._entries: list[Any] = []
        self._objects: list[object] = []
        self._numbers: dict[int, tuple[int, object]] = {}
        self._packs: list[list[Tensor]] = []
        self._open_packs: dict[Hashable, tuple[int, int]] = {}
        self._others: list[object] = []
        self._referred: dict[Node, int] = {}
        self._values = self._bytes = 0
        self._displaced: list[object] = []
        """What has left its place in a listed object, whose `state_dict` has the successor."""
        self._lacking: set[object] = set()
        """The holders that got something which is left out."""

    def add(self, change: Change) -> None:
        (start, now), node = change, change.start.node
        self._node, self._name = node, node.name
        payload: Any
        if isinstance(start.kind, Keyed):
            payload = self._slots(change)
        elif isinstance(start.kind, Ordered):
            payload = self._items(change)
        elif start.kind is ROWS:
            payload = None if node.is_listed and self._is_saved(now) else self._rows(change)
        elif memory_of(node.value) in self._saved.memory:
            payload = None
        else:
            payload = [self._whole(now)]
        if payload:
            self._entries.append((node, start.kind.name, payload))

    def result(self) -> Encoded:
        """This copies the tensors."""
        entries = [
            [node.route, kind, self._without_flags(node, payload)]
            for node, kind, payload in self._entries
        ]
        classes = [[n.route, type(n.value).__name__] for n in self._baseline.other_classes()]
        packs = (
            p[0] if len(p) == 1 else torch.cat([t.reshape(-1) for t in p]) for p in self._packs
        )
        nodes = self._baseline.graph.nodes
        gone = [nodes.get(id(each)) for each in self._displaced if isinstance(each, dict | list)]
        text = {"entries": entries, "objects": self._objects, "classes": classes}
        text["rows"] = [[node.route, rows_signature(node.value)] for node in self._referred]
        return {
            "text": json.dumps(text | {"displaced": [node.route for node in gone if node]}),
            "tensors": [each.to("cpu", copy=True) for each in packs],
            "others": codec.encode(self._others, ("A changed value",)),
            "scopes": None,
        }

    def values(self) -> list[object]:
        """What was added, without its starts and its hooks' numbers, which differ by process."""
        found: list[object] = []
        for node, _, payload in self._entries:
            if "slots" in payload:
                is_named = "hook" not in node.step
                found.append([(is_named and key, value) for key, _, value in payload["slots"]])
            else:
                found.append(payload["items"] if isinstance(payload, dict) else payload)
        tensors = digests_of_tensors([each for pack in self._packs for each in pack])
        return found and [json.dumps([found, self._objects]), tensors, repr(self._others)]

    def _without_flags(self, node: Node, payload: Any) -> object:
        """A flag beside a file or a hook that is left out must not say that it is there."""
        if not (self._lacking and isinstance(payload, dict) and "slots" in payload):
            return payload
        is_beside = _holder_of(node) in self._lacking
        is_a_librarys = role_of_class(type(node.value)) is Role.FRAMEWORK
        slots = [
            [key, first, value]
            for key, first, value in payload["slots"]
            if type(value) is not bool
            or key in ("training", "requires_grad")
            or not (is_beside or (is_a_librarys and first is None))
        ]
        return payload | {"slots": slots}

    def _slots(self, change: Change) -> object:
        (start, now), node, slots = change, change.start.node, []
        for key, value in now.items():
            first = start.held.get(key, MISSING)
            if start.kind is not kinds.ITEMS and key:
                self._name = f"{node.name}.{key}"
            if self._baseline.is_left_out(first):
                continue
            if node.is_listed and self._is_saved(value):
                self._displaced.append(first)
                continue
            encoded = ["missing"] if value is MISSING else self._whole(value)
            if encoded == GONE or (own_key := self._whole(key)) == GONE:
                self._lacking |= {_holder_of(node)} if first is None or first is MISSING else set()
            else:
                slots.append([own_key, signature(first), encoded])
        order = None
        if start.kind is kinds.ITEMS:
            keys = [*kinds.ITEMS.read(node.value)]
            natural = [key for key in start.held | now if now.get(key) is not MISSING]
            order = None if all(map(same, keys, natural)) else [*map(self._whole, keys)]
        return {"slots": slots, "order": order} if slots or order else None

    def _items(self, change: Change) -> object:
        start, now = change
        if start.node.is_listed and self._is_saved(now):
            pairs = zip(start.held, chain(now, repeat(MISSING)), strict=False)
            self._displaced += [first for first, item in pairs if first is not item]
            return None
        is_ordered = not isinstance(start.node.value, set)
        places = {id(each): index for index, each in enumerate(start.held)} if is_ordered else {}
        self._count(len(now) - sum(id(each) in places for each in now), 0)
        items = [
            each
            if type(each) in (int, float)
            else ["item", places[id(each)]]
            if id(each) in places
            else self._whole(each)
            for each in now
        ]
        if items and all(each == GONE for each in items):
            return None
        return {"first": items_signature(start), "items": items}

    def _rows(self, change: Change) -> object:
        """Each is written out here, and referred to everywhere else."""
        start, now = change
        self._count(len(now), 0)
        found: list[object] = []
        for index, row in now.items():
            is_followed = type(row) in ATOMS or key_of(row) in self._baseline.graph.nodes
            if is_followed or start.node.value.first().is_unchanged(row):
                found.append([index, GONE])
            else:
                found.append([index, self._whole(row, in_full=True)])
        return found and {"first": rows_signature(start.node.value), "items": found}

    def _among_rows(self, value: object) -> object:
        """A reference to a row, or to an array in one. Loading replaces a listed object's rows."""
        for node in self._baseline.rows:
            rows, first = node.value, node.value.first()
            is_written_out = node.is_listed or first.stride > 1
            if is_written_out and not (type(value) in first.types and _is_opaque(value)):
                continue
            found: list[object]
            if (index := rows.index_of(value)) is not None:
                found = ["row", index]
            elif (index := first.number_of(value)) is not None:
                content = None if first.is_unchanged(value) else self._whole(value, in_full=True)
                found = ["in a row", index, content]
            else:
                continue
            return [*found, self._referred.setdefault(node, len(self._referred))]
        return None

    def _is_saved(self, value: object) -> bool:
        """Whether a listed object's `state_dict` has all its tensors, and so will replace it."""
        found = [*_arrays_in(value, 4)]
        is_saved = (
            memory_of(e) in self._saved.memory and id(e) not in self._saved.in_models for e in found
        )
        return bool(found) and all(is_saved)

    def _count(self, values: int, size: int) -> None:
        if not self._node.is_listed:
            self._values, self._bytes = self._values + values, self._bytes + size
        if self._values > MOST_VALUES or self._bytes > MOST_BYTES:
            raise RefusedError(
                f"With {self._name}, the run has changed more than {MOST_VALUES:,} values or "
                f"{MOST_BYTES / 2**30:g} GiB that are not listed. To save it all the same, list it "
                "in the checkpoint's state; to leave it out, pass it in unsaved=."
            )

    def _whole(self, value: object, *, in_full: bool = False) -> object:
        try:
            if not in_full or type(value) is tuple:
                return self._encode(value)
            self._objects.append(made := self._new(value))
            return GONE if made == GONE else ["new", len(self._objects) - 1]
        except RecursionError:
            raise RefusedError(
                f"{self._name} is nested too deeply to be saved. Give it state_dict() and "
                "load_state_dict() and list it, or pass it in unsaved=."
            ) from None

    def _all(self, values: Collection[object]) -> list[object]:
        self._count(len(values), 0)
        return [each if type(each) in ATOMS else self._encode(each) for each in values]

    def _encode(self, value: Any) -> object:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is tuple:
            return ["tuple", self._all(value)]
        if kind is type and FACTORIES.get(name := value.__name__) is value:
            return ["factory", name]
        if (node := self._baseline.graph.nodes.get(key_of(value))) and not _is_constant(value):
            return ["at", node.route]
        if self._baseline.is_left_out(value):
            return GONE
        if reference := self._among_rows(value):
            return reference
        if id(value) not in self._numbers:
            self._numbers[id(value)] = (len(self._objects), value)  # Its id stays taken.
            self._objects.append(None)
            self._objects[self._numbers[id(value)][0]] = self._new(value)
        number = self._numbers[id(value)][0]
        return GONE if self._objects[number] == GONE else ["new", number]

    def _new(self, value: Any) -> object:
        if type(value) is list:  # Most records are of these two, which need none of the checks.
            return ["object", "builtins", "list", None, {kinds.SEQUENCE.name: self._all(value)}]
        if type(value) is dict:
            slots = [self._all(value), self._all(value.values())]
            return ["object", "builtins", "dict", None, {kinds.ITEMS.name: slots}]
        kind, own = type(value), kinds.kinds_of(type(value))
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            flat = torch.from_numpy(np.array(value).reshape(-1).view(np.uint8))
            description = repr(np.lib.format.dtype_to_descr(value.dtype))
            return ["array", self._packed(flat), description, value.shape]
        if _is_constant(value):
            self._others.append(value)
            return ["other", len(self._others) - 1]
        if own == (kinds.RUNNING,):
            is_over = kind is GeneratorType and value.gi_frame is None
            if is_over or self._node.in_data or has_its_own_state(self._baseline, self._node):
                return GONE
            raise running(self._name)
        if own == (kinds.GENERATOR,):
            return [
                "generator",
                randomness.kind_of(value),
                self._encode(randomness.state_of(value)),
            ]
        if frames.is_a_value(value):
            return ["frame", self._encode(frames.plain(value))]
        if image := images.plain(value):
            return ["image", self._encode(image)]
        if own == (kinds.COUNT,):
            return ["count", *kinds.count_at(value)]
        if own == (kinds.ITERATOR,):
            _, (source,), *index = value.__reduce__()
            return ["iterator", self._encode(source), (index or [0])[0] or 0]
        if kind is weakref.ref:
            return ["weak", self._encode(value())]
        if kind in (FunctionType, MethodType, functools.partial):
            return self._function(value)
        return self._object(value)

    def _tensor(self, tensor: Tensor) -> object:
        is_a_parameter = type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)
        flags = [is_a_parameter, tensor.is_leaf and tensor.requires_grad]
        if ranks.is_sharded(tensor):
            if is_a_parameter or memory_of(tensor) in self._saved.memory:
                return ["unmade", self._name]
            raise RefusedError(
                f"{self._name} has sharded tensors, which only a listed object can save. List "
                "their owner in the checkpoint's state, or pass it in unsaved=."
            )
        if not kinds.has_values(tensor):
            return GONE
        if id(tensor) in self._saved.in_models:
            return ["loaded", str(tensor.device), *flags, tensor.shape, str(tensor.dtype)]
        return [
            "tensor",
            str(tensor.device),
            *flags,
            self._packed(tensor.detach().as_subclass(Tensor)),
        ]

    def _packed(self, tensor: Tensor) -> list[object]:
        """Small tensors of one type share one in the file, which is many times faster."""
        self._count(1, size := kinds.size_of(tensor))
        if size > _LARGEST_PACKED or tensor.layout != torch.strided or tensor.is_quantized:
            self._packs.append([tensor])
            return [len(self._packs) - 1]
        if (key := (tensor.dtype, tensor.device)) not in self._open_packs:
            self._open_packs[key] = (len(self._packs), 0)
            self._packs.append([tensor.new_empty(0)])
        number, offset = self._open_packs[key]
        self._packs[number].append(tensor)
        self._open_packs[key] = (number, offset + tensor.numel())
        return [number, offset, tensor.shape]

    @functools.cached_property
    def _code_names(self) -> dict[int, str]:
        return {id(each): name for name, (each, _) in known_code(self._baseline).items()}

    def _function(self, function: Any) -> object:
        parts: list[object]
        if type(function) is functools.partial:
            tag, parts = "partial", self._all([function.func, function.args, function.keywords])
        elif type(function) is MethodType:
            tag, parts = "method", self._all([function.__func__, function.__self__])
        elif name := self._code_names.get(id(function.__code__)):
            held = [function.__defaults__, function.__kwdefaults__, function.__closure__]
            tag, parts = "function", [name, *self._all(held)]
        elif vars(nn.functional).get(name := function.__name__) is function:
            return ["functional", name]
        else:
            tag, parts = "", [GONE]
        if GONE not in parts:
            return [tag, *parts]
        is_users = role_of(str(getattr(function, "func", function).__module__)) is Role.USER
        return ["unmade", self._name] if is_users else GONE

    def _object(self, value: Any) -> object:
        kind, own = type(value), kinds.kinds_of(type(value))
        is_a_tuple = issubclass(kind, tuple | frozenset)
        if kind is BuiltinFunctionType and vars(nn.functional).get(name := value.__name__) is value:
            return ["functional", name]
        if not (own or is_a_tuple) or not can_be_built(kind):
            return GONE
        parts = {
            each.name: self._all(held)
            if isinstance(held := each.read(value), list)
            else [self._all(held), self._all(held.values())]
            for each in own
            if isinstance(each, Keyed | Ordered)
        }
        wrapped = kinds.ATTRIBUTES.read(value).get("__wrapped__")
        if wrapped is not None and self._encode(wrapped) == GONE:
            return GONE  # A wrapper is of no use without its function.
        extra = getattr(value, "maxlen", None) if kind.__name__ == "deque" else None
        if issubclass(kind, defaultdict):
            extra = value.default_factory
        extra = tuple(value) if is_a_tuple else value.shape if kind is np.ndarray else extra
        if (own_extra := self._encode(extra)) == GONE:
            return GONE
        return ["object", kind.__module__, kind.__qualname__, own_extra, parts]


def encoded(baseline: Baseline, changes: Iterable[Change], saved: Saved) -> Encoded:
    encoder = Encoder(baseline, saved)
    with ExitStack() as stack:
        if gc.isenabled():  # The many small lists would set off one full collection after another.
            gc.disable()
            stack.callback(gc.enable)
        for change in changes:
            encoder.add(change)
        return encoder.result()


def is_empty(changes: Encoded) -> bool:
    return not json.loads(changes["text"])["entries"]


@by_class
def can_be_built(kind: type) -> bool:
    """Whether an instance can be made without running code, when it begins or when it ends."""
    if kind.__module__ in ("builtins", "collections") or kind is np.ndarray:
        return kind is CellType or issubclass(kind, (*BASES, np.ndarray))
    is_plain = role_of_class(kind) > Role.OPAQUE or issubclass(kind, tuple)
    natives = [b for b in kind.__mro__[:-1] if type(vars(b).get("__new__")) is BuiltinFunctionType]
    native = not set(natives).issubset((*BASES, SimpleNamespace))
    return is_plain and not (native or hasattr(kind, "__del__") or issubclass(kind, type))


def has_its_own_state(baseline: Baseline, node: Node | None) -> bool:
    """Whether it is part of an object whose `state_dict` is saved."""
    while node and not (node.is_listed or baseline.start_of(node.value, kinds.OWN_STATE)):
        node = node.parent
    return node is not None


def _holder_of(node: Node) -> object:
    """Variables count as being beside those of the same function or module."""
    return (
        node.step.rpartition(":")[0]
        if kinds.VARIABLE in kinds.kinds_of(type(node.value))
        else id(node)
    )


def _is_constant(value: object) -> bool:
    """Whether it is a value that never changes, and that `codec` can write."""
    if isinstance(value, _CONSTANTS):
        try:
            codec.encode(value, ("",))
        except codec.UnsavableError:
            return False
        return True
    return False


def _is_opaque(value: object) -> bool:
    """Whether it is not looked into, so that only a reference is sure to bring it back."""
    return not (kinds.kinds_of(type(value)) or _is_constant(value))


def _arrays_in(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif depth and issubclass(type(value), BASES):
        inside: Iterable[object] = value.values() if isinstance(value, dict) else value
        for each in inside:
            if type(each) not in ATOMS:
                yield from _arrays_in(each, depth - 1)
