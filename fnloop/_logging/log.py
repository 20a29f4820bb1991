"""`log`: from probes to sinks."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Literal, TypeAlias, TypeVar, cast, overload

from fnloop import _arguments as arguments
from fnloop._distributed.coordinator import running_values
from fnloop._distributed.evaluating import Reach, evaluating, modules_of, undisturbed
from fnloop._language.events import Events, Trigger, published
from fnloop._language.moments import AfterStep, BeforeStep, Moment, Published
from fnloop._language.plan import Plan, Stage, plan
from fnloop._language.primitives import count_samples, on
from fnloop._logging.connection import SinkGroup, holding, require_sink
from fnloop._logging.open_sink import frozen_copy
from fnloop._logging.records import Metrics, Notice, Probe, ProbeNeeds, Record, Scalar
from fnloop._logging.sink import Sink
from fnloop._state.libraries import Role, role_of
from fnloop._state.traversal import reached
from fnloop._torch.models import Model

B = TypeVar("B")
O = TypeVar("O")
M = TypeVar("M", bound=Moment)

Axis: TypeAlias = Literal["iterations", "epochs", "samples"] | Callable[[Moment], int]

_EXAMPLE = 'fl.log(Events.EPOCH_COMPLETED, sinks.TensorBoard("runs/a"), probes.metrics())'
_RECORDS = 'lambda moment: [probes.Scalar("epoch", moment.epoch)]'


# fmt: off
@overload
def log(
    when: Trigger[AfterStep[object, object]], to: Sink | Iterable[Sink], /,
    *probes: Probe[AfterStep[B, O]], prefix: str = ..., axis: Axis = ...,
    model: Model | Iterable[Model] = ...,
) -> Plan[B, O]: ...
@overload
def log(
    when: Trigger[BeforeStep[object]], to: Sink | Iterable[Sink], /,
    *probes: Probe[BeforeStep[B]], prefix: str = ..., axis: Axis = ...,
    model: Model | Iterable[Model] = ...,
) -> Plan[B, object]: ...
@overload
def log(
    when: Trigger[M], to: Sink | Iterable[Sink], /,
    *probes: Probe[M], prefix: str = ..., axis: Axis = ...,
    model: Model | Iterable[Model] = ...,
) -> Plan[object, object]: ...
# fmt: on
def log(
    when: Trigger[Moment],
    to: Sink | Iterable[Sink],
    /,
    *probes: Probe[Any],
    prefix: str = "",
    axis: Axis = "iterations",
    model: Model | Iterable[Model] = (),
) -> Plan[Any, Any]:
    """Write what the probes measure to one sink or several. A tag is written once for a step.

    Args:
        when: When to measure. Final values of `probes.metrics()` do not wait for it: each is
            written at the step that produced it.
        to: The sink or sinks.
        probes: What to measure. The default is `probes.metrics()`.
        prefix: Put before each tag, with a slash.
        axis: What a step is: a clock of the outermost loop, or a function of this loop's moment.
        model: One or several that the probes run, as to generate a sample. They then do so as in
            `evaluate`: in eval mode, without gradients, and leaving the random state as it was.

    Raises:
        TypeError: A probe needs an output that the event lacks.

    Example:
        >>> memory = sinks.Memory()
        >>> logging = fl.log(Events.ITERATION_COMPLETED, memory, probes.metrics())
        >>> result = fl.Loop(float).run([1, 3], fl.mean("loss", abs), logging)
        >>> memory.curve("loss")
        [(1, 1.0), (2, 2.0)]
    """
    probes = probes or (Metrics(),)
    _check(when, probes, prefix)
    sinks = _sinks(to)
    step_of = _step_function(axis)
    metrics = [probe for probe in probes if isinstance(probe, Metrics)]
    others = [probe for probe in probes if not isinstance(probe, Metrics)]
    stem = f"{prefix.rstrip('/')}/" if prefix else ""

    def report_unmatched(moment: Moment) -> None:
        for probe in metrics:
            moment.resource(held).warn(probe.unmatched(moment.metrics))

    held, upkeep = holding(sinks, report_unmatched)

    def measure(moment: Moment) -> None:
        group = moment.resource(held)
        # Where the axis stands still, a running value would take the final one's step.
        still = axis == "epochs" or (group.nested and isinstance(axis, str))
        records: list[Record | Notice] = []
        # Other ranks write nothing, but a probe may need them all for a collective.
        for probe in others if still or not group.members else probes:
            found = probe(moment)
            try:
                records += found
            except TypeError:
                arguments.instance(found, Iterable, "What a probe returns", "records", _RECORDS)
                raise
        if group.members:
            step = (
                moment.iteration if axis == "iterations" and not group.nested else step_of(moment)
            )
            if not group.has_peers:
                group.write(step, records, stem, moment.seconds)
            else:
                write = partial(group.write, step, stem=stem, at=moment.seconds)
                _write_on_ranks(moment, records, write, has_metrics=bool(metrics))

    def write_final(moment: Published) -> None:
        group = moment.resource(held)
        if group.members and any(probe.selects(moment.name) for probe in metrics):
            write = partial(group.write, step_of(moment), stem=stem, at=None)
            records: list[Record | Notice] = [Scalar(moment.name, moment.value)]
            if not group.has_peers:
                write(records)
            else:
                _write_on_ranks(moment, records, write, has_metrics=False)

    def reach(group: SinkGroup, epoch: int) -> Reach:
        """It is found once an epoch, as a probe may well run at every step."""
        if epoch not in group.reach:
            group.reach.clear()
            group.reach[epoch] = group.guard.reach((), [own])
        return group.reach[epoch]

    def measure_guarded(moment: Moment) -> None:
        group = moment.resource(held)
        with (
            evaluating(models, (), own, guard=group.guard)
            if models
            else undisturbed(reach(group, moment.epoch), group.guard.watch)
        ):
            measure(moment)

    models = modules_of(model)
    found = reached(object, probes)
    own = [
        f
        for f in found
        if type(f) in (FunctionType, MethodType) and role_of(str(f.__module__)) is Role.USER
    ]
    fn = measure_guarded if models or own else measure
    label = f"log to {', '.join(type(sink).__name__ for sink in sinks)}"
    reads = [name for probe in metrics for name in probe.names]
    parts: list[Plan[object, object]] = [
        upkeep,
        on(when, fn, label=label, stage=Stage.REPORT, reads=reads, commands=False),
    ]
    parts += [probe.upkeep for probe in probes if isinstance(probe, ProbeNeeds)]
    if metrics:
        parts.append(on(published(), write_final, label=label, stage=Stage.REPORT))
    if axis == "samples" or any(isinstance(p, ProbeNeeds) and p.needs_samples for p in probes):
        parts.append(count_samples())
    return plan(*parts)


def _write_on_ranks(
    moment: Moment,
    records: list[Record | Notice],
    write: Callable[[list[Record | Notice]], None],
    *,
    has_metrics: bool,
) -> None:
    """Rank 0's part of a running value is replaced by that of all ranks, once that is known."""
    running = running_values(moment)
    names = running.joined_among(moment.running if has_metrics else ())
    held = [each if isinstance(each, Notice) else frozen_copy(each) for each in records]
    parts = [each.tag for each in held if isinstance(each, Scalar) and each.tag in names]
    others = [each for each in held if not (isinstance(each, Scalar) and each.tag in names)]

    def finish(values: Mapping[str, float]) -> None:
        write([*(Scalar(tag, values[tag]) for tag in parts if tag in values), *others])

    running.write_later(moment, finish, needs_values=bool(parts))


def _step_function(axis: Axis) -> Callable[[Moment], int]:
    example = 'axis="epochs", axis="samples" or axis=lambda moment: moment.iteration'
    if not isinstance(axis, str):
        arguments.function(axis, "axis", ("moment",), example)
        what = "The step that axis= gives"
        return lambda moment: arguments.whole(axis(moment), what, example, least=0)
    fields = {"iterations": "iteration", "epochs": "epoch", "samples": "samples"}
    if axis not in fields:
        raise ValueError(f"There is no axis {axis!r}. Use {example}.")
    field = fields[axis]

    def outermost(moment: Moment) -> int:
        while moment.parent is not None:
            moment = moment.parent
        step: int | None = getattr(moment, field)
        if step is None:
            raise ValueError(
                'axis="samples" needs the outermost loop to count samples from its start. '
                "Give that loop fl.count_samples()."
            )
        return step

    return outermost


def _sinks(to: Sink | Iterable[Sink]) -> list[Sink]:
    several = isinstance(to, Iterable) and not isinstance(to, str)
    sinks = [*cast("Iterable[Sink]", to)] if several else [cast("Sink", to)]
    for sink in sinks or [cast("Sink", to)]:
        require_sink(sink, "Where to log", _EXAMPLE)
    return list(dict.fromkeys(sinks))


def _check(when: Trigger[Moment], probes: tuple[Probe[Any], ...], prefix: str) -> None:
    arguments.instance(when, Trigger, "The first argument of log()", "an event", _EXAMPLE)
    arguments.instance(prefix, str, "prefix", "a string", 'prefix="train"')
    for probe in probes:
        in_probes = str(getattr(probe, "__module__", "")).startswith("fnloop.probes.")
        if in_probes and inspect.isfunction(probe) and probe.__name__ == probe.__qualname__:
            raise TypeError(f"Call probes.{arguments.label_of(probe)}(...) to get a probe.")
        arguments.function(probe, "A probe", ("moment",), _EXAMPLE)
        needs_output = isinstance(probe, ProbeNeeds) and probe.needs_output
        if needs_output and [*when.events] != [Events.ITERATION_COMPLETED]:
            raise TypeError(
                f"probes.output() reads the step's output, which {when!r} does not always have. "
                "Log it on Events.ITERATION_COMPLETED."
            )
