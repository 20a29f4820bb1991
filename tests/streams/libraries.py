"""Each library's data over local files."""

import contextlib
import functools
import gc
import os

import numpy as np
import torch
from data.resuming import Counting
from torch.utils.data import DataLoader, default_collate

# Beside a CPU build of torch, PyPI's torchvision lacks its operators, and fails to import.
for name in ("nms", "qnms"):
    with contextlib.suppress(RuntimeError):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def share():
    """Under torchrun, the libraries read the ranks from these variables."""
    if not torch.distributed.is_initialized():
        return 0, 1
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    return rank, size


def write(folder, rows, in_a_file=8):
    from litdata.streaming import Cache
    from streaming import MDSWriter

    np.save(folder / "rows.npy", np.array(rows))
    with MDSWriter(
        out=str(folder / "mds"), columns={"n": "int"}, size_limit=64 * in_a_file
    ) as writer:
        for n in rows:
            writer.write({"n": n})
    cache = Cache(str(folder / "lit"), chunk_size=in_a_file)
    for index, n in enumerate(rows):
        cache[index] = {"n": n}
    cache.done()
    cache.merge()
    return folder


class Rows:
    def __init__(self, folder):
        self.rows = np.load(folder / "rows.npy")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def __repr__(self):
        return "Rows"  # Grain compares this with the saved state's.


def grain_dataset(folder, workers, counts=os.devnull, size=4):
    import grain

    rank, world = share()
    rows = grain.MapDataset.source(Rows(folder)).shuffle(seed=0)[rank::world]
    batches = rows.batch(size).map(Counting(counts))
    data = batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))
    return data.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else data


def grain_loader(folder, workers, counts=os.devnull, size=4):
    import grain

    class Counted(grain.transforms.Map):
        def map(self, batch):
            return Counting(counts)(batch)

    rows, shards = Rows(folder), grain.sharding.ShardOptions(*share())
    return grain.DataLoader(
        data_source=rows,
        sampler=grain.samplers.IndexSampler(len(rows), shards, True, num_epochs=1, seed=0),
        operations=[grain.transforms.Batch(size), Counted()],
        worker_count=workers,
        read_options=grain.ReadOptions(num_threads=2, prefetch_buffer_size=4),
    )


def litdata_loader(folder, workers, counts=os.devnull, size=4):
    import litdata

    share()
    dataset = litdata.StreamingDataset(str(folder / "lit"), shuffle=True, seed=1)
    collate = Counting(counts, default_collate)
    return litdata.StreamingDataLoader(
        dataset, batch_size=size, num_workers=workers, collate_fn=collate
    )


def mosaic_loader(folder, workers, counts=os.devnull, size=4, *, plain=False):
    import streaming
    from streaming.base.util import clean_stale_shared_memory

    share()
    gc.collect()
    clean_stale_shared_memory()  # In a new process there would be none.
    dataset = streaming.StreamingDataset(local=str(folder / "mds"), shuffle=True, batch_size=size)
    kind = DataLoader if plain else streaming.StreamingDataLoader
    return kind(dataset, size, num_workers=workers, collate_fn=Counting(counts, default_collate))


LIBRARIES = {
    "Grain's dataset": grain_dataset,
    "Grain's loader": grain_loader,
    "litdata": litdata_loader,
    "MosaicML's loader": mosaic_loader,
    "MosaicML in torch's loader": functools.partial(mosaic_loader, plain=True),
}
