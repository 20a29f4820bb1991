"""Running another loop for measurement, without disturbing the training."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import nn

from fnloop import _arguments as arguments
from fnloop._data import bases, sources
from fnloop._data.seeds import seed_for_evaluations
from fnloop._distributed.evaluating import Evaluation, Guard, evaluating, modules_of
from fnloop._distributed.shares import refuse_uneven_shards
from fnloop._language.commands import Publish
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._loop import Loop
from fnloop._state.objects.stateful import is_stateful
from fnloop._state.traversal import reached
from fnloop._torch import ranks
from fnloop._torch.models import Model
from fnloop._torch.scalars import NonNumber
from fnloop._training.cells import Cell
from fnloop._training.train_step import TrainStep

B = TypeVar("B")
O = TypeVar("O")

_BETWEEN_EPOCHS = {Events.STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED}
_EXAMPLE = 'fl.evaluate("val", forward, val_loader, fl.mean("loss"))'


class _Latest(Cell[int]):
    """The iteration of the latest evaluation, and what makes the next one's guard quick."""

    def __init__(self) -> None:
        super().__init__(-1)
        self.guard, self.seed = Guard(), functools.cache(seed_for_evaluations)


def evaluate(
    name: str,
    loop: Loop[B, O] | Callable[[B], O],
    data: Iterable[B],
    *plans: Plan[B, O],
    batches: int | None = None,
    model: Model | Iterable[Model] = (),
    when: Trigger[Moment] = Events.EPOCH_COMPLETED | Events.COMPLETED,
) -> Plan[object, object]:
    """Run a step once over `data`, and publish its metrics and results as `name/...`.

    Every module that the step reaches is in eval mode, without gradients. Each evaluation draws
    the same random numbers, so that its scores compare, and leaves those of training as they were.

    Args:
        name: The prefix of what it publishes.
        loop: The forward function, or a `Loop` around it.
        data: The batches.
        plans: What to measure.
        batches: The most that each rank takes, to cut a long or endless evaluation.
        model: One or several that the step does not reach by itself.
        when: It runs at most once for one iteration of the outer loop.

    Raises:
        TypeError: The loop's step is a `train_step`.
        ValueError: The data is empty, or can be read only once.

    Example:
        >>> fl.Loop(abs).run([1], fl.evaluate("val", float, [2, 4], fl.mean("loss"))).metrics
        {'val/loss': 3.0}
    """
    arguments.text(name, "An evaluation's name", _EXAMPLE)
    if not isinstance(loop, Loop):
        arguments.function(loop, "The second argument of evaluate()", ("batch",), _EXAMPLE)
        if not plans:
            raise TypeError(f"The evaluation {name!r} measures nothing. For example: {_EXAMPLE}")
        loop = Loop(loop)
    if batches is not None:
        batches = arguments.whole(batches, "batches", "batches=100")
    return _evaluation(name, loop, data, plan(*plans), batches, modules_of(model), when)


def _evaluation(
    name: str,
    loop: Loop[B, O],
    data: Iterable[B],
    extra: Plan[B, O],
    batches: int | None,
    given: Sequence[nn.Module],
    when: Trigger[Moment],
) -> Plan[object, object]:
    _require_rereadable(data)
    if isinstance(loop.step, TrainStep):
        raise TypeError(f"The evaluation's step trains. Give it the forward function: {_EXAMPLE}")

    def prepare(moment: Moment) -> AbstractContextManager[_Latest]:
        loop.check(extra)
        if not _BETWEEN_EPOCHS.issuperset(when.events):
            _refuse_disturbing(name, data, moment.data)
        if moment.world_size > 1:
            models = [*given, *reached(nn.Module, loop.step)]
            refuse_uneven_shards(models, data, moment.world_size, batches)
        return nullcontext(_Latest())

    held = scope(prepare, name=name)

    def run(moment: Moment) -> Publish | None:
        latest = moment.resource(held)
        if latest.value == moment.iteration:
            return None
        latest.value = moment.iteration
        roots = (loop.step, loop.plan, extra)
        with evaluating(given, data, *roots, guard=latest.guard, seed=latest.seed()):
            result = loop.run(data, extra, epochs=1, iterations=batches, parent=moment)
        # The numbers in a result are among the metrics already.
        values = {**{k: NonNumber(v) for k, v in result.results.items()}, **result.metrics}
        return Publish({f"{name}/{key}": value for key, value in values.items()})

    def declared() -> list[str]:
        keys = (*loop.plan.publishes, *loop.attached.publishes, *extra.publishes)
        return [f"{name}/{key}" for key in keys]

    label = f"evaluate {name}"
    parts = plan(
        held, on(when, Evaluation(run), label=label, stage=Stage.MEASURE, publishes=declared)
    )
    if not any(map(_has_one_place, sources.pieces(data))):
        return parts

    def check_cut_epochs(moment: Moment) -> None:
        # Then an epoch ends in the middle of a pass.
        if moment.epoch_length != sources.length_of(moment.data):
            _refuse_disturbing(name, data, moment.data)

    return plan(parts, on(Events.EPOCH_STARTED, check_cut_epochs, label=f"check {name}"))


def eval_mode(*models: Model) -> Plan[object, object]:
    """For a whole run: no gradients, and these models and all that the step reaches in eval mode.

    Afterwards each submodule's mode and the random state are as before.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> result = fl.Loop(lambda batch: print(model.training)).run([1], fl.eval_mode(model))
        False
    """
    checked = modules_of(models)

    def opened(moment: Moment) -> AbstractContextManager[None]:
        refuse_uneven_shards(checked, moment.data, moment.world_size)
        return evaluating(checked, moment.data, moment.step)

    return scope(opened, label="eval_mode")


def _require_rereadable(data: object) -> None:
    sources.require_iterable(data, _EXAMPLE)
    if ranks.world()[1] == 1 and sources.length_of(data) == 0:
        raise sources.no_batches()
    if sources.is_one_shot(data):
        raise ValueError(
            f"The evaluation data is a {type(data).__name__}, which can be read only once. "
            "Pass data that can be read again, such as list(data) or a DataLoader."
        )


def _has_one_place(piece: object) -> bool:
    own_state = is_stateful(piece) and not isinstance(piece, bases.Seekable)
    return own_state or bool(getattr(piece, "persistent_workers", False))


def _refuse_disturbing(name: str, data: object, training_data: object) -> None:
    in_training = {id(piece) for piece in sources.pieces(training_data)}
    for piece in sources.pieces(data):
        if id(piece) in in_training and _has_one_place(piece):
            raise ValueError(
                f"The evaluation {name!r} reads the training loader in mid-epoch, which would "
                "lose its position in the pass. Give it a loader of its own: "
                "DataLoader(train_loader.dataset, batch_size=...). A stream that has a state must "
                "be another object too."
            )
