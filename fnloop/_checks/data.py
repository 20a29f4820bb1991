"""Data that cannot last the run."""

from fnloop._data import sources
from fnloop._data.draws import Draws
from fnloop._distributed import collectives
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.snapshot import Phase


def require_enough(config: RunConfig) -> None:
    sources.require_iterable(config.data, "loop.run(DataLoader(dataset, batch_size=32), epochs=10)")
    if not any(length != 0 for length in collectives.gather(sources.length_of(config.data))):
        raise sources.no_batches()
    inner, limits = sources.root(config.data), config.limits
    is_endless = isinstance(inner, Draws) and not (inner.length or config.epoch_length)
    if is_endless and limits.epochs and not (limits.iterations or limits.samples):
        raise ValueError(
            "fl.draws(fn) never ends, so neither would this run's first epoch. Pass iterations= or "
            "until_stopped=True to run(), or give an epoch a length: fl.draws(fn, length=200)."
        )
    epochs = config.limits.epochs or 1
    passes = epochs - config.start.clock.epoch + (config.start.phase is Phase.IN_EPOCH)
    if passes > 1 and config.epoch_length is None and sources.is_one_shot(config.data):
        raise ValueError(
            f"The data is a {type(config.data).__name__}, which can be read only once, but "
            f"epochs={epochs}. Pass data that can be read again, as in loop.run(list(data), "
            f"epochs={epochs}), or cut the stream into epochs with epoch_length=."
        )
