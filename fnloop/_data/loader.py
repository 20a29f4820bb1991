"""A `DataLoader` whose order and randomness depend on seed, epoch and position alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Generic, Protocol, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from typing_extensions import TypeVar

from fnloop import _arguments as arguments
from fnloop._data import bases, sources
from fnloop._data.orders import Batches, Pass
from fnloop._data.row_log import RowsOf
from fnloop._data.samples import Collating, SeededDataset
from fnloop._data.sharing import is_inside_a_run, on_other_data
from fnloop._language.groups import Group
from fnloop._torch import ranks

if TYPE_CHECKING:
    from fnloop._torch.ranks import DataParallel

T = TypeVar("T")
B = TypeVar("B", default=Any)
T_co = TypeVar("T_co", covariant=True)


class Indexed(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


def loader(
    dataset: Indexed[T],
    batch_size: int = 1,
    shuffle: bool = False,
    *,
    global_batch_size: int | None = None,
    sampler: Iterable[object] | None = None,
    batch_sampler: Iterable[Sequence[object]] | None = None,
    seed: int | None = None,
    drop_last: bool = False,
    collate_fn: Callable[[list[T]], B] = default_collate,
    num_workers: int = 0,
    persistent_workers: bool = False,
    pin_memory: bool = False,
    prefetch_factor: int | None = None,
    timeout: float = 0,
    worker_init_fn: Callable[[int], None] | None = None,
    multiprocessing_context: str | None = None,
    generator: torch.Generator | None = None,
    data_parallel: DataParallel | None = None,
) -> Loader[B]:
    """A torch `DataLoader` that resumes at any batch without loading those before it.

    Each sample is loaded with the global generators seeded from the seed, the epoch and its
    position, so the workers and their number change nothing. A pass that no `set_epoch` announced
    is the next epoch. With several processes, each rank gets its share, without padding.

    Args:
        dataset: Anything with a length and an index.
        batch_size: For each rank.
        shuffle: Whether each epoch has another order.
        global_batch_size: The number of samples in each update, over all ranks. The loader then
            yields groups for `train_step`, which hold the same samples on any number of ranks and
            with any `batch_size`.
        sampler: Its indices are drawn at the start of each pass, with the global generators and
            its own seeded from the seed and the epoch. Unless it is a `DistributedSampler`, they
            are shared out among the ranks.
        batch_sampler: The same, for whole batches.
        seed: The same on all ranks. By default each run has its own, which follows
            `torch.manual_seed` and is in its checkpoints.
        generator: Its initial seed is added to `seed`.
        data_parallel: As for `Loop`, whose value is the default during a run. Pass it here too if
            you take the loader's `len` before the run.

    The other arguments are those of `DataLoader`.

    Returns:
        A `DataLoader`. Its `dataset` stands for yours, for reading and writing.

    Raises:
        TypeError: The dataset is a stream.
        ValueError: It is empty, two arguments both decide the order, or `batch_size` on all ranks
            does not divide `global_batch_size`.

    Example:
        >>> [batch.tolist() for batch in fl.loader(range(5), 2)]
        [[0, 1], [2, 3], [4]]
    """
    example = "fl.loader(dataset, 32, shuffle=True, seed=0)"
    length = sources.length_of(dataset)
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset | str) or length is None or not indexed:
        raise TypeError(
            f"fl.loader needs a dataset with a length and an index, got "
            f"{arguments.shown(dataset)}. For a stream use torch's DataLoader, which resumes by "
            f"replay. For example: {example}"
        )
    batch_size = arguments.whole(batch_size, "batch_size", f"{example}, or with batch_sampler=")
    collate = default_collate if cast("object", collate_fn) is None else collate_fn
    arguments.function(collate, "collate_fn", ("samples",), "collate_fn=list")
    if not length:
        raise sources.no_batches()
    if sampler is not None and shuffle:
        raise ValueError("The sampler decides the order. Drop shuffle=True.")
    if batch_sampler is not None and (
        batch_size > 1 or shuffle or drop_last or sampler is not None
    ):
        raise ValueError(
            "The batch sampler decides the batches. Drop batch_size, shuffle, sampler and "
            "drop_last."
        )
    seed = None if seed is None else arguments.whole(seed, "seed", example, least=0)
    seed = (seed or 0) + generator.initial_seed() if generator else seed
    batches = Batches(dataset, batch_size, bool(shuffle), seed, bool(drop_last))
    batches.source = batch_sampler if sampler is None else sampler
    batches.has_whole_batches = batch_sampler is not None
    batches.replicas = None if data_parallel is None else ranks.replicas_of(data_parallel)
    if isinstance(batches.source, Iterator) or not isinstance(batches.source, Iterable | None):
        raise TypeError(
            f"A sampler must be read anew in each epoch, got {arguments.shown(batches.source)}. "
            "Pass a torch Sampler, or a list of indices."
        )
    if global_batch_size is not None:
        batches.keep_global_size(
            arguments.whole(global_batch_size, "global_batch_size", "global_batch_size=512")
        )
    return Loader(
        SeededDataset(dataset._source if type(dataset) is SeededDataset else dataset, collate),
        batches,
        num_workers=num_workers,
        persistent_workers=persistent_workers,
        pin_memory=pin_memory,
        prefetch_factor=prefetch_factor,
        timeout=timeout,
        worker_init_fn=worker_init_fn,
        multiprocessing_context=multiprocessing_context,
    )


class Loader(DataLoader[Any], bases.Seekable, Generic[B]):
    """Unlike its base, it is typed by its batches, so a wrong `collate_fn` is a type error."""

    def __init__(self, dataset: SeededDataset, batches: Batches, **options: Any) -> None:
        # With a generator of its own, starting a pass draws nothing from the global one.
        super().__init__(
            dataset,
            batch_sampler=cast("Any", batches),
            collate_fn=Collating(dataset._collate),
            generator=torch.Generator(),
            **options,
        )
        size = None if batches.has_whole_batches else batches.size
        vars(self).update(batch_size=size, drop_last=batches.drop_last)
        if batches.source is not None and not batches.has_whole_batches:
            vars(self)["sampler"] = batches.source
        self._batches = batches
        batches.announced()
        self.global_batch_size = batches.global_size

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn" and type(value) is not Collating:
            cast("SeededDataset", self.dataset)._collate, value = value, Collating(value)
        super().__setattr__(name, value)

    def settings(self) -> dict[str, object]:
        return self._batches.settings()

    def adopt(self, saved: Mapping[str, Any]) -> None:
        self._batches.adopt(saved)
        self.global_batch_size = self._batches.global_size
        if not self._batches.has_whole_batches:
            vars(self).update(batch_size=self._batches.size, drop_last=self._batches.drop_last)

    def layout(self) -> tuple[int, int, bool] | None:
        stacks = cast("SeededDataset", self.dataset)._collate is default_collate
        return self._batches.layout() if stacks else None

    def leaves_a_rank_out(self) -> bool:
        """Whether an epoch's last global batch has fewer samples than there are ranks."""
        rest = (self._batches.total() or 0) % (self.global_batch_size or 1)
        return 0 < rest < self._batches.share()[1] and not self.drop_last

    def __len__(self) -> int:
        rank, world = self._batches.share()
        if not (ranks.depth() or self.global_batch_size):
            self.measured_for: int | None = world
        return self._batches.length(rank, world)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._batches.announced()  # This call comes later than any that it would report.

    def __iter__(self) -> Iterator[B]:  # type: ignore[override]  # torch names its own iterator
        if (told := self._batches.announced()) is not None:
            super().set_epoch(told)
        epoch, start, loaded = self._start_a_pass()
        latest = loaded or self._state
        # The state of an earlier release has no seed, as that was 0.
        drawn = latest.get("seed", 0 if latest["epoch"] or latest["position"] else None)
        drawn = None if is_inside_a_run() and not start else drawn
        current = self._batches.begin(epoch, start, self._batches.share(), drawn)
        self._batches.announced()
        self._state = state = {"epoch": epoch, "position": start}
        if self._batches.seed is None:
            state["seed"] = current.seed
        if self._batches.source is not None:
            state["order"] = current.checksum()
            if start and loaded.get("order") != state["order"]:
                on_other_data()(
                    "the sampler gave another order than before, so samples would be repeated or "
                    "missed. If it shuffles in place or counts its passes, have it shuffle a copy, "
                    "and take the epoch from set_epoch"
                )
        end_of, fixed = current.ends(), dict(state)
        self.state_after: Callable[[int], object]
        self.state_after = lambda batches: fixed | {"position": end_of(batches)}
        self.rows_of: RowsOf | None = current.rows
        self._batches.own_pass = current
        try:
            # Under another default device, torch could not draw the workers' seed.
            with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
                track = self._grouped if self.global_batch_size else self._tracked
                return track(super().__iter__(), current, state)
        finally:
            self._batches.own_pass = None

    def _tracked(self, batches: Iterator[B], current: Pass, state: dict[str, int]) -> Iterator[B]:
        slices = current.slices()
        for batch in batches:
            end = next(slices).stop
            each, more = divmod(end - state["position"], current.world)
            self.latest_sizes: list[int] = [each + 1] * more + [each] * (current.world - more)
            state["position"] = end
            yield batch
            del batch  # The next one needs its memory.
        state.update(epoch=current.epoch + 1, position=0)

    def _grouped(self, batches: Iterator[B], current: Pass, state: dict[str, int]) -> Iterator[Any]:
        for update in current.updates():
            own = [next(batches) for _ in update.batches]
            state["position"] = update.end
            yield Group((), stand_in=own[0]) if update.is_a_stand_in else Group(own)
            del own  # The next ones need their memory.
        next(batches, None)  # This lets the workers go.
        state.update(epoch=current.epoch + 1, position=0)
