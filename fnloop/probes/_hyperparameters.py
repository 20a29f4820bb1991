"""The probe of a run's configuration."""

import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace

import numpy as np
import torch

from fnloop import _arguments as arguments
from fnloop._language.moments import Moment
from fnloop._logging.records import Parameter, Probe, plain
from fnloop._torch import environment
from fnloop.probes._values import members


def hyperparameters(
    config: object, *, versions: bool = False, device: torch.device | str | None = None
) -> Probe[Moment]:
    """The values in `config`, with nested names joined by slashes. Log it on `Events.STARTED`.

    Args:
        config: A dict, dataclass, attrs object, named tuple or `argparse.Namespace`.
        versions: Add those of Python and the libraries, as `versions/torch` and so on.
        device: Add this device's name, as `device_name`.

    Example:
        >>> probe, memory = probes.hyperparameters({"adam": {"lr": 0.1}}), sinks.Memory()
        >>> result = fl.Loop(float).run([1], fl.log(Events.ITERATION_COMPLETED, memory, probe))
        >>> [record.tag for step, record in memory.records]
        ['adam/lr']
    """
    if _parts(config) is None:
        raise TypeError(
            "The hyper-parameters must be a dict, a dataclass or an attrs object, got "
            f'{arguments.shown(config)}. For example: probes.hyperparameters({{"lr": 0.1}})'
        )
    where = None if device is None else torch.device(device)

    def probe(moment: Moment) -> list[Parameter]:
        found = [*_flattened("", config)]
        if versions:
            found += _flattened("versions", _versions())
        if where is not None:
            found.append(Parameter("device_name", environment.device_name(where)))
        return found

    return probe


def _parts(value: object) -> Mapping[object, object] | None:
    argparse = sys.modules.get("argparse")
    if isinstance(value, SimpleNamespace) or (argparse and isinstance(value, argparse.Namespace)):
        return dict(vars(value).items())
    return members(value)


def _flattened(tag: str, value: object) -> Iterator[Parameter]:
    parts = _parts(value)
    if parts is None:
        yield Parameter(tag, plain(value))
    else:
        for key, part in parts.items():
            yield from _flattened(f"{tag}/{key}" if tag else str(key), part)


def _versions() -> dict[str, object]:
    found = {**environment.versions(), "numpy": np.__version__}
    return {**found, "cuda": torch.version.cuda} if torch.version.cuda else {**found}
