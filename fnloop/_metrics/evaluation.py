"""Running another loop for measurement, without disturbing the training."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from fnloop import _arguments as arguments
from fnloop._data import bases, sources
from fnloop._distributed.evaluating import Evaluation, evaluating, modules_of
from fnloop._distributed.shares import refuse_uneven_shards
from fnloop._language.commands import Publish
from fnloop._language.events import Events, Trigger
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._loop import Loop
from fnloop._state.objects.stateful import is_stateful
from fnloop._torch import ranks
from fnloop._torch.models import Model
from fnloop._torch.randomness import GlobalsWatch
from fnloop._torch.scalars import NonNumber
from fnloop._training.cells import Cell
from fnloop._training.train_step import TrainStep

B = TypeVar("B")
O = TypeVar("O")

_BETWEEN_EPOCHS = {Events.STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED}
_EXAMPLE = 'fl.evaluate("val", fl.Loop(forward).using(scores), val_loader, model=model)'


class _Latest(Cell[int]):
    """The iteration of the latest evaluation, and what makes the next one's guard quick."""

    def __init__(self) -> None:
        super().__init__(-1)
        self.watch = GlobalsWatch()


def evaluate(
    name: str,
    loop: Loop[B, O],
    data: Iterable[B],
    *,
    model: Model | Iterable[Model],
    when: Trigger[Moment] = Events.EPOCH_COMPLETED | Events.COMPLETED,
) -> Plan[object, object]:
    """Run `loop` once over `data`, and publish its metrics and results as `name/...`.

    It runs under the guard of `eval_mode`, and at most once for one iteration of the outer loop.

    Raises:
        TypeError: The loop's step is a `train_step`.
        ValueError: The data is empty, or can be read only once.

    Example:
        >>> scorer = fl.Loop(float).using(fl.mean("loss", abs))
        >>> fl.Loop(abs).run([1], fl.evaluate("val", scorer, [2, 4], model=nn.Identity())).metrics
        {'val/loss': 3.0}
    """
    arguments.text(name, "An evaluation's name", _EXAMPLE)
    arguments.instance(loop, Loop, "The second argument of evaluate()", "a Loop", _EXAMPLE)
    models = modules_of(model)
    _require_rereadable(data)
    if isinstance(loop.step, TrainStep):
        raise TypeError(f"The evaluation's step trains. Give it the forward function: {_EXAMPLE}")

    def prepare(moment: Moment) -> AbstractContextManager[_Latest]:
        loop.check()
        if not _BETWEEN_EPOCHS.issuperset(when.events):
            _refuse_disturbing(name, data, moment.data)
        refuse_uneven_shards(models, data, moment.world_size)
        return nullcontext(_Latest())

    held = scope(prepare, name=name)

    def run(moment: Moment) -> Publish | None:
        latest = moment.resource(held)
        if latest.value == moment.iteration:
            return None
        latest.value = moment.iteration
        with evaluating(models, data, loop.step, loop.plan, watch=latest.watch):
            result = loop.run(data, parent=moment)
        # The numbers in a result are among the metrics already.
        values = {**{k: NonNumber(v) for k, v in result.results.items()}, **result.metrics}
        return Publish({f"{name}/{key}": value for key, value in values.items()})

    def declared() -> list[str]:
        return [f"{name}/{key}" for key in (*loop.plan.publishes, *loop.attached.publishes)]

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
                "DataLoader(train_loader.dataset, batch_size=...)."
            )
