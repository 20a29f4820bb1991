"""The probe of an optimizer's settings."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._shipped.records import Probe, Record, Scalar
from fnloop._support.scalars import Whole, leaves


class HasParamGroups(Protocol):
    @property
    def param_groups(self) -> Sequence[Mapping[str, object]]: ...


def optimizer(optimizer: HasParamGroups, parameter: str = "lr") -> Probe[Moment]:
    """One setting of each parameter group, tagged `lr/group_0` and so on."""
    example = 'probes.optimizer(optimizer, "lr")'
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"Expected an optimizer, or anything with param_groups, got "
            f"{arguments.shown(optimizer)}. For example: {example}"
        )
    if not any(parameter in group for group in optimizer.param_groups):
        known = [key for key in optimizer.param_groups[0] if key != "params"]
        raise ValueError(f"The optimizer has no setting {parameter!r}. Choose one of {known}.")
    return _Setting(optimizer, parameter)


@attrs.frozen
class _Setting:
    optimizer: HasParamGroups
    parameter: str

    def __call__(self, moment: Moment, /) -> list[Record]:
        records = []
        for index, group in enumerate(self.optimizer.param_groups):
            value = group.get(self.parameter)
            flat = dict(enumerate(value)) if isinstance(value, tuple | list) else value
            for tag, leaf in leaves(f"{self.parameter}/group_{index}", flat):
                if not isinstance(leaf, Whole):
                    records.append(Scalar(tag, float(leaf)))
        return records
