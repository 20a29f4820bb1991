"""Noticing that a resumed run has other data: another split, or a dataset that a handler changed.

The attributes of each dataset, sampler and collator are summarised without loading a sample. Where
the summaries leave it open, the first batch of the saved pass is loaded again and compared.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any, Final, Literal, TypeAlias, cast

import attrs
import numpy as np
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._data import datasets, sources
from fnloop._state import libraries
from fnloop._torch.digests import digest, sample_of
from fnloop._torch.randomness import PrivateGenerator

Summary: TypeAlias = dict[str, int]
"""A digest for each attribute of each dataset."""

_DATASETS: Final = 32
_ITEMS: Final = 16
"""How many items of a container count."""
_LONGEST_TEXT: Final = 2**16
_VALUES: Final = 400
"""How many values within one attribute count."""


@attrs.frozen
class OtherData:
    """What a run does on finding that its data is not the saved run's."""

    action: Literal["refuse", "warn", "go on"] = "refuse"
    """A rollback only warns, as the run would otherwise be lost."""
    seed: int | None = None
    """That of the saved run's process, if this one has another."""

    def __call__(self, why: str, *, may_be_unseeded: bool = False) -> None:
        if self.action == "warn":
            arguments.warn(f"This run does not go on bit for bit: {why}.")
        elif self.action == "refuse":
            seeding = (
                f"To repeat the saved run's draws, begin with torch.manual_seed({self.seed}). "
            )
            has_a_seed = may_be_unseeded and self.seed is not None
            raise ValueError(
                f"This run cannot resume: {why}. {seeding * has_a_seed}To go on with "
                'this data, pass changes="apply" to fl.checkpoint. To begin anew, name another '
                "folder."
            )


class DataChanges:
    """Follows one run's datasets, to tell what the run changes from what loading samples does."""

    def __init__(self, data: object) -> None:
        self._data = data
        self._hides_something = False
        """Whether a dataset holds a path or an object that the summary cannot see into."""
        self._reads_whole_texts = False
        self._first = self._summary()
        self._at_first_batch: Summary | None = None
        self._before_first_batch: Summary = {}
        self._volatile: set[str] = set()
        """The attributes that loading changes, such as caches and open files."""

    def begin_pass(self) -> None:
        self._at_first_batch = None
        if sources.varies(self._data):
            self._first = self._summary()

    def before_first_batch(self) -> None:
        self._before_first_batch = self._summary()

    def after_first_batch(self) -> None:
        self._at_first_batch = self._summary()
        self._volatile |= _differing(self._before_first_batch, self._at_first_batch)

    def state(self) -> dict[str, object]:
        return {
            "first": self._first,
            "at_first_batch": self._at_first_batch,
            "now": self._summary(),
            "volatile": sorted(self._volatile),
            "whole_texts": self._reads_whole_texts,
        }

    def resume(
        self,
        saved: Mapping[str, Any],
        first_batch_differs: Callable[[], bool | None],
        *,
        is_restored: bool,
    ) -> str | None:
        """Say how the data differs from the saved run's. The callback gives `None` if unsure."""
        self._reads_whole_texts = saved["whole_texts"]
        now = self._summary()
        self._volatile, at_first_batch = {*saved["volatile"]}, saved["at_first_batch"]
        differing = _differing(saved["now"], now) - self._volatile
        by_the_run = _differing(saved["first"], saved["now"])
        differing -= by_the_run if is_restored else set()
        self._first = {k: v for k, v in now.items() if k not in by_the_run} | {
            k: v for k, v in saved["first"].items() if k in by_the_run
        }
        comparable = at_first_batch is not None
        comparable = comparable and _differing(at_first_batch, saved["now"]) <= self._volatile
        self._at_first_batch = now if comparable else None
        if lost := differing & by_the_run:
            return (
                f"the saved run had changed the data's {_names(lost)}, which is not saved. Make "
                "the change in the dataset's set_epoch() or with fl.since, or give the dataset "
                "state_dict() and load_state_dict()"
            )
        if not (differing or self._hides_something):
            return None
        differs = first_batch_differs() if comparable else None
        if differs or (differing and differs is None):
            where = f", in {_names(differing)}" if differing else ", in its batches"
            return (
                f"the data differs from the saved run's{where}. If it is split or generated at "
                "random, seed that"
            )
        return None

    def _summary(self) -> Summary:
        found, saved = datasets.within(self._data), datasets.with_state(self._data)
        helpers = datasets.samplers_and_collators(self._data)
        found, summary = dict(islice(found.items(), _DATASETS)) | helpers, {}
        for key, dataset in found.items():
            if key in saved:
                self._hides_something = True
            elif key in helpers or datasets.is_indexed(dataset):
                own = isinstance(dataset, Sequence | Mapping | Tensor | np.ndarray)
                held = {"items": dataset} if own else getattr(dataset, "__dict__", {})
                others = {id(each) for each in found.values()} - {id(dataset) * own}
                for name, value in [(k, self._shortened(v)) for k, v in [*held.items()]]:
                    if isinstance(value, os.PathLike) or _is_path(value):
                        self._hides_something = True  # A folder may move between two jobs.
                    else:
                        summary[f"{key}.{name}"] = self._digest(value, others)
        return summary

    def _digest(self, value: object, skipped: set[int]) -> int:
        result, waiting = 0, [value]
        for each in islice(waiting, _VALUES):  # The list grows while it is read.
            if id(each) not in skipped and not isinstance(each, PrivateGenerator | type):
                own, inside = self._split(self._shortened(each))
                result = digest(own, result)
                waiting += inside
        return result

    def _shortened(self, value: object) -> object:
        """A character-level model's dataset may hold its whole corpus in one string."""
        is_long = isinstance(value, str | bytes) and len(value) > _LONGEST_TEXT
        if not is_long or self._reads_whole_texts:
            return value
        text = cast("str | bytes", value)
        return f"{len(text)}\n{digest(text[:: len(text) // _LONGEST_TEXT | 1])}"

    def _split(self, value: Any) -> tuple[object, list[object]]:
        """What a value adds to a digest itself, and the values inside it."""
        if isinstance(value, os.PathLike) or _is_path(value):
            self._hides_something = True
            return os.path.basename(value), []
        if value is None or isinstance(value, str | bytes | int | float | np.generic):
            return value, []
        if isinstance(value, Tensor):
            return (tuple(value.shape), sample_of(value)), []
        if isinstance(value, np.ndarray):
            return value.shape, [*value.flat[:: max(value.size // _ITEMS, 1)]]
        if isinstance(value, dict):
            return len(value), [each for item in islice(value.items(), _ITEMS * 4) for each in item]
        if isinstance(value, list | tuple | range):
            # A dataset may be a subclass, whose own methods would load samples.
            base: Any = next(each for each in (list, tuple, range) if isinstance(value, each))
            length = base.__len__(value)
            return length, [*base.__getitem__(value, slice(None, None, max(length // _ITEMS, 1)))]
        if isinstance(value, FunctionType):
            held = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    held.append(cell.cell_contents)
            numbers = [each for each in value.__code__.co_consts if isinstance(each, int | float)]
            return [value.__code__.co_names, numbers], held
        if libraries.role_of_class(type(value)) is libraries.Role.OPAQUE or not hasattr(
            value, "__dict__"
        ):
            self._hides_something = True
            return type(value).__name__, []
        return type(value).__name__, [*vars(value).values()]


def _is_path(value: object) -> bool:
    return isinstance(value, str) and os.sep in value and "\n" not in value


def _differing(one: Summary, other: Summary) -> set[str]:
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


def _names(keys: set[str]) -> str:
    """Keys such as `Subset 0.indices`, without their numbers."""
    return ", ".join(f"{key.split()[0]}.{key.partition('.')[2]}" for key in sorted(keys)[:3])
