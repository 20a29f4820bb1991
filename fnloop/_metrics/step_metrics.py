"""What a `train_step` knows and its output does not show."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fnloop._language.events import Events
from fnloop._language.moments import Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import fold, scope
from fnloop._state.traversal import reached
from fnloop._torch.outputs import Amount, amount
from fnloop._training.train_step import TrainStep


def step_metrics() -> Plan[object, object]:
    """Publish `grad_norm`, `skipped_updates` and, where they apply, `loss_scale` and `micro_batch`.

    The norm is the latest one, before clipping. The count is over the whole run, of the updates
    that `skip_non_finite` or the scaler skipped. The loop's step must be a `train_step`, or call
    just one.

    Raises:
        TypeError: In the run, unless the step has exactly one `train_step`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> [*fl.Loop(step).run([torch.ones(4, 2)], fl.step_metrics()).metrics]
        ['grad_norm', 'skipped_updates']
    """
    held = scope(_watching, label="step_metrics")

    def norm(earlier: Amount | None, moment: Moment) -> Amount | None:
        latest = moment.resource(held).update.norm
        return earlier if latest is None else amount(latest, "grad_norm")

    def count(earlier: int, moment: Moment) -> int:
        update = moment.resource(held).update
        skipped, update.was_skipped = update.was_skipped, False
        return earlier + skipped

    def scale(earlier: Amount | None, moment: Moment) -> Amount | None:
        scaler = moment.resource(held).update.scaler
        return scaler.get_scale() if scaler and scaler.is_enabled() else None

    def micro_batch(earlier: Amount | None, moment: Moment) -> Amount | None:
        return moment.resource(held).micro_batch_size

    when, stage = Events.ITERATION_COMPLETED, Stage.MEASURE
    return plan(
        held,
        fold("grad_norm", when, None, norm, stage=stage, publish=_if_known),
        fold("skipped_updates", when, 0, count, stage=stage, publish=float),
        fold("loss_scale", when, None, scale, stage=stage, publish=_if_known),
        fold("micro_batch", when, None, micro_batch, stage=stage, publish=_if_known),
    )


def _if_known(value: Amount | None) -> object:
    return {} if value is None else value  # An empty dict publishes nothing.


@contextmanager
def _watching(moment: Moment) -> Iterator[TrainStep[Any, Any]]:
    steps = reached(TrainStep, moment.step)
    if len(steps) != 1:
        raise TypeError(
            f"step_metrics() needs a step with one fl.train_step, but this has {len(steps)}. In a "
            "step of your own, return the norm that clip_grad_norm_ gives, and use fl.smoothed."
        )
    update = steps[0].update
    update.watchers, update.norm, update.was_skipped = update.watchers + 1, None, False
    try:
        yield steps[0]
    finally:
        update.watchers -= 1
