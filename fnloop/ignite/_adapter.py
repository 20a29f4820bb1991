"""`adapt`: firing a stand-in engine's events from a loop's, and turning its flags into commands."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, Final

from fnloop import _arguments as arguments
from fnloop._data import sources
from fnloop._language.commands import EndEpoch, Publish, Stop, Suspend
from fnloop._language.events import Events
from fnloop._language.moments import AfterStep, BeforeStep, Failure, Moment
from fnloop._language.plan import Plan, plan
from fnloop._language.primitives import on, scope
from fnloop._state.objects import metric_attributes
from fnloop._state.objects.stateful import Host
from fnloop._torch.randomness import kept_random_state
from fnloop.ignite._engine import Engine, MirroredState, StandIn
from fnloop.ignite._engine import Events as Theirs
from fnloop.ignite._saving import HandlerStates

_BUILT_IN: Final = frozenset(vars(MirroredState()))
_Commands = tuple[Publish | Stop | Suspend | EndEpoch, ...]


def adapt(setup: Callable[[Engine], object], *, name: str | None = None) -> Plan[object, object]:
    """Run ignite's handlers and metrics as they are, and keep their state in checkpoints.

    Args:
        setup: Attaches them to an engine. It is called for each run, with a new stand-in.
        name: Tells two in one run apart. The default is from the function's name.

    Returns:
        A plan. What ignite's side puts in `engine.state.metrics` is published when an epoch or the
        run ends, and that dict shows the loop's own metrics too.

    Raises:
        NotImplementedError: In the run, for what a loop cannot honour, such as `set_data`.

    Example:
        >>> from ignite.metrics import Average
        >>> from fnloop.ignite import adapt
        >>> average = adapt(lambda engine: Average().attach(engine, "mean"))
        >>> fl.Loop(float).run([1, 3], average).metrics["mean"]
        2.0
    """
    example = 'adapt(lambda engine: Accuracy().attach(engine, "accuracy"))'
    arguments.function(setup, "The argument of adapt()", ("engine",), example)
    label = name or f"ignite {getattr(setup, '__name__', type(setup).__name__)}"
    held = scope(lambda moment: nullcontext(_Adapter(setup, moment)), name=label)
    when = Events.STARTED | Events.EPOCH_STARTED | Events.EPOCH_COMPLETED | Events.COMPLETED
    when |= Events.ITERATION_STARTED | Events.ITERATION_COMPLETED | Events.FAILED
    return plan(held, on(when, lambda moment: moment.resource(held).fire(moment), label=label))


class _Adapter(Host):
    def __init__(self, setup: Callable[[Engine], object], moment: Moment) -> None:
        self._engine = engine = StandIn()
        self._first = moment
        self._epoch_began = moment.seconds
        self._skips: set[str] = set()
        """ignite's events that a handler has asked to leave out."""
        self._mirror(moment)
        engine.state.dataloader = None  # The search for state need not go through the data.
        setup(engine)
        self._added = [*engine.added]
        self._states = HandlerStates(engine)

    def hosted(self) -> tuple[list[object], list[object]]:
        handlers = [(handler, held) for _, handler, held in self._added]
        return [*handlers], [self._engine, self._engine.state, *self._states.covered()]

    def fire(self, moment: Moment) -> _Commands:
        engine, state = self._engine, self._engine.state
        self._mirror(moment)
        if isinstance(moment, Failure):
            engine.fire_with(Theirs.EXCEPTION_RAISED, moment.error)
            return ()
        name, limits = getattr(moment.event, "name", ""), (state.max_epochs, state.max_iters)
        if name == "ITERATION_STARTED":
            state.iteration -= 1
            engine.fire_event(Theirs.GET_BATCH_COMPLETED)
            state.iteration += 1
        if name not in self._skips:
            engine.fire_event(Theirs[name])
        self._skips.discard(name)
        engine.refuse_other_events()
        replaced = type(moment) is BeforeStep and state.batch is not moment.batch
        if replaced or limits != (state.max_epochs, state.max_iters):
            raise NotImplementedError(
                "An ignite handler has replaced the batch or a limit, which a loop cannot honour. "
                "Change the batch in the step, and pass the limits to run()."
            )
        if isinstance(moment, AfterStep):
            state.batch = None  # The next one needs its memory.
        return (*self._published(name), *self._endings(moment))

    def _mirror(self, moment: Moment) -> None:
        state, limits, length = self._engine.state, moment.limits, moment.epoch_length
        if length is None:
            length = sources.length_of(moment.data)
        if moment.event is Events.EPOCH_STARTED:
            self._epoch_began = moment.seconds
        elif moment.event is Events.EPOCH_COMPLETED:
            length = length or moment.epoch_iteration
            state.times["EPOCH_COMPLETED"] = moment.seconds - self._epoch_began
        elif moment.event is Events.COMPLETED:
            state.times["COMPLETED"] = moment.seconds
        state.iteration, state.epoch = moment.iteration, moment.epoch
        state.epoch_length, state.max_iters = length or state.epoch_length, limits.iterations
        state.max_epochs = limits.epochs
        if not limits.epochs and limits.iterations and state.epoch_length:
            state.max_epochs = -(-limits.iterations // state.epoch_length)
        shown: dict[str, object] = {"dataloader": moment.data}
        if isinstance(moment, BeforeStep):
            output = moment.output if isinstance(moment, AfterStep) else None
            shown |= {"batch": moment.batch, "output": output}
        vars(state).update(shown)
        state.show(moment)

    def _published(self, event: str) -> _Commands:
        metrics = self._engine.state.stored_metrics()
        if event not in ("EPOCH_COMPLETED", "COMPLETED") or not metrics.unpublished:
            return ()
        values = {name: value for name, value in metrics.items() if name in metrics.unpublished}
        metrics.unpublished.clear()
        return (Publish(values),)

    def _endings(self, moment: Moment) -> _Commands:
        engine = self._engine
        stops, ends_epoch = engine.should_terminate, engine.should_terminate_single_epoch
        interrupts = engine.should_interrupt
        engine.should_terminate = engine.should_terminate_single_epoch = False
        engine.should_interrupt = False
        if stops:
            self._skips |= {"COMPLETED"} if stops == "skip_completed" else set()
            engine.fire_event(Theirs.TERMINATE)
            return (Stop("an ignite handler called terminate()"),)
        if ends_epoch:
            self._skips |= {"EPOCH_COMPLETED"} if ends_epoch == "skip_epoch_completed" else set()
            engine.fire_with(Theirs.TERMINATE_SINGLE_EPOCH, iter_counter=moment.epoch_iteration)
            return (EndEpoch(),)
        if interrupts:
            engine.fire_event(Theirs.INTERRUPT)
            return (Suspend("an ignite handler called interrupt()"),)
        return ()

    def state_dict(self) -> dict[str, object]:
        engine, metrics = self._engine, self._engine.state.stored_metrics()
        own = {name: value for name, value in vars(engine.state).items() if name not in _BUILT_IN}
        values = {name: metrics[name] for name in metrics if name in metrics.own}
        return {
            "handlers": self._states.state(),
            "removed": [
                index
                for index, (event, handler, _) in enumerate(self._added)
                if not engine.has_event_handler(handler, event)
            ],
            "state": _only_plain(own | {"output": engine.state.output}),
            "metrics": _only_plain(values),
            "unpublished": sorted(metrics.unpublished),
            "skips": sorted(self._skips),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        engine, metrics = self._engine, self._engine.state.stored_metrics()
        self._mirror(self._first)
        if self._first.epoch:
            with kept_random_state():  # In ignite this event fires in every process.
                engine.fire_event(Theirs.STARTED)
        self._states.load(saved["handlers"], settings_too=bool(self._first.rollbacks))
        for event, handler, _ in (self._added[n] for n in saved["removed"] if n < len(self._added)):
            with suppress(ValueError):  # It may have been added twice.
                engine.remove_event_handler(handler, event)
        vars(engine.state).update(saved["state"])
        metrics.update(saved["metrics"])
        metrics.unpublished, self._skips = {*saved["unpublished"]}, {*saved["skips"]}


def _only_plain(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if metric_attributes.is_plain(value)}
