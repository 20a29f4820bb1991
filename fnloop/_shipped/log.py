"""`log`: from probes to sinks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias, TypeVar, cast, overload

from fnloop import _arguments as arguments
from fnloop._language.events import Events, Trigger, published
from fnloop._language.moments import AfterStep, BeforeStep, Moment, Published
from fnloop._language.plan import Plan, Resource, Stage, plan
from fnloop._language.primitives import count_samples, on, scope
from fnloop._shipped.records import Probe, Record, Scalar, Sink, Writer
from fnloop.probes._values import Metrics, Output

B = TypeVar("B")
O = TypeVar("O")
M = TypeVar("M", bound=Moment)

Axis: TypeAlias = Literal["iterations", "epochs", "samples"] | Callable[[Moment], int]

_EXAMPLE = 'fl.log(Events.EPOCH_COMPLETED, sinks.TensorBoard("runs/a"), probes.metrics())'


# fmt: off
@overload
def log(
    when: Trigger[AfterStep[object, object]], to: Sink | Iterable[Sink], /,
    *probes: Probe[AfterStep[B, O]], prefix: str = ..., axis: Axis = ...,
) -> Plan[B, O]: ...
@overload
def log(
    when: Trigger[BeforeStep[object]], to: Sink | Iterable[Sink], /,
    *probes: Probe[BeforeStep[B]], prefix: str = ..., axis: Axis = ...,
) -> Plan[B, object]: ...
@overload
def log(
    when: Trigger[M], to: Sink | Iterable[Sink], /,
    *probes: Probe[M], prefix: str = ..., axis: Axis = ...,
) -> Plan[object, object]: ...
# fmt: on
def log(
    when: Trigger[Moment],
    to: Sink | Iterable[Sink],
    /,
    *probes: Probe[Any],
    prefix: str = "",
    axis: Axis = "iterations",
) -> Plan[Any, Any]:
    """Write what the probes measure to one sink or several. A tag is written once for a step.

    Args:
        when: When to measure. Final values of `probes.metrics()` do not wait for it: each is
            written at the step that produced it.
        to: The sink or sinks.
        probes: What to measure.
        prefix: Put before each tag, with a slash.
        axis: What a step is: a clock of the outermost loop, or a function of this loop's moment.
    """
    _check(when, probes, prefix)
    sinks = _sinks(to)
    step_of = _step_function(axis)
    outlets = [_outlet(sink) for sink in sinks]
    metrics = [probe for probe in probes if isinstance(probe, Metrics)]
    others = [probe for probe in probes if not isinstance(probe, Metrics)]
    stem = f"{prefix.rstrip('/')}/" if prefix else ""

    def write(moment: Moment, records: list[Record], *, final: bool = False) -> None:
        if stem:
            records = [record._replace(tag=stem + record.tag) for record in records]
        step = step_of(moment)
        for outlet in outlets:
            moment.resource(outlet).write(step, records, final=final)

    def measure(moment: Moment) -> None:
        # Where the axis stands still, a running value would take the final one's step.
        still = axis == "epochs" or (moment.parent is not None and isinstance(axis, str))
        records: list[Record] = []
        for probe in others if still else probes:
            records += probe(moment)
        write(moment, records)

    def write_final(moment: Published) -> None:
        if any(probe.selects(moment.name) for probe in metrics):
            write(moment, [Scalar(moment.name, moment.value)], final=True)

    label = f"log to {', '.join(type(sink).__name__ for sink in sinks)}"
    reads = [name for probe in metrics for name in probe.names]
    parts: list[Plan[object, object]] = [
        *outlets,
        on(when, arguments.labelled(label, measure), stage=Stage.REPORT, reads=reads),
    ]
    if metrics:
        parts.append(on(published(), arguments.labelled(label, write_final), stage=Stage.REPORT))
    if axis == "samples":
        parts.append(count_samples())
    return plan(*parts)


class _Outlet:
    """An open sink, shared by all that log to it."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._latest: dict[str, tuple[int, Record]] = {}
        self._warned = False

    def write(self, step: int, records: list[Record], *, final: bool) -> None:
        fresh = []
        for record in records:
            latest = self._latest.get(record.tag)
            if latest is None or latest[0] != step:
                self._latest[record.tag] = (step, record)
                fresh.append(record)
            elif final and not self._warned and repr(latest[1]) != repr(record):
                self._warned = True
                arguments.warn(
                    f"{record.tag!r} has two values at step {step}, and only the first is logged. "
                    "Give the two sources their own prefix=, or use a finer axis=."
                )
        if fresh:
            self.writer.write(step, fresh)


def _outlet(sink: Sink) -> Resource[_Outlet, object]:
    @contextmanager
    def opened(moment: Moment) -> Iterator[_Outlet]:
        with sink.open(moment) as writer:
            yield _Outlet(writer)

    return scope(arguments.labelled(repr(sink), opened), key=("sink", sink))


def _step_function(axis: Axis) -> Callable[[Moment], int]:
    example = 'axis="epochs", axis="samples" or axis=lambda moment: moment.iteration'
    if not isinstance(axis, str):
        arguments.function(axis, "axis", ("moment",), example)
        return lambda moment: arguments.whole(axis(moment), "A step", example, least=0)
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
        opens = callable(getattr(sink, "open", None)) and not hasattr(sink, "__fspath__")
        if isinstance(sink, type) or not (opens and isinstance(sink, Hashable)):
            raise TypeError(
                "The second argument of log() must be a sink (a hashable value with open()) or "
                f"several, got {arguments.shown(sink)}. For example: {_EXAMPLE}"
            )
    return sinks


def _check(when: Trigger[Moment], probes: tuple[Probe[Any], ...], prefix: str) -> None:
    arguments.instance(when, Trigger, "The first argument of log()", "an event", _EXAMPLE)
    arguments.instance(prefix, str, "prefix", "a string", 'prefix="train"')
    if not probes:
        raise TypeError(f"log() needs a probe, to say what is measured. For example: {_EXAMPLE}")
    for probe in probes:
        if getattr(probe, "__name__", None) and probe.__module__.startswith("fnloop.probes"):
            raise TypeError(f"Call probes.{arguments.label_of(probe)}(...) to get a probe.")
        arguments.function(probe, "A probe", ("moment",), _EXAMPLE)
        if isinstance(probe, Output) and [*when.events] != [Events.ITERATION_COMPLETED]:
            raise TypeError(
                f"probes.output() reads the step's output, which {when!r} does not always have. "
                "Log it on Events.ITERATION_COMPLETED."
            )
