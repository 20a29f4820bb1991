"""Writing in the background, from copies that later steps cannot change."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from fnloop._checkpoint.saving.pinned import Blocks


class AsyncWriter:
    """One run's writer. It holds one copy of each tensor, in buffers that it uses again."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._writes: list[Future[None]] = []
        self._buffers: dict[Hashable, Tensor] = {}
        self._pinned = Blocks()
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def stage(self, slot: Hashable, tensor: Tensor) -> Tensor:
        """A copy on the host, valid until the next `wait`. Tied tensors share theirs."""
        tensor = tensor.detach()
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.to("cpu", copy=True)
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if memory not in self._copies:
            buffer = self._buffers.get(slot)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = (
                    self._pinned.empty_like(tensor)
                    if tensor.is_cuda
                    else torch.empty_like(tensor, device="cpu")
                )
                self._buffers[slot] = buffer
            # The source is held too, so that no other tensor can take its address meanwhile.
            self._copies[memory] = (buffer.copy_(tensor, non_blocking=tensor.is_cuda), tensor)
        return self._copies[memory][0]

    def submit(self, write: Callable[[], None], on_failure: Callable[[], None]) -> None:
        """Start writing all that was staged."""
        for device in {source.device for _, source in self._copies.values() if source.is_cuda}:
            torch.cuda.synchronize(device)
        self._copies.clear()

        self._thread = self._thread or ThreadPoolExecutor(1, "fnloop-checkpoint")
        future = self._thread.submit(write)
        self._writes.append(future)
        future.add_done_callback(lambda done: on_failure() if done.exception() else None)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writes and self._writes[0].done():
            self.wait()

    def wait(self) -> None:
        while self._writes:
            self._writes[0].exception()  # This waits first, so that Ctrl-C cannot drop the write.
            self._writes.pop(0).result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._thread:
                self._thread.shutdown()
            self._buffers, self._pinned = {}, Blocks()
