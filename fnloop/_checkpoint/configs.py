"""A script's own settings, kept in its checkpoints as plain data."""

import argparse
import enum
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop import _secrets as secrets
from fnloop._torch.nested import children


def plain(config: object) -> dict[str, object]:
    result = _plain(config)
    if not isinstance(result, dict):
        raise TypeError(
            "config must be a dict, a dataclass, an attrs object, a Namespace or an OmegaConf "
            f"node, got {arguments.shown(config)}. For example: config=parser.parse_args()"
        )
    return secrets.hidden(result)


def _plain(value: Any) -> object:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value, resolve=True)
    elif isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    elif isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [*map(_plain, value)]
    if not isinstance(value, type) and (items := children(value)) is not None:
        return {str(key): _plain(item) for key, item in items.items()}
    if isinstance(value, enum.Enum):
        return value.name
    # An address would differ in every process, and a lambda's line after an edit.
    return arguments.label_of(value).partition(" at ")[0] if " at 0x" in str(value) else str(value)


def differences(
    before: Mapping[str, object],
    now: Mapping[str, object],
    excused: Sequence[tuple[object, object]],
) -> list[str]:
    """`excused` has the pairs of an old and a new value that are no difference."""
    one, other = dict(flattened(before)), dict(flattened(now))
    # A secret may be given in one start and left out in the next.
    keys = [key for key in one | other if secrets.HIDDEN not in (one.get(key), other.get(key))]
    keys = [k for k in keys if k not in one or k not in other or (one[k], other[k]) not in excused]
    texts = {k: [repr(e[k]) if k in e else "absent" for e in (one, other)] for k in keys}
    return [f"{key} was {was} and is now {new}" for key, (was, new) in texts.items() if was != new]


def flattened(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
