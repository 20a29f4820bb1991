"""The guard under which measuring a model cannot change its training."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from fnloop._data.generators import generators_of
from fnloop._distributed import ddp
from fnloop._torch import ranks
from fnloop._torch.models import Model, module_of
from fnloop._torch.randomness import GlobalsWatch, kept_random_state


def modules_of(models: Model | Iterable[Model]) -> tuple[nn.Module, ...]:
    several = isinstance(models, Iterable) and not isinstance(models, nn.Module)
    found = [*models] if several and isinstance(models, Iterable) else [models]
    return tuple(module_of(each, "A model", "model=[net, critic]") for each in found)


@contextmanager
def evaluating(
    models: Sequence[nn.Module],
    data: object,
    wrapped: Sequence[nn.Module],
    watch: GlobalsWatch | None = None,
) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.eval()
        # inference_mode is avoided: tensors cached under it break a later backward pass.
        with (
            torch.no_grad(),
            kept_random_state(generators_of(data), watch),
            ddp.without_buffer_sync([*models, *wrapped], together=ranks.world()[1] > 1),
        ):
            yield
    finally:
        # Parents come first. train() is called, not the flag set, as modules may override it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            if module.training != training:
                module.training = training
