"""Histograms of gradients that are gone by the time the step returns."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fnloop._language.events import Events, Trigger, chosen_iterations
from fnloop._language.filters import Filter
from fnloop._language.moments import BeforeStep, Moment
from fnloop._language.plan import Plan, plan
from fnloop._language.primitives import during
from fnloop._logging.log import Axis, log
from fnloop._logging.records import Notice, Record
from fnloop._logging.sink import Sink
from fnloop._torch.models import Model
from fnloop.probes._binning import checked_bins, histograms
from fnloop.probes._selection import Select, Selection, is_idle


def log_grad_histograms(
    when: Filter | Trigger[BeforeStep[object]],
    to: Sink | Iterable[Sink],
    model: Model,
    *,
    select: Select | None = None,
    bins: int = 64,
    prefix: str = "",
    axis: Axis = "iterations",
) -> Plan[object, object]:
    """Hook the gradients on just the iterations chosen, log their histograms, and unhook.

    It works when the step zeroes its gradients at its end. They are taken as an optimizer's
    `step()` finds them, or else as the backward pass left them.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> step = fl.train_step(lambda x: model(x).square().mean(), model, optimizer)
        >>> hooked = fl.log_grad_histograms(fl.at(1), memory := sinks.Memory(), model)
        >>> result = fl.Loop(step).run([torch.ones(4, 2)], hooked)
        >>> sorted(record.tag for step, record in memory.records)
        ['grads/bias', 'grads/weight']
    """
    example = 'fl.log_grad_histograms(every(100), sinks.TensorBoard("runs/a"), model)'
    chosen = chosen_iterations(when, "log_grad_histograms()", example)
    selection = Selection.of(model, select)
    bins = checked_bins(bins)

    def hooked(moment: Moment) -> Iterator[dict[str, Tensor]]:
        named = selection.parameters()
        tags = {} if is_idle(moment, named) else {p: tag for tag, p in named if p.requires_grad}
        caught: dict[str, Tensor] = {}
        used: set[Tensor] = set()

        def catch(parameter: Tensor) -> None:
            if parameter.grad is not None and parameter not in used:
                caught[tags[parameter]] = parameter.grad.detach().clone()

        def catch_all(optimizer: Optimizer) -> None:
            # Only now are gradients averaged over the ranks, clipped and, unless fused, unscaled.
            scale = getattr(optimizer, "grad_scale", None)
            for group in optimizer.param_groups:
                for parameter in tags.keys() & group["params"]:
                    catch(parameter)
                    if scale is not None and parameter.grad is not None and parameter not in used:
                        caught[tags[parameter]] /= scale
                    used.add(parameter)

        def before_update(
            optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> tuple[tuple[Any, ...], dict[str, Any]]:
            by_position = len(args) > 1 and callable(args[1])
            closure = args[1] if by_position else kwargs.get("closure")
            if closure is None:
                catch_all(optimizer)
                return args, kwargs

            @wraps(closure)
            def watched(*given: object, **named: object) -> object:
                before = caught.copy()
                loss = closure(*given, **named)
                # Some optimizers take only the loss from it, and call backward() themselves.
                if any(before.get(tag) is not gradient for tag, gradient in caught.items()):
                    catch_all(optimizer)
                return loss

            if by_position:
                return (args[0], watched, *args[2:]), kwargs
            return args, kwargs | {"closure": watched}

        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(before_update))
            for parameter in tags:
                hook = parameter.register_post_accumulate_grad_hook(catch)  # type: ignore[no-untyped-call]  # torch leaves it unannotated
                hooks.enter_context(hook)
            yield caught

    held = during(chosen, contextmanager(hooked), label="hook gradients")

    def probe(moment: Moment) -> list[Record | Notice]:
        try:
            caught = moment.resource(held)
        except LookupError:
            return []  # The plan was attached while this step was under way.
        if not caught:
            return [Notice("log_grad_histograms() saw no gradients in a step. Is select= right?")]
        # The tags come in the model's order, which all ranks share.
        tags = [tag for tag, _ in selection.parameters() if tag in caught]
        return [*histograms(((f"grads/{tag}", caught[tag]) for tag in tags), bins)]

    return plan(held, log(Events.ITERATION_COMPLETED(chosen), to, probe, prefix=prefix, axis=axis))
