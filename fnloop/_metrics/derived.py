"""A metric that is a function of another."""

from collections.abc import Callable

from fnloop import _arguments as arguments
from fnloop._language.commands import Publish
from fnloop._language.events import published
from fnloop._language.moments import Published
from fnloop._language.plan import Plan, Stage
from fnloop._language.primitives import on


def derived(name: str, metric: str, fn: Callable[[float], object]) -> Plan[object, object]:
    """Publish `fn(value)` under `name`, for each final value of `metric`.

    Example:
        >>> root = fl.derived("rmse", "mse", lambda value: value**0.5)
        >>> fl.Loop(float).run([9], fl.mean("mse", abs), root).metrics["rmse"]
        3.0
    """
    example = 'fl.derived("perplexity", "loss", numpy.exp)'
    arguments.text(name, "A metric's name", example)
    arguments.text(metric, "The name of the metric to derive from", example)
    arguments.function(fn, f"The function of {name!r}", ("value",), example)
    if name == metric:
        raise ValueError(
            f"{name!r} cannot derive from itself. Name the new metric first: {example}"
        )

    def derive(moment: Published) -> Publish:
        return Publish({name: fn(moment.value)})

    return on(published(metric), derive, label=name, stage=Stage.MEASURE, publishes=name)
