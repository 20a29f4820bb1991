"""The learning-rate finder: a trial run that leaves no trace."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Final, TypeAlias, TypeVar, overload

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fnloop import _arguments as arguments
from fnloop._data import sources
from fnloop._language.commands import Publish, Stop
from fnloop._language.events import Events
from fnloop._language.groups import Group
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage
from fnloop._language.primitives import alone, fold, on, scope
from fnloop._loop import Loop
from fnloop._state.baseline import kept
from fnloop._state.objects.stateful import Stateful, require_stateful
from fnloop._state.traversal import trainers_in
from fnloop._torch.models import Model, module_of
from fnloop._torch.outputs import Amount, WithLoss, amount, loss_of
from fnloop._torch.randomness import kept_random_state
from fnloop._training.step_checks import require_optimizer
from fnloop._training.sweep import Sweep, rate_setter

B = TypeVar("B")
O = TypeVar("O")
L = TypeVar("L", bound=WithLoss)

_DECAY: Final = 0.9
_DIVERGED: Final = 3.0
"""How far the smoothed loss may rise above its lowest, in units of the first loss."""
_EXAMPLE: Final = "fl.lr_finder(model, optimizer, start=1e-7, end=10, steps=100)"

_Curve: TypeAlias = tuple[float, float, float, float]
"""The first loss; the biased running average; the smoothed loss; the lowest of those."""


# fmt: off
@overload
def lr_finder(
    model: Model, optimizer: Optimizer, *,
    start: float = ..., end: float = ..., steps: int = ..., restore: Iterable[Stateful] = ...,
) -> Plan[object, WithLoss]: ...
@overload
def lr_finder(
    model: Model, optimizer: Optimizer, *, loss: Callable[[O], Amount],
    start: float = ..., end: float = ..., steps: int = ..., restore: Iterable[Stateful] = ...,
) -> Plan[object, O]: ...
# fmt: on
def lr_finder(
    model: Model,
    optimizer: Optimizer,
    *,
    loss: Callable[[Any], Amount] = loss_of,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    restore: Iterable[Stateful] = (),
) -> Plan[object, Any]:
    """A plan that raises the learning rate step by step, and stops when the loss diverges.

    Attach it for one run with `until_stopped=True`, and read the result with `Sweep.of`. It runs
    `alone`, so no checkpoint or sink is touched. However the run ends, all that the step and
    the data can reach, and the random state, are put back bit for bit.

    Args:
        model: What is trained.
        optimizer: Its first group gets the swept rate. The others keep their ratio to that.
        loss: Picks the loss from the step's output. The default is its `loss`.
        start: The first rate.
        end: The last rate. They grow geometrically.
        steps: How many rates to try.
        restore: Objects that the step changes but cannot be seen to reach.

    Returns:
        A plan. `Sweep.of(result)` gives what it found.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> finder = fl.lr_finder(model, optimizer, end=10)
        >>> result = fl.Loop(step).run([torch.ones(4, 2)], finder, until_stopped=True)
        >>> 1e-7 < fl.Sweep.of(result).suggestion < 10
        True
    """
    model = module_of(model, "The model", _EXAMPLE)
    require_optimizer(optimizer, model, _EXAMPLE)
    arguments.function(loss, "loss", ("output",), "loss=lambda out: out.loss")
    start = arguments.real(start, "start", _EXAMPLE, above=0)
    end = arguments.real(end, "end", _EXAMPLE, above=start)
    steps = arguments.whole(steps, "steps", _EXAMPLE, least=2)
    others = [require_stateful(each, "Each object in restore") for each in restore]

    began = scope(lambda moment: nullcontext(moment.iteration), label="lr_finder")

    def tried(moment: Moment) -> int:
        return moment.iteration - int(moment.resource(began))

    def rate_at(moment: Moment) -> float:
        return start * math.pow(end / start, (tried(moment) - 1) / (steps - 1))

    trial = scope(lambda moment: _trial(model, optimizer, others, moment), label="lr_finder")

    def smooth(curve: _Curve, moment: AfterStep[object, Any]) -> _Curve:
        first, average, _, lowest = curve
        own = float(amount(loss(moment.output), "lr_finder()"))
        value = sum(moment.gather(own)) / moment.world_size
        average = _DECAY * average + (1 - _DECAY) * value
        smoothed = average / (1 - _DECAY ** tried(moment))
        return value if tried(moment) == 1 else first, average, smoothed, min(lowest, smoothed)

    flat: _Curve = (0.0, 0.0, 0.0, math.inf)
    losses = fold("lr_finder curve", Events.ITERATION_COMPLETED, flat, smooth)

    def judge(moment: Moment) -> tuple[Publish] | tuple[Publish, Stop]:
        first, _, smoothed, lowest = moment.state(losses)
        point = Publish({"lr_finder": {"rate": rate_at(moment), "loss": smoothed}})
        # This is true for NaN too.
        if not smoothed <= lowest + _DIVERGED * max(abs(first), abs(lowest)):
            return point, Stop(f"the loss diverged at a rate of {rate_at(moment):.3g}")
        return (point, Stop("the sweep is complete")) if tried(moment) >= steps else (point,)

    def set_rate(moment: Moment) -> None:
        moment.resource(trial)(rate_at(moment))

    return alone(
        began,
        trial,
        on(Events.ITERATION_STARTED, set_rate, label="lr_finder", stage=Stage.UPDATE),
        losses,
        on(Events.ITERATION_COMPLETED, judge, name="lr_finder", publishes="lr_finder"),
    )


# fmt: off
@overload
def find_lr(
    loop: Loop[B, L], data: Iterable[B | Group[B]], model: Model, optimizer: Optimizer, *,
    start: float = ..., end: float = ..., steps: int = ..., restore: Iterable[Stateful] = ...,
) -> Sweep: ...
@overload
def find_lr(
    loop: Loop[B, O], data: Iterable[B | Group[B]], model: Model, optimizer: Optimizer, *,
    loss: Callable[[O], Amount],
    start: float = ..., end: float = ..., steps: int = ..., restore: Iterable[Stateful] = ...,
) -> Sweep: ...
# fmt: on
def find_lr(
    loop: Loop[B, O],
    data: Iterable[B | Group[B]],
    model: Model,
    optimizer: Optimizer,
    *,
    loss: Callable[[O], Amount] = loss_of,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    restore: Iterable[Stateful] = (),
) -> Sweep:
    """Run `lr_finder` on the loop's step, over as many epochs of the data as it needs.

    Returns:
        A `Sweep`, with the `suggestion` and a `plot`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> sweep = fl.find_lr(fl.Loop(step), [torch.ones(4, 2)], model, optimizer, end=10)
        >>> 1e-7 < sweep.suggestion < 10
        True
    """
    example = "fl.find_lr(trainer, loader, model, optimizer)"
    arguments.instance(loop, Loop, "The first argument of find_lr()", "a Loop", example)
    finder = lr_finder(
        model, optimizer, loss=loss, start=start, end=end, steps=steps, restore=restore
    )
    return Sweep.of(loop.run(data, finder, iterations=steps))


@contextmanager
def _trial(
    model: nn.Module, optimizer: Optimizer, others: list[Stateful], moment: Moment
) -> Iterator[Callable[[float], None]]:
    """Undoes all training on exit. Its value sets the rate."""
    found = trainers_in(moment.step)
    used = [each for each in found if isinstance(each, Optimizer)]
    if used and optimizer not in used:
        raise ValueError("The step uses another optimizer than the finder's. Pass the step's own.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers. Call it on one batch before the finder.")
    schedulers = [(s, copy.deepcopy(s.state_dict())) for s in found if isinstance(s, LRScheduler)]
    set_rates = rate_setter(optimizer)
    had_workers = sources.has_live_workers(moment.data)

    def set_rate(rate: float) -> None:
        # Schedulers are rewound, as some refuse to step past their end.
        for scheduler, state in schedulers:
            scheduler.load_state_dict(copy.deepcopy(state))
        set_rates(rate)

    roots = (model, optimizer, moment.step, *others)
    with kept_random_state(), kept(*roots, data=moment.data) as lost:
        try:
            yield set_rate
        finally:
            if not had_workers:  # Starting them draws random numbers, in the real run too.
                sources.drop_workers(moment.data)
    if lost:
        arguments.warn(
            f"The finder's steps have changed {lost[0]}, which is too large to be put back. Unless "
            "it is a cache, make it anew before the real run."
        )
