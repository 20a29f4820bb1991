"""Metrics that are objects with `update`, `compute` and `reset`, such as torchmetrics'."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Final, Literal, Protocol, TypeAlias, TypeVar, overload

import torch
from torch import Tensor, nn

from fnloop import _arguments as arguments
from fnloop._data.group_outputs import Measuring, selected
from fnloop._language.commands import Publish
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import on, scope
from fnloop._metrics import metric_states
from fnloop._metrics.functions import of_all_items
from fnloop._metrics.ignite_metrics import Feeder
from fnloop._state.objects import metric_attributes
from fnloop._state.objects.stateful import SHARES, Updater
from fnloop._torch import compat
from fnloop._torch.digests import digest
from fnloop._torch.nested import map_tensors, tensors_in
from fnloop._torch.outputs import field_of, selector
from fnloop._training.forward import Supervised

B = TypeVar("B")
O = TypeVar("O")

_FED: Final = object()
"""Stands for inputs that the metric has had already."""


class MetricObject(Protocol):
    @property
    def update(self) -> Callable[..., object]: ...
    def compute(self) -> object: ...
    def reset(self) -> object: ...


_Metric: TypeAlias = MetricObject | Callable[..., object]


@overload
def metric(name: str, prototype: MetricObject) -> Plan[object, Supervised]: ...
@overload
def metric(
    name: str, prototype: _Metric, fn: Callable[[O], tuple[object, ...]]
) -> Plan[object, O]: ...
@overload
def metric(
    name: str,
    prototype: _Metric,
    fn: Callable[[B, O], tuple[object, ...]],
    *,
    with_batch: Literal[True],
) -> Plan[B, O]: ...
def metric(
    name: str, prototype: Any, fn: Callable[..., object] | None = None, *, with_batch: bool = False
) -> Plan[Any, Any]:
    """Publish a metric object's or function's value when the epoch ends. It has no running value.

    Args:
        name: The name under which the value is published.
        prototype: An object with `update`, `compute` and `reset`, such as torchmetrics'. Each run
            works on a fresh copy, on the device of its inputs. Or a plain function, such as
            scikit-learn's, which gets the whole epoch's items joined, in the data's order.
        fn: Gives the tuple of arguments from the output. For an object, the default is the
            `prediction` and `target` of `Supervised`.
        with_batch: Call `fn(batch, output)`.

    Raises:
        TypeError: The prototype is neither, or is a function and there is no `fn`.

    Example:
        >>> from torchmetrics import MaxMetric
        >>> fl.Loop(float).run([1, 3], fl.metric("most", MaxMetric(), lambda out: (out,))).metrics
        {'most': 3.0}
    """
    example = 'fl.metric("f1", MulticlassF1Score(10), lambda out: (out.prediction, out.target))'
    select = selector(name, _prediction_and_target if fn is None else fn, with_batch, example)
    methods = [callable(getattr(prototype, each, None)) for each in ("update", "compute", "reset")]
    if callable(prototype) and not (isinstance(prototype, type) or any(methods)):
        if fn is None:
            raise TypeError(
                f"Functions differ in the order of their arguments, so give {name!r} its own. For "
                'example: fl.metric("f1", f1_score, '
                "lambda out: (out.target, out.prediction.argmax(1)))"
            )
        return of_all_items(name, prototype, select)
    if isinstance(prototype, type) or not all(methods):
        raise TypeError(
            f"The metric {name!r} needs an object with update, compute and reset, or a function, "
            f"got {arguments.shown(prototype)}. For example: {example}"
        )
    held = scope(lambda moment: nullcontext(_Meter(name, prototype)), name=name)

    def measure(moment: Moment) -> Publish | None:
        meter = moment.resource(held)
        if not isinstance(moment, AfterStep):
            return meter.final(moment)
        parts = selected(select, moment)
        meter.settle(is_left_out=not parts)
        for _, inputs in parts:
            if inputs is not _FED:
                meter.update(moment.epoch, inputs)
        return None

    def feed(moment: Moment, inputs: object) -> object:
        meter = moment.resource(held)
        if isinstance(moment.step, Updater) and moment.step.steps_left_out() is not None:
            meter.keep_a_way_back()
        meter.update(moment.epoch, inputs)
        return _FED

    measuring = Measuring(measure, select, feed)
    when = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.COMPLETED
    return plan(
        held, on(when, measuring, label=name, stage=Stage.MEASURE, publishes=name, commands=False)
    )


def _prediction_and_target(output: object) -> tuple[object, object]:
    return field_of("prediction")(output), field_of("target")(output)


class _Meter:
    """One run's copy of a metric object."""

    def __init__(self, name: str, prototype: MetricObject) -> None:
        self._name = name
        self._prototype = prototype
        self._metric = self._fresh()
        attaches = metric_attributes.is_ignites(prototype)
        self._feeder = Feeder(self._metric) if attaches else None
        self._epoch: int | None = None
        self._device: torch.device | None = None
        self._unpublished = False
        self._before_the_step: dict[str, Any] | None = None
        self._settings: metric_attributes.Attributes | None = None
        """The simple attributes after the first reset. They are saved only if they change."""

    def _fresh(self) -> MetricObject:
        metric = copy.deepcopy(self._prototype)
        metric_states.keep_to_itself(metric)
        return metric

    def _reset(self) -> None:
        if self._feeder:
            self._feeder.begin_epoch()
        else:
            self._metric.reset()
        if self._settings is None:
            found = self._attributes().items()
            self._settings = {k: v for k, v in found if type(v) in metric_attributes.SIMPLE}

    def _attributes(self) -> metric_attributes.Attributes:
        own = metric_states.has_own_state(self._metric)
        return metric_attributes.of(self._metric) if own else {}

    def keep_a_way_back(self) -> None:
        """It is fed before the step's end, and the step may yet be left out."""
        self._before_the_step = self._before_the_step or copy.deepcopy(self.state_dict())

    def settle(self, *, is_left_out: bool) -> None:
        before, self._before_the_step = self._before_the_step, None
        if before and is_left_out:
            self._device = None
            self.load_state_dict(before)

    def update(self, epoch: int, inputs: object) -> None:
        if not isinstance(inputs, tuple):
            raise TypeError(
                f"The function of {self._name!r} must return a tuple of the arguments of update(), "
                f"got {arguments.shown(inputs)}. For one, write lambda out: (out.loss,)."
            )
        inputs = map_tensors(Tensor.detach, inputs)
        if compat.uses_cuda_graphs():  # A metric may keep them, and the next step overwrites them.
            inputs = map_tensors(Tensor.clone, inputs)
        # Publishing does not reset it, as an epoch that a limit cut short may be resumed.
        if epoch != self._epoch:
            self._epoch = epoch
            self._reset()
        if (
            self._device is None
            and isinstance(self._metric, nn.Module)
            and (tensors := tensors_in(inputs))
        ):
            self._device = tensors[0].device
            self._metric.to(self._device)
        (self._feeder or self._metric).update(*inputs)
        self._unpublished = True

    def final(self, moment: Moment) -> Publish | None:
        unpublished, self._unpublished = self._unpublished, False
        metric = self._metric
        if moment.world_size > 1 and metric_states.can_merge(metric):
            own = metric_states.state_of(metric) if unpublished else None
            states = [
                state for state in moment.gather(own, data_parallel=True) if state is not None
            ]
            if unpublished := bool(states):
                metric = self._fresh()
                metric.reset()
                metric_states.merge(metric, states)
                if isinstance(metric, nn.Module):
                    metric.to(self._device or "cpu")
        elif moment.world_size > 1 and len(moment.gather(None, data_parallel=True)) > 1:
            return self._if_alike(moment) if any(moment.gather(unpublished)) else None
        return Publish({self._name: metric.compute()}) if unpublished else None

    def _if_alike(self, moment: Moment) -> Publish:
        """The value of a metric that must join the ranks by itself, as ignite's do."""
        value = self._metric.compute()
        if len({*moment.gather(digest(value), data_parallel=True)}) > 1:
            raise ValueError(
                f"The metric {self._name!r} has another value on each rank, and fnloop cannot join "
                "the states of its class. Use a torchmetrics object, fl.mean, fl.collect or "
                "fl.fold(merge=); or join the ranks in compute(). For rank 0's own value, put it "
                "in fl.main_only(...)."
            )
        return Publish({self._name: value})

    def state_dict(self) -> dict[str, object]:
        settings = self._settings or {}
        attributes = {
            path: value
            for path, value in (self._attributes().items() if self._settings is not None else ())
            if path not in settings
            or type(value) is not type(settings[path])
            or value != settings[path]
        }
        ignites = metric_attributes.is_ignites(self._metric)
        return {
            "epoch": self._epoch,
            "unpublished": self._unpublished,
            "metric": None if ignites else metric_states.state_of(self._metric),
            "attributes": attributes,
            SHARES: None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._unpublished = state["epoch"], state["unpublished"]
        self._reset()
        if (taken := state.get(SHARES)) is not None and metric_states.can_merge(self._metric):
            found = [each["metric"] for each in taken if each["epoch"] == self._epoch is not None]
            self._unpublished = any(each["unpublished"] for each in taken)
            if found:
                metric_states.merge(self._metric, found)
        elif state["metric"] is not None:
            metric_states.restore(self._metric, state["metric"])
        metric_attributes.restore(self._metric, state.get("attributes", {}))
