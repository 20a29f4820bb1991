"""What the learning-rate finder measured, and the rate that it suggests."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import attrs
from torch import Tensor
from torch.optim import Optimizer

from fnloop import _arguments as arguments
from fnloop._interpreter.result import Result
from fnloop._plots import new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@attrs.frozen
class Sweep:
    """The smoothed loss at each rate that was tried."""

    rates: tuple[float, ...]
    losses: tuple[float, ...]
    reason: str
    """Why the sweep ended."""

    @classmethod
    def of(cls, result: Result) -> Self:
        """The sweep of a run with `lr_finder` attached."""
        history = result.history
        if "lr_finder/rate" not in history:
            raise ValueError("This run had no sweep. Attach fl.lr_finder(...) before the run.")
        rates, losses = (history[f"lr_finder/{name}"] for name in ("rate", "loss"))
        return cls(tuple(p.value for p in rates), tuple(p.value for p in losses), result.reason)

    @property
    def suggestion(self) -> float:
        """The rate at which the loss falls fastest, before it reaches its lowest."""
        index = self._steepest()
        if index is None:
            raise ValueError(
                f"The loss never fell in these {len(self.rates)} steps ({self.reason}), so there "
                "is no rate to suggest. Run with until_stopped=True, widen start= and end=, and "
                "check that the model can learn from this data."
            )
        return self.rates[index]

    def apply(self, optimizer: Optimizer) -> None:
        """Give the first group the suggested rate. The others keep their ratio to it."""
        example = "sweep.apply(optimizer)"
        arguments.instance(optimizer, Optimizer, "The optimizer", "a torch optimizer", example)
        if any("initial_lr" in group for group in optimizer.param_groups):
            raise ValueError(
                "The optimizer has a scheduler, which keeps the rates that it began with. "
                "Build the optimizer anew with lr=sweep.suggestion, and then its scheduler."
            )
        rate_setter(optimizer)(self.suggestion)

    def plot(self, axes: Axes | None = None) -> Axes:
        """Draw the curve and the suggestion, on new axes or these. It needs the extra `plot`."""
        axes = axes or new_figure().add_subplot()
        axes.plot(self.rates, self.losses)
        axes.set(xscale="log", xlabel="learning rate", ylabel="smoothed loss")
        if (index := self._steepest()) is not None:
            rate = self.rates[index]
            axes.plot(rate, self.losses[index], "o", label=f"suggestion: {rate:.2g}")
            axes.legend()
            # A diverged loss would flatten the part that matters.
            low, high = min(filter(math.isfinite, self.losses)), max(self.losses[: index + 1])
            axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)
        return axes

    def _steepest(self) -> int | None:
        losses = [loss if math.isfinite(loss) else math.inf for loss in self.losses]
        # The first few averages are mostly noise, and so is the slope between neighbours.
        settled, reach = len(losses) // 10, max(len(losses) // 25, 1)
        lowest = min(range(settled, len(losses)), key=losses.__getitem__)
        # Only the descent that leads there counts: the last stretch below the usual level.
        earlier = sorted(losses[settled : lowest + 1])
        usual = earlier[len(earlier) * 3 // 4]
        top = max(index for index in range(settled, lowest + 1) if losses[index] >= usual)
        falls = {
            index: losses[max(index - reach, settled)] - losses[min(index + reach, lowest)]
            for index in range(max(top - reach, settled), lowest)
        }
        return max(falls, key=falls.__getitem__, default=None)


def rate_setter(optimizer: Optimizer) -> Callable[[float], None]:
    """Sets the first group's rate, and keeps the others at the ratio to it that they have now."""
    groups = optimizer.param_groups
    rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
    ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]

    def set_rates(rate: float) -> None:
        for group, ratio in zip(groups, ratios, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * ratio)
            else:
                group["lr"] = rate * ratio

    return set_rates
