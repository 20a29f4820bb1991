"""The one traversal of what a step, a handler or the data can reach. It runs none of their code.

It follows attributes, slots, containers, closures, partials, defaults, and the globals that code
names. A value's route is an anchor, such as a variable, and the steps from there.
"""

import functools
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import chain
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import Any, Final, TypeAlias, TypeVar, cast

import attrs
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop._state import code, kinds, libraries, sampling
from fnloop._state.code import Global
from fnloop._state.kinds import Content, Keyed, Ordered
from fnloop._state.libraries import Role, is_ours, role_of, role_of_class
from fnloop._state.rows import Rows
from fnloop._state.sampling import ARRAYS, CONTAINERS, LEAVES, MOST_FOLLOWED, MOST_SEARCHED
from fnloop._torch import compat

T = TypeVar("T")
Trainer: TypeAlias = Optimizer | LRScheduler | GradScaler
Links: TypeAlias = Iterable[tuple[str, object]]
"""What a value holds. A step such as `.rng` or `[0]` continues its route. Any other text is an
anchor, and an empty one stands for the type's name."""
Reader: TypeAlias = Callable[[Any, Keyed | Ordered], Any]

_USERS_ATTRIBUTES: Final = {".source", "._source", "._sized", ".dataset", ".param_groups"}
"""Where a carrier holds a container of the user's."""
_SPECIAL_METHODS: Final = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")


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
    no_caches: Collection[str] = ()
    """Its attributes that are state, although they are called caches."""

    @property
    def route(self) -> list[str]:
        return [*self.parent.route, self.step] if self.parent else [self.step]

    @property
    def name(self) -> str:
        """How the user's code would name it, such as `config['noise'].generator`."""
        anchor, *steps = self.route
        return anchor.rpartition(":")[2].partition(" #")[0] + "".join(steps).removeprefix(".=")


def key_of(value: object) -> Hashable:
    if type(value) is Rows:
        return id(value.container), Rows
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
        if issubclass(kind, tuple) and kind is not Global:
            links += self._links_in(node, kinds.SEQUENCE, [*tuple.__iter__(value)])
        is_in_ours = not (node.is_state or node.parent) and issubclass(kind, CONTAINERS)
        renames = is_in_ours or (is_ours(kind.__module__) and kind is not Global)
        for step, held in links:
            if type(held) not in LEAVES:
                is_users = step in _USERS_ATTRIBUTES
                # Routes must not depend on the names of fnloop's own attributes.
                self._arrive(node, "" if renames and step[:1] in ".[" else step, held, is_users)

    def _links_in(self, node: Node, kind: Keyed | Ordered, held: Any) -> Links:
        if kind is kinds.VARIABLE:
            return [(".=", held[""])]
        if kind not in (kinds.ITEMS, kinds.SEQUENCE, kinds.CELLS):
            return [(f".{name}", each) for name, each in held.items() if type(each) not in LEAVES]
        keys, items = (held, held.values()) if kind is kinds.ITEMS else (range(len(held)), held)
        everything = enumerate(zip(keys, items, strict=True))
        is_long = len(held) > (MOST_SEARCHED if self._is_a_search else MOST_FOLLOWED)
        may_be_rows = is_long or (node.in_data and len(held) > MOST_SEARCHED)
        sample = sampling.sample_of(items) if may_be_rows else None
        if sample is None or (not is_long and ARRAYS.isdisjoint(map(type, sample))):
            return _steps(everything)
        # Their classes' code may name the script's variables.
        classes = dict.fromkeys(type(each) for each in sample)
        links = [("", each) for each in classes if role_of_class(each) is Role.USER]
        is_plain = self._is_a_search or sampling.are_leaves(items)
        if node.is_state and not (is_plain or _is_saved_whole(node)):
            self._arrive(node, "[:]", Rows(node.value, held, node.in_data))
        if node.in_data:
            return links
        self.skipped += (records := sampling.records_in(items))
        odd = sampling.odd_types(items, records)
        return [*links, *_steps(e for e in (everything if odd else ()) if type(e[1][1]) in odd)]

    def _arrive(self, parent: Node, step: str, value: Any, is_users: bool = False) -> None:
        kind = type(value)
        if kind in LEAVES or id(value) in self._without or libraries.ends_when_dropped(kind):
            return
        if self._is_a_search and (kind in ARRAYS or (kind in CONTAINERS and not value)):
            self.skipped += [value] * (kind not in ARRAYS)
            return
        if (inner := _inside_a_wrapper(value)) is not None and step != "wrapper":
            self._arrive(parent, "wrapper", value)  # A resumed run may have other wrappers.
            self._arrive(parent, step, inner)
            return
        key, is_a_step = key_of(value), step[:1] in (".", "[")
        node = Node(value, parent if is_a_step else None, step)
        if issubclass(kind, CONTAINERS) and role_of_class(kind) is not Role.USER:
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
            node.in_data = sampling.is_data(kind) or (parent.in_data and not _is_trained(value))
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
    if kind is kinds.CELLS:  # Reading a frame is too slow for a search.
        return []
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
        if type(item) not in LEAVES:
            yield f"[{key!r}]" if type(key) in (str, int) else f"[<{index}>]", item


def _is_saved_whole(node: Node) -> bool:
    """Whether it is a listed container, or lies within nothing but those."""
    is_a_container = node.is_listed and type(node.value) in CONTAINERS
    return is_a_container and (node.parent is None or _is_saved_whole(node.parent))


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
    if issubclass(kind, tuple):
        return ()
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
