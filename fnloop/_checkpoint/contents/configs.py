"""A script's own settings, kept in its checkpoints as plain data."""

import argparse
import enum
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Final

import numpy as np
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop import _secrets as secrets
from fnloop._torch.nested import children

_OF_A_LIMIT: Final = re.compile("epoch|step|iter|update|sample|token|batches|budget", re.I)
_RESUME: Final = re.compile(r"(^|[._])resume", re.I)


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
    before: Mapping[str, object], now: Mapping[str, object], limits: Sequence[tuple[Any, Any]]
) -> list[str]:
    """`limits` has each limit's old and new value. A key that followed one is no difference."""
    one, other = dict(flattened(before)), dict(flattened(now))
    texts = {k: [repr(e[k]) if k in e else "absent" for e in (one, other)] for k in one | other}
    changed = {k: (one.get(k), other.get(k)) for k, (was, new) in texts.items() if was != new}
    # A secret or a flag to resume may be given in one start and left out in the next.
    changed = {
        k: v for k, v in changed.items() if secrets.HIDDEN not in v and not _RESUME.search(k)
    }
    for limit in limits:
        named = [k for k, v in changed.items() if _OF_A_LIMIT.search(k) and _follows(v, limit)]
        for key in named or [k for k, v in changed.items() if v == limit and "seed" not in k][:1]:
            del changed[key]
    return ["{} was {} and is now {}".format(key, *texts[key]) for key in changed]


def _follows(values: tuple[Any, Any], limit: tuple[Any, Any]) -> bool:
    """Whether it changed by as much or in the same ratio, as a number derived from it does."""
    if values == limit or not all(type(each) in (int, float) for each in (*values, *limit)):
        return values == limit
    (was, new), (first, second) = values, limit
    return bool(first != second and (new - was == second - first or new * first == was * second))


def flattened(
    config: Mapping[str, object], prefix: str = "", separator: str = "."
) -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}{separator}", separator)
        else:
            yield prefix + key, value
