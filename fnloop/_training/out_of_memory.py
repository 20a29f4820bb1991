"""`micro_batch="auto"`: repeating an iteration in smaller pieces when memory runs out.

A rank that fails must not leave the others inside a collective. So before each one, the ranks
confirm on the host that all have come so far, and all begin again together if one has not.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import copy_context
from types import SimpleNamespace
from typing import Final, TypeVar

import torch
from torch import nn

from fnloop import _arguments as arguments
from fnloop._data.generators import around, generators_in
from fnloop._distributed import collectives, ddp
from fnloop._distributed.layout import tensor_parallel_ranks
from fnloop._state.objects.stateful import saved_buffers
from fnloop._torch import compat, ranks
from fnloop._torch.nested import tensors_in
from fnloop._torch.randomness import GlobalsWatch, RandomState
from fnloop._training.update import Update

T = TypeVar("T")

_FIXED: Final = "Pass a number, as in micro_batch=4."


class MicroBatchSize(SimpleNamespace):
    """As a namespace, it is saved with whatever else the run has changed."""

    value: int | None


class _ElsewhereError(Exception):
    """Another rank has run out of memory."""


class Halving:
    def __init__(self, forward: object, model: nn.Module, update: Update) -> None:
        self.size = MicroBatchSize(value=None)
        self._model, self._update = model, update
        self._with_buffers = [each for each in model.modules() if compat.buffers_of(each)]
        self._generators = generators_in(around((), [("", forward), ("", model)]).nodes.values())
        self._watch = GlobalsWatch()
        self._replicated, self._sharded = ddp.replicated([model]), ddp.sharded([model])
        self._failed: bool = False
        """Whether the latest confirmation has told of a failure."""
        if ranks.world()[1] > 1:
            _refuse_unseen_collectives(model)

    def repeated(
        self,
        attempt: Callable[[int | None, Callable[[], None] | None], T],
        batches: list[object],
        longest: int,
        *,
        together: bool,
    ) -> T:
        """`attempt` takes the size, and on several ranks the function that confirms."""
        for wrapper in self._replicated if together else ():
            ddp.synchronise_buffers(wrapper)
        random = RandomState.capture(self._generators, watch=self._watch)
        put_back = saved_buffers(self._with_buffers)
        inputs = [(each, compat.version_of(each)) for each in tensors_in(batches)]
        while True:
            self._failed, cause = False, ""
            try:
                return self._attempted(attempt, together=together)
            except Exception as error:
                if not (self._failed or compat.is_out_of_memory(error)):
                    raise
                cause = "" if self._failed else str(error)
            # Only now has the error let go of the activations.
            tried = min(self.size.value or longest, longest)
            if together and not self._failed:
                collectives.exchange([True])
            if together:
                rows = collectives.gather((tried, cause))
                tried, cause = max((row for row in rows if row[1]), default=rows[0])
            self._halve(tried, cause)
            if any(compat.version_of(each) != version for each, version in inputs):
                raise RuntimeError(
                    "Memory ran out, but the batch cannot be repeated, as the forward function has "
                    "changed its tensors in place. Write x = x / 255 in place of x /= 255."
                )
            inner = {id(each) for outer in self._sharded for each in [*outer.modules()][1:]}
            for root in [each for each in self._sharded if id(each) not in inner]:
                root.reset_iter_state()
            self._update.zero_grad()
            put_back()
            random.restore(self._generators)
            gc.collect()
            torch.cuda.empty_cache()

    def _attempted(
        self, attempt: Callable[[int | None, Callable[[], None] | None], T], *, together: bool
    ) -> T:
        if not together:
            return attempt(self.size.value, None)
        context = copy_context()  # A GPU's backward pass runs on another thread.

        def confirm() -> None:
            self._failed = any(each for (each,) in context.run(collectives.exchange, [False]))
            if self._failed:
                raise _ElsewhereError

        with ExitStack() as stack:
            for module in self._sharded:
                stack.enter_context(compat.before_fsdp_collectives(module, confirm))
            result = attempt(self.size.value, confirm)
        for wrapper in self._replicated:
            ddp.synchronise_gradients(wrapper)
        return result

    def _halve(self, tried: int, cause: str) -> None:
        if tried <= 1:
            raise torch.OutOfMemoryError(
                "Memory runs out even with one sample at a time. Use shorter or smaller samples, "
                "activation checkpointing, lower precision, or a smaller or sharded model. "
                f"torch says: {cause}"
            )
        self.size.value = -(-tried // 2)
        if ranks.world()[0] == 0:
            arguments.warn(
                f"Memory ran out with {tried} samples at a time. The iteration is repeated with "
                f"micro-batches of {self.size.value}, and the run keeps that size."
            )


def _refuse_unseen_collectives(model: nn.Module) -> None:
    has_sync_norm = any(isinstance(each, nn.SyncBatchNorm) for each in model.modules())
    if has_sync_norm or next(tensor_parallel_ranks(model), None):
        raise ValueError(
            'micro_batch="auto" does not work with SyncBatchNorm or tensor parallelism, where a '
            f"rank that runs out of memory would leave the others waiting. {_FIXED}"
        )
    if not all(hasattr(each, "reset_iter_state") for each in ddp.sharded([model])):
        raise ValueError(
            f"In torch {torch.__version__}, FSDP2 cannot go on after running out of memory. "
            f"{_FIXED} Or upgrade to torch 2.13."
        )
