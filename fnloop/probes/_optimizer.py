"""The probe of an optimizer's settings."""

import functools
from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._logging.records import Notice, Probe, Record, scalar_from
from fnloop.probes._values import records_of


class HasParamGroups(Protocol):
    @property
    def param_groups(self) -> Sequence[Mapping[str, object]]: ...


def optimizer(optimizer: HasParamGroups, parameter: str = "lr") -> Probe[Moment]:
    """One setting of each parameter group, tagged `lr/group_0` and so on.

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


@attrs.frozen
class _Setting:
    optimizer: HasParamGroups
    parameter: str

    def __call__(self, moment: Moment, /) -> list[Record | Notice]:
        records: list[Record | Notice] = []
        for index, group in enumerate(self.optimizer.param_groups):
            tag, value = _tag(self.parameter, index), group.get(self.parameter)
            if type(value) is float:
                records.append(scalar_from((tag, value)))
            elif value is not None:
                records += records_of(tag, value)
        return records
