"""A shuffle buffer that resumes with no sample lost or repeated."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch.utils.data import IterableDataset

from fnloop import _arguments as arguments
from fnloop._data import adapters, sources
from fnloop._data.bases import Resumable
from fnloop._torch.randomness import drawn_seed

T = TypeVar("T")


def shuffled(stream: Iterable[T], buffer_size: int) -> IterableDataset[T]:
    """The stream's samples in a random order, through a buffer that checkpoints save.

    Each pass draws its seed from torch's global generator. Give the result to a `DataLoader`, or
    with workers to torchdata's `StatefulDataLoader`.

    Args:
        stream: With a state of its own, as a streaming `datasets` dataset has, it resumes at once.
            Any other is read again up to its position.
        buffer_size: The number of samples that are held. They must be plain data.

    Example:
        >>> sorted(fl.shuffled(range(5), 3))
        [0, 1, 2, 3, 4]
    """
    example = "DataLoader(fl.shuffled(stream, 10_000), batch_size=32)"
    sources.require_iterable(stream, example)
    if isinstance(stream, IterableDataset) and any(
        adapters.is_from(each, stream) for each in ("litdata", "streaming")
    ):
        raise TypeError(
            f"A {type(stream).__name__} shuffles and resumes by itself. Pass it shuffle=True, and "
            "use its library's StreamingDataLoader."
        )
    return _Shuffled(adapters.adapted(stream), arguments.whole(buffer_size, "buffer_size", example))


class _Shuffled(Resumable, IterableDataset[T], Generic[T]):
    source: Iterable[T]

    def __init__(self, source: Iterable[T], size: int) -> None:
        self.source, self._size = source, size
        self.asks_for_replay = sources.stateful(source) is None
        self._pass: dict[str, Any] = {}
        """Its buffer, its seed, the number of samples given, and whether the source has ended."""
        self._is_loaded = False

    def __iter__(self) -> Iterator[T]:
        if not self._is_loaded:
            self._pass = {"buffer": [], "seed": drawn_seed(), "given": 0, "drained": False}
        self._is_loaded = False
        return self._samples(self._pass, iter(() if self._pass["drained"] else self.source))

    def _samples(self, state: dict[str, Any], rest: Iterator[T]) -> Iterator[T]:
        buffer: list[T] = state["buffer"]
        while True:
            while len(buffer) < self._size and not state["drained"]:
                try:
                    buffer.append(next(rest))
                except StopIteration:
                    state["drained"] = True
            if not buffer:
                return
            index = _mixed(state["seed"] << 32, state["given"]) % len(buffer)
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
            state["given"] += 1
            yield buffer.pop()

    def state_dict(self) -> dict[str, object]:
        if self.asks_for_replay:
            return {}
        holder = sources.stateful(self.source)
        assert holder is not None
        own = self._pass | {"buffer": [*self._pass["buffer"]]} if self._pass else {}
        return {"pass": own, "source": holder.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (holder := sources.stateful(self.source)) is None or not state:
            return
        holder.load_state_dict(state["source"])
        own, self._is_loaded = state["pass"], bool(state["pass"])
        self._pass = own | {"buffer": [*own["buffer"]]} if own else {}
        if own and own["drained"]:
            adapters.leave_the_pass(self.source, finished=True)

    def leave_the_pass(self, *, finished: bool) -> None:
        if self._is_loaded and not self._pass["drained"]:
            adapters.leave_the_pass(self.source, finished=False)
        self._is_loaded = False


def _mixed(seed: int, number: int) -> int:
    """A random number that depends on these two alone, so that they are the generator's state."""
    digest = hashlib.blake2b((seed + number).to_bytes(16), digest_size=8).digest()
    return int.from_bytes(digest)
