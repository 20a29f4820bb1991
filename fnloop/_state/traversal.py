"""The one traversal of what a step, a handler or the data can reach. It runs none of their code.

It follows attributes, slots, containers, closures, partials, defaults, and the globals that code
names. A value's route is an anchor, such as a variable, and the steps from there.
"""

import functools
import gc
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, Final, TypeAlias, TypeVar, cast

import attrs
import numpy as np
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from fnloop._state import code, kinds
from fnloop._state.code import Global
from fnloop._state.kinds import ATOMS, Content, Keyed, Ordered
from fnloop._state.libraries import Role, by_class, is_ours, role_of, role_of_class
from fnloop._torch import compat

T = TypeVar("T")
Trainer: TypeAlias = Optimizer | LRScheduler | GradScaler
Links: TypeAlias = Iterable[tuple[str, object]]
"""What a value holds. A step such as `.rng` or `[0]` continues its route. Any other text is an
anchor, and an empty one stands for the type's name."""
Reader: TypeAlias = Callable[[Any, Keyed | Ordered], Any]

MOST_FOLLOWED: Final = 5_000
"""Of a longer container's items, a few stand for the rest."""
_MOST_SEARCHED: Final = 64
"""The same for a search, and for a dataset's tensors."""
_SAMPLED: Final = 16
_USERS_ATTRIBUTES: Final = {".source", "._source", "._sized", ".dataset", ".param_groups"}
"""Where a carrier holds a container of the user's."""
_SPECIAL_METHODS: Final = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")
_LEAVES: Final = ATOMS | {bytes, complex, ModuleType}
_ARRAYS: Final = {Tensor, nn.Parameter, np.ndarray}
_ROWS: Final = _LEAVES | _ARRAYS
_CONTAINERS: Final = (dict, list, tuple, deque, set)


@attrs.define(eq=False)
class Node:
    value: Any
    parent: "Node | None"
    step: str
    """From the parent; or the anchor, if there is none."""
    in_data: bool = False
    is_listed: bool = False
    """Whether it is a listed object, or part of one."""
    is_state: bool = True
    is_a_sample: bool = False
    """Whether it is within one of the few items that stand for a long container's."""

    @property
    def route(self) -> list[str]:
        return [*self.parent.route, self.step] if self.parent else [self.step]

    @property
    def name(self) -> str:
        """How the user's code would name it, such as `config['noise'].generator`."""
        anchor, *steps = self.route
        return anchor.rpartition(":")[2].partition(" #")[0] + "".join(steps).removeprefix(".=")


def key_of(value: object) -> Hashable:
    return (id(value.namespace), value.name) if type(value) is Global else id(value)


class Traversal:
    """Visits each value once: the data's first, and otherwise the nearest first.

    Args:
        read: Gives what a value holds. The default only searches, and so skips more.
        without: Values that are left out, with all that is reached only through them.
    """

    def __init__(
        self,
        roots: Links,
        *,
        data: Links = (),
        listed: Links = (),
        read: Reader | None = None,
        without: Iterable[object] = (),
    ) -> None:
        self.nodes: dict[Hashable, Node] = {}
        self.skipped: list[object] = []
        """Empty containers and plain records, which may yet come to hold something."""
        self._is_a_search, self._read = read is None, read or _read
        self._without = {id(each) for each in without}
        self._links: dict[tuple[Hashable, str], Node] = {}
        self._anchors: dict[tuple[str, Hashable], str] = {}
        self._uses = Counter[str]()
        self._waiting: tuple[deque[Node], deque[Node]] = (deque(), deque())
        for links, origin in (
            (listed, Node(None, None, "", is_listed=True)),
            (data, Node(None, None, "", in_data=True)),
            (roots, Node(None, None, "")),
        ):
            for anchor, value in links:
                self._arrive(origin, anchor, value)
        while queue := self._waiting[0] or self._waiting[1]:
            self._expand(queue.popleft())
        self._read = _read  # The given one may refer back to this, which would delay its end.

    def find(self, route: list[str]) -> Node | None:
        """Any route to a value finds it, not only the one by which it was first reached."""
        node = None
        for step in route:
            if (node := self._links.get((node and key_of(node.value), step))) is None:
                break
        return node

    def _expand(self, node: Node) -> None:
        value, kind = node.value, type(node.value)
        links: list[tuple[str, object]] = [*_other_links(value, self._read)]
        for each in kinds.kinds_of(kind):
            if not isinstance(each, Content) and is_looked_into(value, each):
                held = self._read(value, each)
                links += self._links_in(node, each, held) if held else ()
        is_in_ours = not (node.is_state or node.parent) and issubclass(kind, _CONTAINERS)
        renames = is_in_ours or (is_ours(kind.__module__) and kind is not Global)
        for step, held in links:
            if type(held) not in _LEAVES:
                is_users = step in _USERS_ATTRIBUTES
                # Routes must not depend on the names of fnloop's own attributes.
                self._arrive(node, "" if renames and step[:1] in ".[" else step, held, is_users)

    def _links_in(self, node: Node, kind: Keyed | Ordered, held: Any) -> Links:
        if kind is kinds.VARIABLE:
            return [(".=", held[""])]
        if kind not in (kinds.ITEMS, kinds.SEQUENCE):
            return [(f".{name}", each) for name, each in held.items() if type(each) not in _LEAVES]
        keys, items = (held, held.values()) if kind is kinds.ITEMS else (range(len(held)), held)
        most = _MOST_SEARCHED if self._is_a_search else MOST_FOLLOWED
        if len(held) <= _MOST_SEARCHED or (len(held) <= most and not node.in_data):
            return _steps(enumerate(zip(keys, items, strict=True)))
        some = [*islice(enumerate(zip(keys, items, strict=True)), 0, _SAMPLED)]
        if not _are_rows([item for _, (_, item) in some], tensors_only=len(held) <= most):
            return _steps(enumerate(zip(keys, items, strict=True)))
        for step, item in _steps(some):
            self._arrive(attrs.evolve(node, is_a_sample=True), step, item)
        if node.in_data:
            return []
        # A few items cannot stand for a model among numbers, or in one record of many.
        usual = _ROWS | {type(item) for _, (_, item) in some}
        examples = {} if usual.issuperset(map(type, items)) else {type(e): e for e in items}
        odd = {
            k for k in examples.keys() - usual if not _are_rows([examples[k]], tensors_only=False)
        }
        records = _fields_in(items) if len(held) <= MOST_FOLLOWED else []
        self.skipped += records
        if any(map(_is_guarded, {*map(type, gc.get_referents(*records))})):
            odd |= {*map(type, items)}
        everything = enumerate(zip(keys, items, strict=True)) if odd else ()
        return _steps(each for each in everything if type(each[1][1]) in odd)

    def _arrive(self, parent: Node, step: str, value: Any, is_users: bool = False) -> None:
        kind = type(value)
        if kind in _LEAVES or id(value) in self._without or _ends_when_dropped(kind):
            return
        if self._is_a_search and (kind in _ARRAYS or (kind in _CONTAINERS and not value)):
            self.skipped += [value] * (kind not in _ARRAYS)
            return
        if (inner := _inside_a_wrapper(value)) is not None and step != "wrapper":
            self._arrive(parent, "wrapper", value)  # A resumed run may have other wrappers.
            self._arrive(parent, step, inner)
            return
        key, is_a_step = key_of(value), step[:1] in (".", "[")
        node = Node(value, parent if is_a_step else None, step, is_a_sample=parent.is_a_sample)
        if issubclass(kind, _CONTAINERS) and role_of_class(kind) is not Role.USER:
            # A container belongs to whoever holds it. A framework's closure is no user's.
            by_a_library = type(parent.value) is FunctionType and ":" not in step
            node.is_state = is_users or (parent.is_state and not by_a_library)
        elif kinds.kinds_of(kind) != (kinds.RUNNING,):
            node.is_state = role_of_class(kind) is not Role.CARRIER
        if not is_a_step:  # A plan's own containers must not change the numbers of the user's.
            node.step = self._anchor(step or f"{'held:' * (not node.is_state)}{_title(value)}", key)
        known = self.nodes.get(key)
        if known is None or (node.is_state and not known.is_state):
            node.is_listed = parent.is_listed and (parent.value is None or ":" not in step)
            node.in_data = _is_data(kind) or (parent.in_data and not _is_trained(value))
            known = self.nodes[key] = node
            self._waiting[not node.in_data].append(node)
        self._links[key_of(parent.value) if is_a_step else None, node.step] = known

    def _anchor(self, name: str, key: Hashable) -> str:
        """Values with one name are numbered in the order that they are found."""
        if (name, key) not in self._anchors:
            self._uses[name] += 1
            self._anchors[name, key] = f"{name} #{self._uses[name]}".removesuffix(" #1")
        return self._anchors[name, key]


def _read(value: Any, kind: Keyed | Ordered) -> Any:
    return value if type(value) in (dict, list) and len(value) > MOST_FOLLOWED else kind.read(value)


def is_looked_into(value: Any, kind: kinds.Kind) -> bool:
    """Only the user's classes and functions have attributes that count."""
    if kind is kinds.CLASS:
        return role_of(str(value.__module__)) is Role.USER
    if type(value) is FunctionType:
        return role_of(code.module_of(value.__globals__)) is Role.USER
    return True


def _steps(items: Iterable[tuple[int, tuple[object, object]]]) -> Iterator[tuple[str, object]]:
    for index, (key, item) in items:
        if type(item) not in _LEAVES:
            yield f"[{key!r}]" if type(key) in (str, int) else f"[<{index}>]", item


def _fields_in(items: Iterable[Any]) -> list[object]:
    """What holds the fields of each item that is a short record."""
    found: list[object] = []
    for item in items:
        if (kind := type(item)) in _CONTAINERS:
            found += [item] * (len(item) <= _MOST_SEARCHED)
        elif kind not in _ROWS:
            has_a_dict = kind.__dictoffset__ and kinds.ATTRIBUTES in kinds.kinds_of(kind)
            found.append(object.__getattribute__(item, "__dict__") if has_a_dict else item)
    return found


def _is_guarded(kind: type) -> bool:
    return issubclass(kind, nn.Module) or kinds.GENERATOR in kinds.kinds_of(kind)


def _are_rows(items: list[Any], *, tensors_only: bool) -> bool:
    """Whether these are samples, which hold nothing but plain data."""
    inside = [*items]
    for each in islice(inside, 40 * len(items)):  # The list grows.
        kind = type(each)
        if callable(each) or _is_data(kind) or kinds.GENERATOR in kinds.kinds_of(kind):
            return False
        if kind not in _ROWS:
            holder = each if issubclass(kind, dict | list | tuple) else kinds.ATTRIBUTES.read(each)
            inside += islice(holder.values() if isinstance(holder, dict) else holder, 16)
    return not tensors_only or any(type(each) in _ARRAYS for each in inside)


def _other_links(value: Any, read: Reader) -> Links:
    """What a value holds that cannot be replaced in it."""
    kind = type(value)
    if kind is FunctionType:
        return code.in_function(value)
    if kind is GeneratorType:
        return code.in_generator(value)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property):
        return [("", getattr(value, name, None)) for name in ("__self__", "__func__", "fget")]
    if issubclass(kind, functools.partial):
        positional = ((f".args[{n}]", each) for n, each in enumerate(value.args))
        return [("", value.func), *positional, (".keywords", value.keywords)]
    if issubclass(kind, tuple) and kind is not Global:
        items = enumerate(enumerate(islice(tuple.__iter__(value), MOST_FOLLOWED)))
        return _steps(items)
    if issubclass(kind, type):
        own = vars(value) if is_looked_into(value, kinds.CLASS) else None
        return (
            [("", each) for each in (*map(own.get, _SPECIAL_METHODS), *value.__bases__)]
            if own
            else ()
        )
    links: list[tuple[str, object]] = [("", kind)] * (role_of(str(kind.__module__)) is Role.USER)
    if issubclass(kind, nn.Module):
        held = (vars(value).get(name) for name in compat.MODULE_MEMBERS)
        members = chain.from_iterable(
            read(d, kinds.ITEMS).items() for d in held if isinstance(d, dict)
        )
        links += [(f".{name}", each) for name, each in members]
    if issubclass(kind, ScriptModule):
        links += [
            (f".{n}", each) for n, each in chain(value.named_parameters(), value.named_buffers())
        ]
    if issubclass(kind, DistributedDataParallel):
        links += [("", each) for each in compat.hook_states(value)]
    return links


def _inside_a_wrapper(value: object) -> object:
    if not issubclass(type(value), nn.Module):
        return None
    inner = vars(value).get(compat.SUBMODULES)
    is_parallel = issubclass(type(value), (DistributedDataParallel, nn.DataParallel))
    names = ["module"] if is_parallel else sorted(compat.HOLDERS)
    return next((inner[n] for n in names if n in inner), None) if isinstance(inner, dict) else None


def _title(value: Any) -> str:
    if isinstance(value, FunctionType | BuiltinMethodType) or issubclass(type(value), type):
        return f"{value.__module__}:{value.__qualname__}".replace("__mp_main__", "__main__")
    return type(value).__name__


@by_class
def _is_data(kind: type) -> bool:
    return issubclass(kind, DataLoader | Dataset | Sampler)


@by_class
def _ends_when_dropped(kind: type) -> bool:
    """torchdata's nodes stop a pass's threads by dropping its iterator, so it must not be held."""
    is_an_iterator = hasattr(kind, "__next__") and hasattr(kind, "__del__")
    return is_an_iterator and str(kind.__module__).startswith("torchdata.nodes.")


def _is_trained(value: Any) -> bool:
    """A transform may be a module too, but has no parameters."""
    if issubclass(type(value), nn.Module):
        return next(value.parameters(), None) is not None
    return issubclass(type(value), Trainer)


def search(roots: Links, wanted: Callable[[type], bool]) -> list[Node]:
    """The values of the wanted types that the roots are or hold."""
    return [node for node in Traversal(roots).nodes.values() if wanted(type(node.value))]


def reached(kind: type[T], *roots: object) -> list[T]:
    found = search((("", root) for root in roots), lambda each: issubclass(each, kind))
    return [node.value for node in found]


def names_in_reach(*roots: object) -> Iterator[str]:
    """The names and strings in the user's code that the roots reach, outside models."""
    found = Traversal([("", each) for each in roots], without=reached(nn.Module, *roots))
    for function in (node.value for node in found.nodes.values()):
        if type(function) is FunctionType and is_looked_into(function, kinds.ATTRIBUTES):
            for each in code.codes_in(function.__code__):
                yield from (name for name in (*each.co_names, *each.co_consts) if type(name) is str)


def trainers_in(*roots: object) -> list[Trainer]:
    """The optimizers, schedulers and enabled scalers that the roots hold."""
    found = reached(cast("type[Trainer]", Trainer), *roots)
    return [each for each in found if not isinstance(each, GradScaler) or each.is_enabled()]


def schedulers_within(objects: Iterable[object]) -> list[LRScheduler]:
    """The schedulers among the objects, and those that they chain."""
    outer = [each for each in objects if isinstance(each, LRScheduler)]
    inner = [each for scheduler in outer for each in compat.chained_schedulers(scheduler)]
    return outer + schedulers_within(inner) if inner else outer
