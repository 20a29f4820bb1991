"""Keeping a group's memory from growing with its length.

Handlers see a group's outputs after its last batch. So that large tensors need not be kept until
then, the metrics read each batch's output at once, and the tensors that no handler names are freed.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, TypeAlias

import attrs
from torch import Tensor

from fnloop._interpreter.protocols import Service
from fnloop._interpreter.result import Result
from fnloop._interpreter.run import Run
from fnloop._language.clock import Status
from fnloop._language.events import Events
from fnloop._language.groups import Group
from fnloop._language.moments import AfterStep, Moment
from fnloop._language.plan import Fold, Handler
from fnloop._process import memory
from fnloop._state import kinds
from fnloop._state.objects.stateful import Host, Updater
from fnloop._state.traversal import names_in_reach
from fnloop._torch.nested import children, map_tensors, tensors_in, walk, with_children
from fnloop._torch.outputs import Absent

MOST_BYTES: Final = 2**23
"""Of one field of the output, over the whole group."""

Select = Callable[[Any, Any], object]
_Reader: TypeAlias = "Handler[Any, Any] | Fold[Any, Any, Any]"


@attrs.frozen(eq=False)
class Measuring:
    """The function of a metric's fold or handler, which takes its values from `selected`."""

    fn: Callable[..., Any]
    select: Select
    early: Callable[[Moment, object], object] = lambda moment, value: value
    """Makes a value small, if it is selected before the group's end."""

    def __call__(self, *given: object) -> Any:
        return self.fn(*given)


def selected(select: Select, moment: AfterStep[Any, Any]) -> list[tuple[AfterStep[Any, Any], Any]]:
    """Each of the moment's parts, with the value for it."""
    parts, group = moment.parts, moment.batch
    if type(group) is not Group:
        return [(moment, select(group, moment.output))] if parts else []
    if parts == (moment,) and len(group) > 1:
        _refuse_a_partial_output(group, moment.output)
        return [(moment, select(group, moment.output))]
    early = group._early
    return [
        (part, early[select, n] if (select, n) in early else select(part.batch, part.output))
        for n, part in enumerate(parts)
    ]


def _refuse_a_partial_output(group: Group[object], output: object) -> None:
    last = group._outputs[-1] if group._outputs else None
    of_the_last = {id(each) for each in walk(last) if isinstance(each, Tensor) and each.ndim}
    if not of_the_last.isdisjoint(map(id, walk(output))):
        raise ValueError(
            "The step changed the output of a group whose tensors have different shapes, so "
            "metrics would see only its last batch. Make the change in the forward function, or "
            "give each batch's output with group.report(outputs, joined)."
        )


class StepService(Service):
    """Tells the loop's step, if that is a `train_step`, what the run needs of it."""

    def open(self, run: Run) -> None:
        self._run, self._step = run, run.config.step
        self._names: tuple[list[_Reader], set[str]] = ([], set())
        if isinstance(self._step, Updater):
            self._step.reducer = self

    def finish(self, result: Result) -> None:
        is_whole = result.status is Status.FINISHED and not self._run.config.start.clock.iteration
        if isinstance(self._step, Updater) and is_whole:
            self._step.at_the_end()

    def close(self, error: BaseException | None) -> None:
        if isinstance(step := getattr(self, "_step", None), Updater):
            step.reducer = None

    def of_a_batch(self, group: Group[Any], index: int, output: Any) -> Any:
        if (readers := self._readers(output, len(group))) is None:
            return output
        moment = self._run.clock.moment(Moment, Events.ITERATION_STARTED)
        for each in [part.fn for part in readers if isinstance(part.fn, Measuring)]:
            group._early[each.select, index] = each.early(moment, each.select(group[index], output))
        return self._without_unnamed(output, len(group), readers)

    def of_a_piece(self, piece: Any, pieces: int, output: Any) -> Any:
        """Metrics read the whole batch's output, so they must do without what is freed."""
        if (readers := self._readers(output, pieces)) is None:
            return output
        small = self._without_unnamed(output, pieces, readers)
        selects = [part.fn.select for part in readers if isinstance(part.fn, Measuring)]
        with suppress(Exception):  # The metric will show any error that has another cause.
            if not any(type(each) is Absent for each in walk([s(piece, small) for s in selects])):
                return small
        return output

    def _readers(self, output: object, number: int) -> list[_Reader] | None:
        """The handlers that will see the output, if anything in it is worth freeing."""
        large = [each for each in tensors_in(output) if _is_large(each, number)]
        # Another library's handlers may read anything.
        has_a_host = any(isinstance(each, Host) for each in self._run.state.live.values())
        if has_a_host or not (large and children(output)):
            return None
        if any(each.is_cpu for each in large):
            memory.release_freed()
        parts = (part for part in self._run.plans.parts() if isinstance(part, Handler | Fold))
        return [part for part in parts if Events.ITERATION_COMPLETED in part.when.events]

    def _without_unnamed(self, output: object, number: int, readers: list[_Reader]) -> object:
        if self._names[0] != readers:
            others = [part.fn for part in readers if not isinstance(part.fn, Measuring)]
            self._names = (readers, {*names_in_reach(*others)})
        names = self._names[1]
        by_position = not names.isdisjoint(("output", "parts"))

        def kept(key: object, value: object) -> object:
            if key in names or (type(key) is int and by_position):
                return value
            freed: Any = Absent(
                f"The output's {key!r} is large and no handler's code names it, so it was freed "
                "after each forward pass. To have it kept, read it by its name, as in "
                "moment.output.prediction; or measure it with fl.mean, fl.metric or fl.collect."
            )
            return map_tensors(lambda each: freed if _is_large(each, number) else each, value)

        fields = children(output) or {}
        return with_children(output, {key: kept(key, value) for key, value in fields.items()})


def _is_large(tensor: Tensor, number: int) -> bool:
    return kinds.size_of(tensor) * number > MOST_BYTES
