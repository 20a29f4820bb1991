"""Running another loop for measurement, without disturbing the training."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import nn

from fnloop import _arguments as arguments
from fnloop._interpreter.loop import Loop
from fnloop._language.commands import Publish
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._shipped.cells import Cell
from fnloop._support import sources
from fnloop._support.randomness import kept_random_state

B = TypeVar("B")
O = TypeVar("O")

_BETWEEN_EPOCHS = {Events.STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED}
_EXAMPLE = 'fl.evaluate("val", fl.Loop(forward).using(scores), val_loader, model=model)'


def evaluate(
    name: str,
    loop: Loop[B, O],
    data: Iterable[B],
    *,
    model: nn.Module | Iterable[nn.Module],
    when: Trigger[Moment] = Events.EPOCH_COMPLETED | Events.COMPLETED,
) -> Plan[object, object]:
    """Run `loop` once over `data`, and publish its metrics and results as `name/...`.

    It runs under the guard of `eval_mode`, and at most once for one iteration of the outer loop.
    """
    arguments.text(name, "An evaluation's name", _EXAMPLE)
    arguments.instance(loop, Loop, "The second argument of evaluate()", "a Loop", _EXAMPLE)
    models = _modules([model] if isinstance(model, nn.Module) else model)
    _require_rereadable(data)

    def prepare(moment: Moment) -> AbstractContextManager[Cell[int]]:
        loop.check()
        if not _BETWEEN_EPOCHS.issuperset(when.events):
            _refuse_disturbing(name, data, moment.data)
        return nullcontext(Cell(-1))  # The iteration of the latest evaluation.

    held = scope(prepare, name=name)

    def run(moment: Moment) -> Publish | None:
        latest = moment.resource(held)
        if latest.value == moment.iteration:
            return None
        latest.value = moment.iteration
        with _evaluating(models, sources.generators_of(data)):
            result = loop.run(data, parent=moment)
        values = {**result.metrics, **result.results}
        return Publish({f"{name}/{key}": value for key, value in values.items()})

    def declared() -> list[str]:
        return [f"{name}/{key}" for key in (*loop.plan.publishes, *loop.attached.publishes)]

    handler = arguments.labelled(f"evaluate {name}", run)
    return plan(held, on(when, handler, stage=Stage.MEASURE, publishes=declared))


def eval_mode(*models: nn.Module) -> Plan[object, object]:
    """For a whole run: no gradients, and the models in eval mode.

    Afterwards each submodule's mode and the random state are as before.
    """
    checked = _modules(models)
    return scope(
        arguments.labelled(
            "eval_mode", lambda moment: _evaluating(checked, sources.generators_of(moment.data))
        )
    )


@contextmanager
def _evaluating(models: Sequence[nn.Module], generators: list[torch.Generator]) -> Iterator[None]:
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.eval()
        # Not inference_mode: tensors that a model caches under it break a later backward pass.
        with torch.no_grad(), kept_random_state(generators):
            yield
    finally:
        # Parents come first. train() is called, not the flag set, as modules may override it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            module.training = training


def _modules(models: object) -> tuple[nn.Module, ...]:
    found = tuple(models) if isinstance(models, Iterable) else (models,)
    for model in found:
        arguments.instance(model, nn.Module, "A model", "a torch.nn.Module", "model=[net, critic]")
    return found


def _require_rereadable(data: object) -> None:
    sources.require_iterable(data, _EXAMPLE)
    if sources.length_of(data) == 0:
        raise sources.no_batches()
    if sources.is_one_shot(data):
        raise ValueError(
            f"The evaluation data is a {type(data).__name__}, which can be read only once. "
            "Pass data that can be read again, such as list(data) or a DataLoader."
        )


def _refuse_disturbing(name: str, data: object, training_data: object) -> None:
    in_training = {id(piece) for piece in sources.pieces(training_data)}
    for piece in sources.pieces(data):
        if id(piece) in in_training and getattr(piece, "persistent_workers", False):
            raise ValueError(
                f"The evaluation {name!r} reads the training loader in mid-epoch, which would "
                "restart its persistent workers' pass. Give it a loader of its own: "
                "DataLoader(train_loader.dataset, batch_size=...)."
            )
