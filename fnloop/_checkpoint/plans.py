"""The plans that keep the latest checkpoints, and the best."""

import math
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Final, get_args

import attrs

from fnloop import _arguments as arguments
from fnloop._arguments import Mode
from fnloop._checkpoint.contents import configs, objects
from fnloop._checkpoint.specs import BeforeSave, BestSpec, Changes, CheckpointSpec, Save
from fnloop._checkpoint.stores.remote import Place, store_to_write
from fnloop._language.clock import Clock
from fnloop._language.events import Events, Trigger, published, require_trigger
from fnloop._language.filters import Filter, Reads, never, require_filter
from fnloop._language.moments import Moment
from fnloop._language.plan import AnyPlan, Handler, Plan, Stage, plan
from fnloop._language.primitives import on
from fnloop._process import scratch
from fnloop._process.signals import require_catchable

_SECONDS_BETWEEN_SAVES: Final = 600.0


def checkpoint(
    to: Place,
    state: Mapping[str, object] | None = None,
    *,
    resume: bool,
    when: Trigger[Moment] | None = None,
    keep: int | None = 2,
    also_keep: Filter = never,
    signals: Iterable[int] = (),
    changes: Changes = "refuse",
    unsaved: Iterable[object] = (),
    config: object = None,
) -> Plan[object, object]:
    """Save whatever the run has changed, so that it can resume bit for bit.

    It also saves at the end, on `Suspend` and on a signal, but never after an error.

    Args:
        to: A folder, an fsspec URL or a `Store`.
        state: Objects, dicts, lists, tensors, arrays or frames, each under its key in the file. The
            default is the models that train and their optimizers, schedulers and scalers. Whatever
            else the run changes is saved in any case.
        resume: Whether to resume from the newest file. `False` refuses an occupied folder.
        when: When to save. The file is taken at the next boundary. The default is at each epoch's
            end, and whenever ten minutes have passed since the last save.
        keep: How many files to keep, or `None` for all.
        also_keep: At the iterations that this filter holds for, as `every(1000)` may, the run saves
            too, and keeps those files for good.
        signals: Those that save and exit, besides SIGTERM, SIGHUP and Ctrl-C.
        changes: What to do if the script differs from the saved run's: in the config, the
            keys, the data, or the settings of an optimizer or scheduler; or, once the run is over,
            in the seed or a model. "ignore" goes on with the saved settings, and "apply" with the
            new ones.
        unsaved: Objects to leave out, with all that is reached only through them.
        config: The script's settings, to keep in the file: a dict, dataclass, attrs object,
            `Namespace` or OmegaConf node. Passwords, tokens and keys are hidden.

    Raises:
        FileExistsError: In the run, if the folder has another run's files.
        ValueError: In the run, if the script differs from the saved run's.
        TypeError: In the run, if it changes something that cannot be saved.
        FloatingPointError: In the run, at a save that finds that weights are no longer finite.

    Example:
        >>> saving = fl.checkpoint("runs/a", {"model": nn.Linear(2, 1)}, resume=True)
        >>> first = fl.Loop(print).run(["a step"], saving, epochs=1)
        a step
        >>> resumed = fl.Loop(print).run(["a step"], saving, epochs=2)
        a step
    """
    example = 'fl.checkpoint("runs/a", {"model": model, "optimizer": optimizer}, resume=True)'
    arguments.instance(resume, bool, "resume", "True or False", example)
    longest_gap = _SECONDS_BETWEEN_SAVES if when is None else math.inf
    when = Events.EPOCH_COMPLETED if when is None else when
    require_trigger(when, "when")
    if Events.FAILED in when.events:
        raise ValueError(
            "No checkpoint follows an error, as it could hold half a step. Drop Events.FAILED, and "
            "save more often: when=Events.ITERATION_COMPLETED(every(seconds=600))."
        )
    if changes not in get_args(Changes):
        raise ValueError(f'changes must be "refuse", "ignore" or "apply", got {changes!r}.')
    require_filter(also_keep, "also_keep")
    if also_keep._reads is not Reads.COUNT:
        raise ValueError(
            f"also_keep knows only a file's iteration, which {also_keep!r} does not go by. "
            "For example: also_keep=every(1000)"
        )
    arguments.instance(unsaved, Iterable, "unsaved", "a list", "unsaved=[scheduler]")
    spec = CheckpointSpec(
        store_to_write(to),
        objects.named({} if state is None else state, example),
        finds_objects=state is None,
        keep=None if keep is None else arguments.whole(keep, "keep", "keep=2"),
        also_keep=also_keep,
        longest_gap=longest_gap,
        resume=resume or bool((attempt := scratch.current()) and attempt.resumes),
        signals=(signal.SIGTERM, signal.SIGINT, *_signals(signals)),
        changes=changes,
        unsaved=tuple(unsaved),
        config=None if config is None else configs.plain(config),
    )
    return plan(spec, on(when, _Saving(spec), label="checkpoint", stage=Stage.REPORT))


@attrs.frozen(eq=False)
class _Saving:
    spec: CheckpointSpec

    def __call__(self, moment: Moment) -> Save:
        return Save(self.spec)


def asks_for_saves(part: AnyPlan) -> bool:
    return isinstance(part, Handler) and isinstance(part.fn, _Saving)


def has_a_fallback(part: AnyPlan) -> bool:
    """Whether it is a checkpoint's handler that need never fire, as the time causes saves too."""
    fn = part.fn if isinstance(part, Handler) else None
    return isinstance(fn, _Saving) and fn.spec.longest_gap < math.inf


def keep_best(
    to: Place,
    state: Mapping[str, object] | None = None,
    metric: str = "",
    *,
    mode: Mode,
    keep: int = 1,
) -> Plan[object, object]:
    """Keep the files with the best final values of a metric. NaN never counts.

    Args:
        to: A folder, an fsspec URL or a `Store`. It may be the one that `checkpoint` uses.
        state: The objects, each under its key in the file. The default is the models.
        metric: Its name and value go into the file's name.
        mode: Whether "min" or "max" is best. Of equal values, the earlier is better.
        keep: How many files to keep.

    Raises:
        FileExistsError: In the run, if the folder has another run's best files.

    Example:
        >>> best = fl.keep_best("runs/a", {"model": nn.Linear(2, 1)}, "loss", mode="min")
        >>> result = fl.Loop(float).run([1, 2], fl.mean("loss", abs), best)
    """
    example = 'fl.keep_best("runs/a", {"model": model}, "val/accuracy", mode="max", keep=2)'
    if isinstance(state, str):
        raise TypeError(f'Name the metric: fl.keep_best(to, metric={state!r}, mode="{mode}").')
    when = published(arguments.text(metric, "The metric's name", example))
    spec = BestSpec(
        store_to_write(to),
        objects.named({} if state is None else state, example),
        finds_objects=state is None,
        keep=arguments.whole(keep, "keep", example),
        metric=metric,
        mode=arguments.direction(mode),
    )
    asking = on(
        when, lambda moment: Save(spec, moment.value), label="keep_best", stage=Stage.REPORT
    )
    return plan(spec, asking)


def before_save(fn: Callable[[Mapping[str, object], Clock], object]) -> Plan[object, object]:
    """Call `fn(state, clock)` on every rank before each checkpoint or best file is taken.

    `state` has the objects of the plan that is about to save. If `fn` raises, no file is written
    and the error ends the run.

    Example:
        >>> saying = fl.before_save(lambda state, clock: print(clock.iteration))
        >>> saving = fl.checkpoint("runs/a", {}, resume=True, when=Events.COMPLETED)
        >>> result = fl.Loop(abs).run([1, 2], saving, saying)
        2
    """
    example = "fl.before_save(lambda state, clock: print(clock.iteration, [*state]))"
    arguments.function(fn, "The argument of before_save()", ("state", "clock"), example)
    return BeforeSave(fn)


def _signals(signals: Iterable[int]) -> list[int]:
    arguments.instance(signals, Iterable, "signals", "a list", "signals=[signal.SIGUSR1]")
    numbers = [*signals]
    for number in numbers:
        require_catchable(number, "signals=[signal.SIGUSR1]")
    return numbers
