"""Each row's own loss in a batch."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from fnloop._distributed import collectives
from fnloop._distributed.evaluating import evaluating
from fnloop._language.groups import Group
from fnloop._state.baseline import Baseline, memory_of
from fnloop._state.objects.stateful import Updater
from fnloop._state.traversal import reached
from fnloop._torch import rows
from fnloop._torch.losses import Watch
from fnloop._torch.outputs import amount, loss_of


def losses_by_row(
    step: object, call: Callable[[object], object], batch: object, names: Sequence[object] | None
) -> list[tuple[object, float]]:
    """All ranks' rows, the worst first. The models are in eval mode, so no row affects another.

    Of a `train_step`, only the forward function runs. What a row changes is undone after it.
    """
    batches = batch if isinstance(batch, Group) else [batch]
    pieces = [piece for each in batches for piece, _ in rows.split(each, 1)]
    most = max(collectives.gather(len(pieces)))  # A sharded model needs all ranks in each pass.
    with ExitStack() as stack:
        stack.enter_context(evaluating((), (), step))
        watch = stack.enter_context(Watch())
        unchanged: set[Hashable] = set()
        if isinstance(step, Updater):
            call = step.forward
            models = reached(nn.Module, step)
            unchanged = {memory_of(p) for model in models for p in model.parameters(False)} - {None}
        else:
            stack.enter_context(torch.enable_grad())
        undo = Baseline([("", step)], copies=True, saved=unchanged).reset
        stack.callback(undo)
        losses = []
        for index, piece in enumerate((pieces + pieces[:1] * most)[:most]):
            loss = loss_of(call(piece))
            has_no_target = watch.denominator(loss, index, 1) == 0
            losses.append(0.0 if has_no_target else float(amount(loss, "the step")))
            undo()
    own = [*zip(names or range(len(pieces)), losses[: len(pieces)], strict=False)]
    found = [row for each in collectives.gather(own) for row in each]
    return sorted(found, key=lambda row: -row[1] if math.isfinite(row[1]) else -math.inf)
