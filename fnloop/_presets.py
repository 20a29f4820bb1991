"""The one-call trainer: a short composition of public pieces, to copy and change."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Generic, Protocol, Self, TypeVar

from torch import nn
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop import probes, sinks
from fnloop._arguments import Mode
from fnloop._checkpoint.plans import checkpoint, keep_best
from fnloop._distributed.evaluating import modules_of
from fnloop._language.events import Events
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._language.ranking import mode_by_name
from fnloop._logging.log import log
from fnloop._loop import Loop
from fnloop._metrics.evaluation import evaluate
from fnloop._state.traversal import trainers_in
from fnloop._tables import Table
from fnloop._torch.models import Model
from fnloop._torch.ranks import DataParallel
from fnloop._training.progress import progress
from fnloop._training.train_step import TrainStep
from fnloop.sinks._numbered_tensorboard import TensorBoard

B = TypeVar("B")
O = TypeVar("O")
E = TypeVar("E")
R = TypeVar("R")
B_contra = TypeVar("B_contra", contravariant=True)
O_co = TypeVar("O_co", covariant=True)

_NOTHING: Plan[object, object] = plan()
_EXAMPLE = 'fl.trainer(step, forward, {"val": loader}, model=model, optimizer=optimizer)'


class Step(Protocol[B_contra, O_co]):
    """Not a `Callable`, which mypy looks at only after the plans have made the batch `object`."""

    def __call__(self, batch: B_contra, /) -> O_co: ...


def trainer(
    train_step: Step[B, O],
    eval_step: Step[E, R],
    loaders: Mapping[str, Iterable[E]],
    *,
    model: Model | Iterable[Model],
    optimizer: Optimizer | Mapping[str, Optimizer],
    metrics: Plan[B, O] = _NOTHING,
    eval_metrics: Plan[E, R] | Mapping[str, Plan[E, R]] | None = None,
    size: Callable[[B], int] | None = None,
    eval_size: Callable[[E], int] | None = None,
    bar: Plan[B, O] | Sequence[str] = (),
    to: sinks.Sink | Iterable[sinks.Sink] | None = None,
    data_parallel: DataParallel | None = None,
    folder: str | os.PathLike[str] | None = None,
    best: str | tuple[str, Mode] | None = None,
) -> Trainer[B, O, E, R]:
    """A loop with bars, evaluation after each epoch, a table of metrics, and logging.

    Args:
        train_step: Makes one update.
        eval_step: The forward function.
        loaders: The evaluation data, by name.
        model: One or several, to put in eval mode for the evaluations.
        optimizer: One, or several by name. The rates are logged as `train/<name>/lr/group_0`.
        metrics: For training. They are logged on each iteration, as `train/...`.
        eval_metrics: For all the loaders, or for each by name. They are logged as `<loader>/...`.
        size: Counts a training batch, as in `Loop`.
        eval_size: Counts an evaluation's batch. The default is that of `train_step(size=)`.
        bar: The names of the training metrics to show on the bar, or a plan of further ones.
        to: One sink or several. The default is TensorBoard, in `tb/run-1`, `tb/run-2` and so on.
        data_parallel: As for `Loop`.
        folder: The default log, the checkpoints and the best file go there, and the run resumes.
        best: The metric of the best file, such as `"val/f1"` or `("val/score", "max")`. The default
            is the first loader's first metric whose name says which way is better.

    Returns:
        A `Trainer`, which is a `Loop`.

    Raises:
        TypeError: The two steps are swapped, or there are loaders but no `eval_metrics`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> data, loss = [torch.ones(4, 2)], fl.mean("loss", lambda out: out)
        >>> options = {"model": model, "optimizer": optimizer, "eval_metrics": loss}
        >>> result = fl.trainer(step, model, {"val": data}, **options).run(data)
        ===... Epoch 1/1 ...
        loss ...
    """
    optimizers = _optimizers_by_prefix(optimizer)
    _check_steps(train_step, eval_step, model, optimizers.values())
    scores = _scores_by_loader(loaders, eval_metrics)
    models = modules_of(model)
    if to is None and folder is not None:
        to = sinks.TensorBoard(folder)
    to = TensorBoard("tb") if to is None else [*to] if isinstance(to, Iterator) else to
    shown = bar.publishes if isinstance(bar, Plan) else arguments.texts(bar, "bar", 'bar=["loss"]')
    eval_size = eval_size or getattr(train_step, "size_of", None)

    evaluators = {
        name: Loop(eval_step, size=eval_size, data_parallel=data_parallel).using(
            scores[name], progress(label=name)
        )
        for name in loaders
    }
    parts: list[Plan[B, O]] = [
        metrics,
        bar if isinstance(bar, Plan) else plan(),
        on(Events.EPOCH_STARTED, _banner, stage=Stage.REPORT),
        log(Events.ITERATION_COMPLETED, to, probes.metrics(exclude=loaders), prefix="train"),
    ]
    for prefix, each in optimizers.items():
        parts.append(log(Events.ITERATION_STARTED, to, probes.optimizer(each), prefix=prefix))
    for name, evaluator in evaluators.items():
        parts.append(evaluate(name, evaluator, loaders[name], model=models))
        parts.append(log(Events.COMPLETED, to, probes.metrics(name)))  # Each value, as it comes.
    parts += [progress(*shown, label="train"), _table_of_metrics([*loaders])]
    if folder is not None:
        names = [f"{name}/{each}" for name in loaders for each in scores[name].publishes]
        if chosen := _best(best, names):
            parts.append(keep_best(folder, metric=chosen[0], mode=chosen[1]))
        parts.append(checkpoint(folder, resume=True))
    elif best is not None:
        raise TypeError('The best file needs a place. Pass folder="runs/a" too.')
    return Trainer(train_step, size, evaluators, data_parallel).using(*parts)


class Trainer(Loop[B, O], Generic[B, O, E, R]):
    """An ordinary `Loop` that also names its evaluators. Build one with `trainer`."""

    evaluators: Mapping[str, Loop[E, R]]
    """The loop of each loader, to attach more to."""

    def __init__(
        self,
        step: Callable[[B], O],
        size: Callable[[B], int] | None,
        evaluators: Mapping[str, Loop[E, R]],
        data_parallel: DataParallel | None = None,
    ) -> None:
        Loop.__init__(self, step, size=size, data_parallel=data_parallel)
        object.__setattr__(self, "evaluators", MappingProxyType(evaluators))

    def using(self, *plans: Plan[B, O]) -> Self:
        """A new loop with these plans added, and the same evaluators."""
        loop = super().using(*plans)
        object.__setattr__(loop, "evaluators", self.evaluators)
        return loop


def _best(best: str | tuple[str, Mode] | None, names: Sequence[str]) -> tuple[str, Mode] | None:
    if isinstance(best, tuple):
        return best
    candidates = names if best is None else [best]
    found = next(((name, mode) for name in candidates if (mode := mode_by_name(name))), None)
    if candidates and found is None:
        raise ValueError(
            f"The name {candidates[0]!r} does not say which way is better. Pass "
            f'best=("{candidates[0]}", "max"), or "min".'
        )
    return found


def _say(moment: Moment, text: str) -> None:
    from tqdm.auto import tqdm

    if moment.rank == 0:
        tqdm.write(text)  # Unlike print, this keeps the bars whole.


def _banner(moment: Moment) -> None:
    of = f"/{moment.limits.epochs}" if moment.limits.epochs else ""
    _say(moment, f" Epoch {moment.epoch}{of} ".center(40, "="))


def _table_of_metrics(loaders: list[str]) -> Plan[object, object]:
    printed = scope(lambda moment: nullcontext([moment.iteration]), label="table")

    def table(moment: Moment) -> None:
        latest = moment.resource(printed)
        if moment.event is Events.COMPLETED and latest[0] == moment.iteration:
            return
        latest[0] = moment.iteration
        rows: dict[str, dict[str, str]] = {}
        for name, value in moment.metrics.items():
            column = max((n for n in loaders if name.startswith(f"{n}/")), key=len, default="")
            metric = name.removeprefix(f"{column}/")
            rows.setdefault(metric, {})[column or "train"] = f"{value:#.4g}"
        columns = ["train", *loaders]
        cells = [[metric, *(row.get(c, "") for c in columns)] for metric, row in rows.items()]
        if cells:
            _say(moment, Table(["metric", *columns], cells).as_text())

    when = Events.EPOCH_COMPLETED | Events.COMPLETED
    return plan(printed, on(when, table, stage=Stage.REPORT))


def _scores_by_loader(
    loaders: Mapping[str, object], metrics: Plan[E, R] | Mapping[str, Plan[E, R]] | None
) -> Mapping[str, Plan[E, R]]:
    arguments.instance(loaders, Mapping, "The loaders", "a dict of named ones", _EXAMPLE)
    if "train" in loaders:
        raise ValueError('The name "train" is the training metrics\'. Call that loader "seen".')
    if not isinstance(metrics, Mapping):
        if metrics is None and loaders:
            raise TypeError(
                "There are loaders but no eval_metrics, so nothing would be measured. For example: "
                'eval_metrics=fl.mean("loss", lambda out: out.loss)'
            )
        return dict.fromkeys(loaders, plan() if metrics is None else metrics)
    if metrics.keys() != loaders.keys():
        raise ValueError(
            f"eval_metrics names {[*metrics]}, but the loaders are {[*loaders]}. "
            "Give a plan for each loader, or a single plan for all."
        )
    return metrics


def _optimizers_by_prefix(optimizer: Optimizer | Mapping[str, Optimizer]) -> dict[str, Optimizer]:
    if hasattr(optimizer, "param_groups") and not isinstance(optimizer, Mapping):
        return {"train": optimizer}
    example = 'optimizer={"generator": g, "critic": c}'
    if not (isinstance(optimizer, Mapping) and optimizer):
        raise TypeError(
            f"Expected an optimizer or a dict of named ones, got {arguments.shown(optimizer)}. "
            f"For example: {example}"
        )
    names = arguments.texts(optimizer, "An optimizer's name", example)
    return {f"train/{name}": optimizer[name] for name in names}


def _check_steps(
    train_step: object, eval_step: object, model: object, optimizers: Iterable[Optimizer]
) -> None:
    if isinstance(eval_step, TrainStep):
        raise TypeError(f"The evaluation step trains. The training step comes first: {_EXAMPLE}")
    if train_step is eval_step and not trainers_in(train_step):
        raise TypeError(
            "The training step is the evaluation step, so nothing would train. Make it with "
            "fl.train_step(forward, model, optimizer)."
        )
    if isinstance(train_step, TrainStep) and not {*train_step.update.optimizers} & {*optimizers}:
        raise ValueError(
            "The training step uses another optimizer, so the wrong rates would be logged. "
            "Pass the step's own as optimizer=."
        )
    if not isinstance(model, nn.Module) and not (isinstance(model, Iterable) and model):
        raise TypeError(
            f"model must be a torch.nn.Module or a list of them, got {arguments.shown(model)}. "
            f"For example: {_EXAMPLE}"
        )
