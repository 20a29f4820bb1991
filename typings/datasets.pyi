from collections.abc import Mapping, Sequence

from torch.utils.data import IterableDataset as TorchStream

class IterableDataset(TorchStream[dict[str, list[int]]]):
    def shuffle(self, seed: int, buffer_size: int) -> IterableDataset: ...

class Dataset:
    @classmethod
    def from_list(cls, mapping: Sequence[Mapping[str, object]]) -> Dataset: ...
    def to_iterable_dataset(self) -> IterableDataset: ...
