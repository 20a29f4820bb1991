"""The base classes by which a run knows fnloop's own kinds of data."""

from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple, cast

from fnloop._data.row_log import RowsOf


class Wrapper:
    """The base of fnloop's wrappers around other data, such as `grouped`."""

    source: object
    batches_per_item = 1
    varies_by_epoch = False
    asks_for_replay = False
    drained = False
    """Whether its latest pass has seen the end of the source, while items may be left to yield."""

    def __len__(self) -> int:
        try:
            return -(-len(cast("Sized", self.source)) // self.batches_per_item)
        except (TypeError, NotImplementedError):
            raise TypeError(
                "The data has no length, as its source has none. Pass data that has a len()."
            ) from None

    def __bool__(self) -> bool:
        return True


class Resumable(Wrapper):
    """A wrapper with a state of its own. The pass after `load_state_dict` continues from there."""

    is_portable = False
    """Whether its state holds for any number of ranks."""

    def state_dict(self) -> Any:
        raise NotImplementedError

    def load_state_dict(self, state: Any) -> None:
        raise NotImplementedError

    def leave_the_pass(self, *, finished: bool) -> None:
        """After loading, have the next pass be the one that follows the saved one."""
        raise NotImplementedError


class PassStart(NamedTuple):
    epoch: int
    position: int
    loaded: Mapping[str, int]
    """The state that was loaded for it, if any."""


class Seekable:
    """The base of data that can begin a pass at any position, on any number of ranks."""

    state_after: Callable[[int], object]
    """Gives the state after so many batches of the pass that was begun last."""

    next_pass: tuple[int | None, int] = (None, 0)
    """The epoch that `set_epoch` announced, if any, and the number of passes begun since."""

    measured_for: int | None = None
    """The number of shares that the latest `len` outside a run was worked out for."""

    latest_sizes: list[int]
    """Each rank's number of samples, in the batch that was given last."""

    global_batch_size: int | None = None

    rows_of: RowsOf | None = None
    """For the pass that was begun last."""

    _state: Mapping[str, int] = {"epoch": 0, "position": 0}
    _loaded: Mapping[str, int] | None = None

    def layout(self) -> tuple[int, int, bool] | None:
        """What decides `latest_sizes`; or `None`, if those may not be the sizes of the batches."""
        return None

    def settings(self) -> dict[str, object]:
        """What must stay the same for a run to resume exactly."""
        return {}

    def adopt(self, saved: Mapping[str, Any]) -> None:
        """Take those settings from an earlier run."""

    def set_epoch(self, epoch: int) -> None:
        self.next_pass = (epoch, 0)

    def state_dict(self) -> dict[str, int]:
        return dict(self._loaded or self._state)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass resume at this position, unless another epoch has been announced."""
        self._loaded = dict(state)
        if self.next_pass[0] is None:
            self.next_pass = (None, state["epoch"])

    def _start_a_pass(self) -> PassStart:
        loaded, self._loaded = self._loaded or {}, None
        announced, since = self.next_pass
        epoch, self.next_pass = (announced or 0) + since, (announced, since + 1)
        return PassStart(epoch, loaded["position"] if loaded.get("epoch") == epoch else 0, loaded)


class Ordering:
    """The base of `fl.loader`'s batch sampler and of `fl.draws`, which take a run's seed."""

    has_whole_batches = False
    """Whether the user's batch sampler makes the batches."""
    seed: int | None = None


class Relay:
    """The base of a wrapper that calls `set_epoch` on its dataset inside a loader's worker."""

    _source: Any
    _epoch: int | None = None
    _collate: Callable[[list[Any]], object]
