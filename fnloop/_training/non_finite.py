"""Finding the module in which a value first stops being finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fnloop._language.events import Trigger, chosen_iterations
from fnloop._language.filters import Filter, always
from fnloop._language.moments import BeforeStep, Moment
from fnloop._language.plan import Plan
from fnloop._language.primitives import during
from fnloop._state.objects import state_dicts
from fnloop._torch import ranks
from fnloop._torch.models import Model, module_of
from fnloop._torch.nested import walk


def find_non_finite(
    model: Model, when: Filter | Trigger[BeforeStep[object]] = always
) -> Plan[object, object]:
    """Name the first module whose input, output or gradient is not finite, on chosen iterations.

    It raises `FloatingPointError` there, before the update. Each check waits for an accelerator.

    Raises:
        FloatingPointError: In the run, with the module's name.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> fl.Loop(model).run([torch.ones(2) / 0], fl.find_non_finite(model))
        Traceback (most recent call last):
        FloatingPointError: The input of the model (Linear) is not finite ...
    """
    example = "fl.find_non_finite(model, when=fl.at(1234))"
    model = module_of(model, "The model", example)
    chosen = chosen_iterations(when, "find_non_finite()", example)
    return during(chosen, lambda moment: _Checks(moment).on(model), label="find_non_finite")


class _Checks:
    def __init__(self, moment: Moment) -> None:
        self._iteration = moment.iteration
        self._readers: dict[int, str] = {}
        """For each tensor, the innermost module that took it, whose backward gives its gradient."""
        self._watched: list[Tensor] = []
        self._hooks = ExitStack()

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        with self._hooks as hooks:
            for path, module in state_dicts.bare_modules(model):
                kind = type(module).__name__
                name = f"the module {path!r} ({kind})" if path else f"the model ({kind})"
                before, after = partial(self._before, name), partial(self._after, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
                for key, parameter in module.named_parameters(recurse=False):
                    if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                        self._watch(parameter, f"The gradient of {key} in {name}")
            yield
        self._watched.clear()

    def _before(self, name: str, module: nn.Module, *inputs: object) -> None:
        for index, tensor in enumerate(_floats_in(inputs)):
            # After the first input, minus infinity is a mask's way to leave something out.
            self._check(tensor.clamp(min=0) if index else tensor, f"The input of {name}")
            self._readers[id(tensor)] = name
            self._watch(tensor, "")

    def _after(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        for tensor in _floats_in(output):
            if not _is_finite(tensor):
                for key, parameter in module.named_parameters(recurse=False):
                    earlier = f"when=fl.at({self._iteration - 1})"
                    hint = f"An earlier update made it so; look there with {earlier}."
                    self._check(parameter, f"The {key} of {name}", hint)
                self._check(tensor, f"The output of {name}")
            self._watch(tensor, f"The gradient of the output of {name}")

    def _watch(self, tensor: Tensor, what: str) -> None:
        def check(gradient: Tensor) -> None:
            reader = self._readers.get(id(tensor))
            self._check(gradient, f"The gradient that {reader} passes back" if reader else what)

        if tensor.requires_grad:
            self._watched.append(tensor)  # This keeps its id from being used again.
            self._hooks.enter_context(tensor.register_hook(check))  # type: ignore[no-untyped-call]  # torch has none

    def _check(self, tensor: Tensor, what: str, hint: str = "") -> None:
        if not _is_finite(tensor):
            hint = hint or (
                "Check the batch. Otherwise look there for a division by zero, an overflow, or a "
                "log or root of zero."
            )
            raise FloatingPointError(f"{what} is not finite in iteration {self._iteration}. {hint}")


def _floats_in(value: object) -> list[Tensor]:
    tensors = [each for each in walk(value) if isinstance(each, Tensor)]
    return [each for each in tensors if each.is_floating_point() and each.layout == torch.strided]


def _is_finite(tensor: Tensor) -> bool:
    own = ranks.local_part(tensor.detach())
    return bool((own.coalesce().values() if own.is_sparse else own).isfinite().all())
