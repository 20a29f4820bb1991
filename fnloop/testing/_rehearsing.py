"""The rehearsal of a function, inside a test."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fnloop import _arguments as arguments
from fnloop._debug.rehearsal import driver, launch
from fnloop._debug.rehearsal.protection import protected
from fnloop._debug.rehearsal.records import Attempt, Cut, Instructions, Size
from fnloop._process import scratch


def check_resume(
    train: Callable[[Path], object], *, iterations: int = 5, epochs: int = 3, batches: int = 3
) -> None:
    """Rehearse `train(folder)` in this process. Raise `AssertionError` unless it resumes exactly.

    The function is called several times. Each time it must build its objects anew, and run a loop
    with a checkpoint plan in that folder. The other arguments are those of `rehearse`.

    Raises:
        AssertionError: With the rehearsal's report.

    Example:
        >>> def train(folder):
        ...     fl.Loop(abs).run(range(9), fl.checkpoint(folder, {}, resume=True), epochs=3)
        >>> testing.check_resume(train)
    """
    example = "testing.check_resume(lambda folder: train(folder, lr=0.1))"
    arguments.function(train, "The argument of check_resume()", ("folder",), example)
    size, name = Size(iterations, epochs, batches), arguments.label_of(train)
    result = driver.rehearse(name, partial(_attempt, train), size, lambda title: None)
    if result.status:
        raise AssertionError(result.report)


def _attempt(train: Callable[[Path], object], folder: Path) -> Attempt:
    from fnloop._torch.randomness import kept_random_state

    failure = None
    with (
        kept_random_state(),
        protected(folder.parent),
        scratch.rehearsing(folder) as attempt,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", arguments.LoopWarning)
        launch.seed(Instructions.read(folder).seed)
        attempt.stores.mkdir(exist_ok=True)
        try:
            train(attempt.stores)
        except Cut:
            pass
        except Exception as error:
            failure = launch.traceback_of(error)
    said = [str(each.message) for each in caught if each.category is arguments.LoopWarning]
    return Attempt(folder, failure, said)
