"""Choosing among a model's parameters, under the names that they have without wrappers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, Self, TypeAlias

import attrs
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._torch import compat
from fnloop._torch.models import Model, module_of
from fnloop._torch.ranks import is_sharded

Select: TypeAlias = str | Iterable[str] | Callable[[str, nn.Parameter], bool]
"""Prefixes of parameters' dotted names, or a predicate of name and parameter."""

_EXAMPLE: Final = 'select="encoder." or select=lambda name, parameter: parameter.ndim > 1'


@attrs.frozen
class Selection:
    model: nn.Module
    chooses: Callable[[str, nn.Parameter], bool]

    @classmethod
    def of(cls, model: Model, select: Select | None) -> Self:
        model = module_of(model, "The model", "probes.grads(net)")
        if callable(select):
            arguments.function(select, "select", ("name", "parameter"), _EXAMPLE)
            return cls(model, select)
        if select is None:
            return cls(model, lambda name, parameter: True)
        prefixes = arguments.texts(select, "A prefix in select", _EXAMPLE)
        names = [name for name, _ in _walk(model, "")]
        for prefix in prefixes:
            if not any(name.startswith(prefix) for name in names):
                starts = [*dict.fromkeys(name.partition(".")[0] for name in names)]
                raise ValueError(
                    f"No parameter's name starts with {prefix!r}. They start with {starts}. "
                    f"For example: {_EXAMPLE}"
                )
        if not prefixes:
            raise ValueError(f"select is empty. Leave it out for all parameters, or use {_EXAMPLE}")
        return cls(model, lambda name, parameter: name.startswith(prefixes))

    def parameters(self) -> list[tuple[str, Tensor]]:
        """Tags and parameters. They are found anew each time, as sharding replaces them."""
        tags: dict[Tensor, str] = {}  # A tied parameter has the first of its names that is chosen.
        for name, parameter in _walk(self.model, ""):
            if parameter not in tags and not is_lazy(parameter) and self.chooses(name, parameter):
                tags[parameter] = name.replace(".", "/")
        return [(tag, parameter) for parameter, tag in tags.items()]


def _walk(module: nn.Module, stem: str) -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in module.named_parameters(recurse=False):
        yield stem + name, parameter
    # A user's own submodule may be called `module` too, so the parent's type decides.
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name, child in module.named_children():
        yield from _walk(child, stem if parallel or name in compat.WRAPPED else f"{stem}{name}.")


def is_idle(moment: Moment, named: Sequence[tuple[str, Tensor]]) -> bool:
    """Whether this rank neither writes nor has shards that rank 0 needs."""
    return moment.rank != 0 and not any(is_sharded(tensor) for _, tensor in named)


def computable(tensor: Tensor) -> Tensor:
    """Integers and 8-bit floats as float32, since torch has few reductions for them."""
    wide = (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()
    return tensor if wide else tensor.float()


def entire(tensor: Tensor) -> Tensor:
    """A plain, dense, detached tensor. For a sharded one, every rank must call this."""
    tensor = tensor.detach()
    gather: Callable[[], Tensor] = getattr(tensor, "full_tensor", tensor.to_dense)
    return gather()
