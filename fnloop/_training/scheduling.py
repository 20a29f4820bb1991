"""Changing the learning rate, or any other value, as the run goes on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fnloop import _arguments as arguments
from fnloop._language.clock import Clock
from fnloop._language.events import Events, Trigger, published
from fnloop._language.moments import Moment, Published
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import fold, on, scope
from fnloop._state.objects.wrapped import inner_scheduler
from fnloop._state.traversal import reached
from fnloop._training.cells import Cell, cell
from fnloop._training.train_step import TrainStep


def schedule(
    scheduler: LRScheduler,
    when: Trigger[Moment],
    metric: str | None = None,
    *,
    name: str | None = None,
) -> Plan[object, object]:
    """Step a torch scheduler whenever the trigger fires.

    Args:
        scheduler: Any of torch's.
        when: For a step with each update, `train_step(scheduler=)` also heeds skipped ones.
        metric: For `ReduceLROnPlateau`. It steps after the event's evaluations, and only if the
            metric has a new final value.
        name: Tells two schedules on the same metric apart.

    Raises:
        TypeError: `ReduceLROnPlateau` has no metric, or another scheduler has one.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        >>> each_epoch = fl.schedule(halving, Events.EPOCH_COMPLETED)
        >>> result = fl.Loop(step).run([torch.ones(4, 2)], each_epoch, epochs=2)
        >>> halving.get_last_lr()
        [0.025]
    """
    example = 'fl.schedule(scheduler, Events.EPOCH_COMPLETED, metric="val/loss")'
    # Accelerate's wrapper would step once for each rank, which suits only a step with each update.
    scheduler = inner_scheduler(scheduler)
    arguments.instance(scheduler, LRScheduler, "The first argument", "a torch scheduler", example)
    kind = type(scheduler).__name__
    if not isinstance(scheduler, ReduceLROnPlateau):
        if metric is not None:
            raise TypeError(f"{kind} takes no metric. Drop metric=, or use ReduceLROnPlateau.")
        return plan(
            scope(lambda moment: _refuse_twice(scheduler, moment), label=f"check {kind}"),
            on(
                when,
                lambda moment: scheduler.step(),
                name=name,
                label=f"schedule {kind}",
                stage=Stage.UPDATE,
                commands=False,
                updates=[scheduler],
            ),
        )
    if metric is None:
        raise TypeError(f"{kind} needs the name of the metric to watch. For example: {example}")
    label = name or f"schedule {metric}"
    unused: Resource[Cell[float | None], object] = cell(label, None)

    def keep(moment: Published) -> None:
        moment.resource(unused).value = moment.value

    def use(moment: Moment) -> None:
        latest = moment.resource(unused)
        # A value of each rank's own would give the replicas different rates.
        values, latest.value = moment.gather(latest.value), None
        if values[0] is not None:
            scheduler.step(values[0])

    return plan(
        unused,
        on(published(metric), keep, label=label, stage=Stage.UPDATE),
        on(when, use, label=label, updates=[scheduler]),
    )


def _refuse_twice(scheduler: LRScheduler, moment: Moment) -> AbstractContextManager[None]:
    steps = reached(TrainStep, moment.step)
    if any(scheduler in map(inner_scheduler, step.update.schedulers) for step in steps):
        raise ValueError(
            f"The {type(scheduler).__name__} would be stepped twice, by train_step(scheduler=) "
            "and by fl.schedule. Drop one of the two."
        )
    return nullcontext()


def schedule_value(
    name: str,
    value_at: Callable[[Clock], float],
    apply: Callable[[float], object],
    *,
    when: Trigger[Moment] = Events.ITERATION_STARTED,
) -> Plan[object, object]:
    """Call `apply(value_at(clock))` whenever the trigger fires, and publish the value as a metric.

    A resumed run applies the latest value again before it goes on.

    Example:
        >>> ramp = fl.schedule_value("kl", lambda clock: clock.iteration / 4, print)
        >>> result = fl.Loop(abs).run([1, 2], ramp)
        0.25
        0.5
    """
    example = 'fl.schedule_value("kl", lambda clock: min(clock.iteration / 1000, 1), weight.fill_)'
    arguments.function(value_at, "The second argument", ("clock",), example)
    arguments.function(apply, "The third argument", ("value",), example)

    def change(previous: float | None, moment: Moment) -> float | None:
        value = value_at(moment.clock)
        apply(value)
        return value

    latest = fold(name, when, None, change, stage=Stage.UPDATE, publish=lambda value: value)

    def reapply(moment: Moment) -> AbstractContextManager[None]:
        if (value := moment.state(latest)) is not None:
            apply(value)
        return nullcontext()

    return plan(latest, scope(reapply, label=name))
