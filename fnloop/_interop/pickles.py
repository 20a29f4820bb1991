"""Reading the tensors of a `torch.save` file that also holds other objects.

torch reads the file, through an unpickler that imports and calls nothing that the file names.
"""

import pickle
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, ClassVar, Final

import numpy as np
import torch

from fnloop._checkpoint.format import files
from fnloop._torch import compat


class Unread(dict[Any, Any]):
    """Stands for an object of any other class. It keeps its items, which may be weights."""

    name: ClassVar[str]

    def __new__(cls, *given: object, **keywords: object) -> "Unread":
        self = super().__new__(cls)
        self._note(given, keywords)
        return self

    def __init__(self, *given: object, **keywords: object) -> None:
        pass

    def _note(self, *given: object) -> None:
        """A file may also call this on the class, whose own attributes it must not set."""
        if isinstance(self, Unread):
            vars(self).setdefault("made_of", []).append(given)

    __setstate__ = append = extend = add = _note

    def __call__(self, *given: object) -> "Unread":
        return type(self)()

    def __hash__(self) -> int:  # type: ignore[override]  # an enum's member may be a key
        return id(self)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        """It has what the file would build the object from, so that two can be compared."""
        return f"<{self.name} {vars(self).get('made_of')}>"


class _NumberType(Unread):
    name = "numpy.dtype"

    def __init__(self, code: object = "", *flags: object) -> None:
        self.code = code


def _number(kind: _NumberType, data: bytes) -> object:
    """A score or a rate that NumPy has computed."""
    is_a_number = str(kind.code)[:1] in "biuf"
    return (
        np.frombuffer(data, str(kind.code)).item() if is_a_number else _class_for("numpy.generic")()
    )


_PLAIN: Final[dict[str, Callable[..., object]]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "__builtin__.set": set,
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
    "numpy.core.multiarray.scalar": _number,
    "numpy._core.multiarray.scalar": _number,
    **compat.tensor_builders(),
}


def _class_for(name: str) -> type[Unread]:
    return type("Unread", (Unread,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (build := _PLAIN.get(address := f"{module}.{name}")) is not None:
            return lambda *given: build(*given)  # A file can set attributes only on this copy.
        return _NumberType if address == _NumberType.name else _class_for(address)


def _load(file: BinaryIO, **options: Any) -> object:
    return _Unpickler(file, **options).load()


def load(path: Path | BinaryIO) -> object:
    """A path must be one that `weights_only=True` has refused to unpickle."""
    if not isinstance(path, Path):  # torch would run a TorchScript program, unless told this.
        with suppress(pickle.UnpicklingError):
            return torch.load(path, "cpu", weights_only=True)
        path.seek(0)
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)
    mapped = isinstance(path, Path) and files.can_be_mapped(path)
    return torch.load(path, "cpu", pickle_module=module, weights_only=False, mmap=mapped)
