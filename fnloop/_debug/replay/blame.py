"""Each row's own loss in a batch."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from fnloop._distributed import collectives
from fnloop._distributed.evaluating import evaluating
from fnloop._language.groups import Group
from fnloop._state.baseline import Baseline
from fnloop._state.objects.stateful import Updater
from fnloop._torch import rows
from fnloop._torch.losses import Watch
from fnloop._torch.outputs import amount, loss_of


def losses_by_row(
    step: object, call: Callable[[object], object], batch: object, names: Sequence[object] | None
) -> list[tuple[object, float]]:
    """All ranks' rows, the worst first. The models are in eval mode, so no row affects another.

    Of a `train_step`, only the forward function runs. Any other step is undone after each row.
    """
    batches = batch if isinstance(batch, Group) else [batch]
    pieces = [piece for each in batches for piece, _ in rows.split(each, 1)]
    most = max(collectives.gather(len(pieces)))  # A sharded model needs all ranks in each pass.
    with ExitStack() as stack:
        stack.enter_context(evaluating((), (), step))
        watch, undo = stack.enter_context(Watch()), None
        if isinstance(step, Updater):
            call = step.forward
        else:
            stack.enter_context(torch.enable_grad())
            undo = Baseline([("", step)], copies=True).reset
        losses = []
        for index, piece in enumerate((pieces + pieces[:1] * most)[:most]):
            loss = loss_of(call(piece))
            has_no_target = watch.denominator(loss, index, 1) == 0
            losses.append(0.0 if has_no_target else float(amount(loss, "the step")))
            if undo:
                undo()
    own = [*zip(names or range(len(pieces)), losses[: len(pieces)], strict=False)]
    found = [row for each in collectives.gather(own) for row in each]
    return sorted(found, key=lambda row: -row[1] if math.isfinite(row[1]) else -math.inf)
