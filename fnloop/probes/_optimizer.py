"""The probe of an optimizer's settings."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Final, Protocol

from torch import Tensor
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Plan, plan
from fnloop._language.primitives import scope
from fnloop._logging.records import Notice, Probe, ProbeNeeds, Record, scalar_from
from fnloop._state.objects.wrapped import inner_optimizer
from fnloop._torch import compat
from fnloop._training.cells import numbered_cell
from fnloop.probes._values import records_of

_BEGINNINGS: Final = (Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_STARTED)


class HasParamGroups(Protocol):
    @property
    def param_groups(self) -> Sequence[Mapping[str, object]]: ...


def optimizer(optimizer: HasParamGroups, parameter: str = "lr") -> Probe[Moment]:
    """One setting of each parameter group, tagged `lr/group_0` and so on.

    After a step it gives the value that the latest update used, even if a scheduler has set the
    next one. At the start of an iteration, an epoch or the run, it gives the current value.

    Raises:
        ValueError: The optimizer has no such setting.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> probe, memory = probes.optimizer(optimizer), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['lr/group_0']
    """
    example = 'probes.optimizer(optimizer, "lr")'
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"Expected an optimizer, or anything with param_groups, got "
            f"{arguments.shown(optimizer)}. For example: {example}"
        )
    if parameter == "params" or not any(parameter in group for group in optimizer.param_groups):
        known = sorted({key for group in optimizer.param_groups for key in group} - {"params"})
        raise ValueError(f"The optimizer has no setting {parameter!r}. Choose one of {known}.")
    return _Setting(optimizer, parameter)


@functools.cache
def _tag(parameter: str, index: int) -> str:
    return f"{parameter}/group_{index}"


class _Setting(ProbeNeeds):
    def __init__(self, optimizer: HasParamGroups, parameter: str) -> None:
        self._optimizer, self._parameter = optimizer, parameter
        self._used, cells = numbered_cell("settings", lambda: list[object]())
        self._upkeep = plan(cells, scope(self._following, label=parameter))

    @property
    def upkeep(self) -> Plan[object, object]:
        return self._upkeep

    def _current(self) -> list[object]:
        values = [group.get(self._parameter) for group in self._optimizer.param_groups]
        return [each.clone() if isinstance(each, Tensor) else each for each in values]

    def _following(self, moment: Moment) -> AbstractContextManager[object]:
        used, held = moment.resource(self._used), self._optimizer
        inner = inner_optimizer(held) if isinstance(held, Optimizer) else None
        if inner is None or not compat.takes_step_hooks(inner):
            return nullcontext()

        def note(*called: object) -> None:
            used.value = self._current()

        return inner.register_step_post_hook(note)

    def __call__(self, moment: Moment, /) -> list[Record | Notice]:
        values: list[object] = []
        if type(moment) is AfterStep or moment.event not in _BEGINNINGS:
            with suppress(LookupError):  # A probe of the user's may call this one.
                values = moment.resource(self._used).value
        records: list[Record | Notice] = []
        for index, value in enumerate(values or self._current()):
            tag = _tag(self._parameter, index)
            if type(value) is float:
                records.append(scalar_from((tag, value)))
            elif value is not None:
                records += records_of(tag, value)
        return records
