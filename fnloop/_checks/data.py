"""Data that cannot last the run."""

from fnloop._data import sources
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.snapshot import Phase
from fnloop._torch import ranks


def require_enough(job: RunConfig) -> None:
    sources.require_iterable(job.data, "loop.run(DataLoader(dataset, batch_size=32), epochs=10)")
    if not any(length != 0 for length in ranks.gather(sources.length_of(job.data))):
        raise sources.no_batches()
    epochs = job.limits.epochs or 1
    passes = epochs - job.start.clock.epoch + (job.start.phase is Phase.IN_EPOCH)
    if passes > 1 and job.epoch_length is None and sources.is_one_shot(job.data):
        raise ValueError(
            f"The data is a {type(job.data).__name__}, which can be read only once, but "
            f"epochs={epochs}. Pass data that can be read again, as in loop.run(list(data), "
            f"epochs={epochs}), or cut the stream into epochs with epoch_length=."
        )
