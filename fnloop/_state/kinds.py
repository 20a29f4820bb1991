"""The registry: how to read each kind of value, tell that it changed, and put it back in place.

A value may be of several kinds at once. A subclass of `dict` has both items and attributes.
"""

import copy
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, GeneratorType, MemberDescriptorType, NoneType
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fnloop._state import frames
from fnloop._state.code import Global
from fnloop._state.libraries import Role, by_class, role_of, role_of_class
from fnloop._state.objects import wrapped
from fnloop._torch import compat, randomness, ranks
from fnloop._torch.digests import digest, digests_of_samples, digests_of_tensors

MISSING: Final = object()
"""The value of a slot that does not exist."""
UNKNOWN: Final = object()
"""Stands for a start that was not kept."""
ATOMS: Final = frozenset({NoneType, bool, int, float, str})


class Keyed(NamedTuple):
    """Slots under keys, which are compared one by one."""

    name: str
    read: Callable[[Any], dict[Any, object]]
    write: Callable[[Any, Any, object], object]


class Ordered(NamedTuple):
    """Items that are put back all together."""

    name: str
    read: Callable[[Any], list[object]]
    write: Callable[[Any, list[Any]], object]


class Content(NamedTuple):
    """Values that are no Python objects of their own."""

    name: str
    mark: Callable[[Any, int], object]
    """Differs after a change. It reads at most about so many bytes, or else a sample."""
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object] | None
    """It is `None` for what cannot be put back."""


Kind = Keyed | Ordered | Content


def _base_of(value: object, *bases: type) -> Any:
    """Containers are used through their built-in base, as a subclass may run the user's code."""
    return next(base for base in bases if issubclass(type(value), base))


def _items(value: Any) -> dict[Any, object]:
    return (
        value.copy()
        if type(value) is dict
        else dict(_base_of(value, OrderedDict, dict).items(value))
    )


def _set_item(value: Any, key: object, item: object) -> None:
    base = _base_of(value, OrderedDict, dict)
    if item is not MISSING:
        base.__setitem__(value, key, item)
    elif base.__contains__(value, key):
        base.__delitem__(value, key)


@by_class
def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    declared = (item for b in kind.__mro__ if "__slots__" in vars(b) for item in vars(b).items())
    return {name: each for name, each in declared if isinstance(each, MemberDescriptorType)}


def _attributes(value: object) -> dict[Any, object]:
    """They are read past any property."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for name, slot in _slots_of(type(value)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def own_dict(value: object) -> dict[str, object] | None:
    """The live dict of its attributes, if it has one and is looked into."""
    has_one = type(value).__dictoffset__ and ATTRIBUTES in kinds_of(type(value))
    return object.__getattribute__(value, "__dict__") if has_one else None


def _set_attribute(value: object, name: str, item: object) -> None:
    if (slot := _slots_of(type(value)).get(name)) is None:
        _set_item(object.__getattribute__(value, "__dict__"), name, item)
    elif item is not MISSING:
        slot.__set__(value, item)
    else:
        with suppress(AttributeError):
            slot.__delete__(value)


def _class_attributes(kind: type) -> dict[Any, object]:
    return {name: each for name, each in vars(kind).items() if not name.startswith(("__", "_abc"))}


def _set_class_attribute(kind: type, name: str, item: object) -> None:
    if item is not MISSING:
        type.__setattr__(kind, name, item)
    elif name in vars(kind):
        type.__delattr__(kind, name)


def _variable(variable: CellType | Global) -> dict[Any, object]:
    with suppress(ValueError, KeyError):  # It has no value yet.
        if isinstance(variable, CellType):
            return {"": variable.cell_contents}
        return {"": variable.namespace[variable.name]}
    return {}


def _set_variable(variable: CellType | Global, key: str, item: object) -> None:
    if not isinstance(variable, CellType):
        _set_item(variable.namespace, variable.name, item)
    elif item is MISSING:
        del variable.cell_contents
    else:
        variable.cell_contents = item


def _autograd(tensor: Tensor) -> dict[Any, object]:
    return {"requires_grad": tensor.requires_grad, "grad": tensor.grad} if tensor.is_leaf else {}


def _set_autograd(tensor: Tensor, name: str, item: object) -> None:
    if item is not MISSING and tensor.is_leaf:
        setattr(tensor, name, item)


def _sequence(value: Any) -> list[object]:
    if isinstance(value, np.ndarray):
        return [*value.flat] if value.dtype == object else []
    return [*_base_of(value, list, deque, set, bytearray).__iter__(value)]


def _set_sequence(value: Any, items: list[Any]) -> None:
    if isinstance(value, np.ndarray):
        for index, item in zip(np.ndindex(value.shape), items, strict=True):
            value[index] = item
        return
    base = _base_of(value, list, deque, set, bytearray)
    base.clear(value)
    (base.update if base is set else base.extend)(value, items)


def _tensor_mark(tensor: Tensor, most_bytes: int) -> object:
    """A write through `.data` does not raise the version, so the values count too."""
    if not has_values(tensor):
        return None
    own = ranks.local_part(tensor)
    read = digests_of_tensors if size_of(own) <= most_bytes else digests_of_samples
    return compat.version_of(tensor), tuple(own.shape), read([own])[0]


def has_values(tensor: Tensor) -> bool:
    """It has none if it is lazy, on the meta device, or freed by FSDP."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    with suppress(RuntimeError):  # A sparse tensor has no storage.
        return bool(ranks.local_part(tensor).untyped_storage().nbytes()) or not tensor.numel()
    return True


def size_of(value: Tensor | np.ndarray[Any, Any]) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else value.numel() * value.element_size()


def set_tensor(tensor: Tensor, saved: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        own = ranks.local_part(tensor)
        if (own.shape, own.dtype) == (saved.shape, saved.dtype):
            own.copy_(saved)
        elif not ranks.is_sharded(tensor):  # A shard of another layout has no place.
            tensor.data = saved.to(tensor.device, copy=True)


def _array_mark(array: np.ndarray[Any, Any], most_bytes: int) -> object:
    if array.dtype.hasobject or not array.flags.writeable:
        return None
    values = array if array.nbytes <= most_bytes else array.flat[:: array.size // 4096 | 1]
    flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return array.shape, digests_of_tensors([torch.from_numpy(flat)])[0]


def _set_array(array: np.ndarray[Any, Any], saved: np.ndarray[Any, Any]) -> None:
    if array.shape != saved.shape:
        raise ValueError(f"its shape was {saved.shape} and is now {array.shape}")
    array[...] = saved


def _move_iterator(iterator: Any, left: int) -> None:
    if (ahead := operator.length_hint(iterator) - left) >= 0:
        deque(itertools.islice(iterator, ahead), maxlen=0)
    elif len(parts := iterator.__reduce__()) > 2 and parts[2] is not None:
        iterator.__setstate__(parts[2] + ahead)
    else:
        raise ValueError("an iterator that has ended cannot go back")


def count_at(counter: Iterator[float]) -> list[float]:
    """The next value and the step of an `itertools.count`."""
    texts = [*repr(counter).removeprefix("count(").removesuffix(")").split(", "), "1"][:2]
    return [int(each) if each.lstrip("-").isdigit() else float(each) for each in texts]


def _move_count(counter: Iterator[float], saved: list[float]) -> None:
    now, step = count_at(counter)
    if (ahead := round((saved[0] - now) / (step or 1))) < 0:
        raise ValueError("an itertools.count cannot go back")
    deque(itertools.islice(counter, ahead), maxlen=0)


def _frame_mark(generator: Any, most_bytes: int) -> object:
    frame = getattr(generator, "gi_frame", None)
    return frame and (frame.f_lasti, [*map(id, frame.f_locals.values())])


def _own_state(value: Any) -> object:
    is_accelerator = wrapped.is_accelerator_type(type(value))
    return (wrapped.ListedAccelerator(value) if is_accelerator else value).state_dict()


def _load_own_state(value: Any, saved: Any) -> None:
    is_accelerator = wrapped.is_accelerator_type(type(value))
    held = wrapped.ListedAccelerator(value) if is_accelerator else value
    held.load_state_dict(copy.deepcopy(saved))


def _own_state_mark(value: object, most_bytes: int) -> object:
    with suppress(Exception):  # The user never asked for it, so its errors must not end the run.
        return digest(_own_state(value))
    return None


ITEMS: Final = Keyed("items", _items, _set_item)
ATTRIBUTES: Final = Keyed("attributes", _attributes, _set_attribute)
CLASS: Final = Keyed("class", _class_attributes, _set_class_attribute)
VARIABLE: Final = Keyed("variable", _variable, _set_variable)
AUTOGRAD: Final = Keyed("autograd", _autograd, _set_autograd)
SEQUENCE: Final = Ordered("sequence", _sequence, _set_sequence)
TENSOR: Final = Content("tensor", _tensor_mark, lambda t: ranks.local_part(t).detach(), set_tensor)
ARRAY: Final = Content("array", _array_mark, lambda array: array.view(np.ndarray), _set_array)
GENERATOR: Final = Content(
    "generator",
    lambda value, _: digest(randomness.state_of(value)),
    randomness.state_of,
    randomness.set_state,
)
FRAME: Final = Content("frame", frames.mark, frames.plain, frames.refill)
CELLS: Final = Ordered("cells", frames.objects_in, lambda frame, objects: None)
"""The objects in a frame. They are put back with the frame's content, which refers to them."""
ITERATOR: Final = Content(
    "iterator", lambda value, _: operator.length_hint(value), operator.length_hint, _move_iterator
)
COUNT: Final = Content("count", lambda value, _: repr(value), count_at, _move_count)
OWN_STATE: Final = Content("state_dict", _own_state_mark, _own_state, _load_own_state)
"""For an object whose attributes do not show all that it has."""
RUNNING: Final = Content("running", _frame_mark, lambda value: None, None)


_INDEXED_ITERATORS: Final = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


@by_class
def kinds_of(kind: type) -> tuple[Kind, ...]:
    """It is empty for a value that never changes, or is not looked into."""
    if kind in (CellType, Global):
        return (VARIABLE,)
    if issubclass(kind, Tensor):
        plain = kind in (Tensor, nn.Parameter)
        return (TENSOR, AUTOGRAD, ATTRIBUTES) if plain else (TENSOR, AUTOGRAD)
    if issubclass(kind, np.ndarray):
        return () if issubclass(kind, np.memmap) else (ARRAY, SEQUENCE)
    if frames.is_frame_type(kind):
        return (FRAME, CELLS)
    if randomness.is_generator_type(kind):
        return (GENERATOR,)
    if issubclass(kind, type):
        return (CLASS,)
    if kind is itertools.count or kind in _INDEXED_ITERATORS:
        return (COUNT if kind is itertools.count else ITERATOR,)
    if _is_running(kind):
        return (RUNNING,)
    role = role_of_class(kind)
    has_attributes = role > Role.OPAQUE or kind is FunctionType or issubclass(kind, nn.Module)
    found: tuple[Kind, ...] = (ATTRIBUTES,) if has_attributes else ()
    if role is Role.OPAQUE and kind.__module__ not in ("builtins", "collections"):
        return found
    if issubclass(kind, dict):
        return (ITEMS, *found)
    return (SEQUENCE, *found) if issubclass(kind, list | deque | set | bytearray) else found


def _is_running(kind: type) -> bool:
    """Whether it is an iterator whose position cannot be read."""
    native = kind.__module__ in ("builtins", "itertools") and kind is not itertools.repeat
    of_a_loader = role_of(kind.__module__) is Role.CARRIER and kind.__name__.endswith("Iter")
    return kind is GeneratorType or (issubclass(kind, Iterator) and (native or of_a_loader))


def write_slots(
    value: object, kind: Keyed, slots: dict[Any, object], order: Iterable[object]
) -> None:
    for key, item in slots.items():
        if item is not UNKNOWN:
            kind.write(value, key, item)
    if kind is ITEMS and (wanted := [*order]):
        now = kind.read(value)
        wanted = [key for key in wanted if key in now]
        if not all(map(same, wanted, now)):
            for key in wanted:
                kind.write(value, key, MISSING)
                kind.write(value, key, now[key])


def same(one: Any, other: Any) -> bool:
    """Whether a slot is unchanged: it has the same object, or an equal plain value."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return (type(one) in ATOMS or isinstance(one, np.generic)) and repr(one) == repr(other)
